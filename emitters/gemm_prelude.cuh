// CuTe, and what every GEMM shares. The instantiation's constants follow this header, in namespace
// cutfuse_gemm, and the headers after them are written in terms of those constants.
#pragma once

#include "offsets.cuh"

#define CUTLASS_ENABLE_GDC_FOR_SM90  // CUTLASS releases the next launch during its last tile.

#ifdef __CUDACC_RTC__
// CUTLASS 4.2 names a few std:: traits that NVRTC lacks.
#include <cuda/std/type_traits>
namespace std {
using cuda::std::is_pointer_v;
using cuda::std::void_t;
}  // namespace std
#endif

#include <cute/tensor.hpp>
#include <cutlass/fast_math.h>
#include <cutlass/gemm/gemm.h>
#include <cutlass/gemm/dispatch_policy.hpp>
#include <cutlass/gemm/collective/collective_mma_decl.hpp>

#ifdef __CUDACC_RTC__
// It also binds const cute::tuples, which NVRTC's std:: does not see through.
namespace std {
template <class... T>
struct tuple_size<const cute::tuple<T...>> : tuple_size<cute::tuple<T...>> {};
template <size_t I, class... T>
struct tuple_element<I, const cute::tuple<T...>> {
  using type = const typename tuple_element<I, cute::tuple<T...>>::type;
};
}  // namespace std
#endif

// The compiler states its own layout in the PTX, from which Python packs the parameters.
#define CUTFUSE_EXPORT(name, value) extern "C" __device__ const long long layout_##name = value;
#define CUTFUSE_FIELD(type, field) CUTFUSE_EXPORT(type##_##field, CUTFUSE_OFFSET(type, field))

namespace cutfuse_gemm {

// One tile's share of a launch. Rows and columns are the tensor cores', and count pairs once.
struct Work {
  int row, column;
  int row_end;  // grouped launches only
  int entry;    // Tile::batch, or in Array mode the item
  int batch;    // of the operands; -1 reads zeros
  int first_k_tile;
  int k_tiles;  // 0 when no work is left
};

struct TileIndex {
  int m, n;
};

// Tiles in bands of `band` rows, down each column of a band in turn: tiles that run at the same
// time then share both operands in L2.
__device__ __forceinline__ TileIndex walk(unsigned index, unsigned tiles_m, unsigned tiles_n,
                                          unsigned band) {
  unsigned top = index / tiles_n / band * band;
  unsigned height = min(band, tiles_m - top);
  index -= top * tiles_n;
  return {int(top + index % height), int(index / height)};
}

}  // namespace cutfuse_gemm
