// The few functions of the CUDA runtime that an emitted file calls. Python does the work.
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

static std::map<void const*, char const*>& names() {
  static std::map<void const*, char const*> registered;
  return registered;
}
static std::map<void const*, int> shared_limits;

extern "C" {
void* encode_tiled;
int (*launch_kernel)(char const* name, cudaLaunchConfig_t const* config, void** parameters);

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, void const* host, char const* name) { names()[host] = name; }

cudaError_t cudaGetDriverEntryPointByVersion(char const* name, void** found, unsigned,
                                             unsigned long long, cudaDriverEntryPointQueryResult*) {
  *found = std::strcmp(name, "cuTensorMapEncodeTiled") ? nullptr : encode_tiled;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(void const* kernel, cudaFuncAttribute attribute, int bytes) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorInvalidValue;
  shared_limits[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int byte, size_t count, cudaStream_t) {
  std::memset(address, byte, count);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(cudaLaunchConfig_t const* config, void const* kernel,
                                void** parameters) {
  if (config->dynamicSmemBytes > size_t(shared_limits[kernel])) return cudaErrorInvalidValue;
  return cudaError_t(launch_kernel(names().at(kernel), config, parameters));
}
}
