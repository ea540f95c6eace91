// The host side: fills in the addresses of a call, and launches.

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstring>

#define CUTFUSE_TRY(call) \
  if (cudaError_t status = (call); status != cudaSuccess) return status

namespace {
namespace cutfuse_host {

inline char* at(void const* base, long long bytes) {
  return const_cast<char*>(static_cast<char const*>(base)) + bytes;
}

// Dimension 0 is the contiguous one. Strides are in bytes, from dimension 1 on.
struct TensorMap {
  int data_type, swizzle;  // a CUtensorMapDataType and a CUtensorMapSwizzle
  cuuint32_t rank;
  cuuint64_t extents[5], strides[4];
  cuuint32_t box[5];
};

// The bytes of one kernel parameter. Sizes, strides and the tile schedule are already in them.
template <int Words>
struct alignas(64) Parameter {
  unsigned words[Words];

  template <class T>
  void set(int offset, T value) {
    std::memcpy(at(words, offset), &value, sizeof value);
  }

  cudaError_t encode(int offset, void* address, TensorMap const& map) {
    // Asking the runtime for the driver's function saves linking against libcuda.
    static void* const function = [] {
      void* found = nullptr;
      cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
      return found;
    }();
    if (!function) return cudaErrorInsufficientDriver;
    cuuint32_t const steps[5] = {1, 1, 1, 1, 1};
    CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
        reinterpret_cast<CUtensorMap*>(at(words, offset)), CUtensorMapDataType(map.data_type),
        map.rank, address, map.extents, map.strides, map.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
        CUtensorMapSwizzle(map.swizzle), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue;
  }
};

// A `dependent` kernel may start early: it waits for the one before it by itself.
inline cudaError_t launch(void const* kernel, dim3 grid, int threads, dim3 cluster,
                          int shared_bytes, bool dependent, void** parameters,
                          cudaStream_t stream) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (cluster.x * cluster.y * cluster.z > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {cluster.x, cluster.y, cluster.z};
  }
  if (dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  cudaLaunchConfig_t config = {grid, dim3(threads), size_t(shared_bytes), stream, attributes, count};
  return cudaLaunchKernelExC(&config, kernel, parameters);
}

}  // namespace cutfuse_host
}  // namespace
