// CUTLASS's cp.async and mma.sync mainloop, one tile to a CTA, followed by the visitor.
#pragma once

#include <cutlass/gemm/collective/sm80_mma_multistage.hpp>

#if CUTFUSE_IN_PARTS
namespace cutfuse_gemm {

// Promotion with no second set of accumulators: each MMA starts from zero and is added in f32.
struct Operation : Atom {
  __device__ static void fma(float& d0, float& d1, float& d2, float& d3, uint32_t a0, uint32_t a1,
                             uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1, float c0, float c1,
                             float c2, float c3) {
    float sums[4];
    Atom::fma(sums[0], sums[1], sums[2], sums[3], a0, a1, a2, a3, b0, b1, 0.f, 0.f, 0.f, 0.f);
    d0 = c0 + sums[0], d1 = c1 + sums[1], d2 = c2 + sums[2], d3 = c3 + sums[3];
  }
};

}  // namespace cutfuse_gemm

template <>
struct cute::MMA_Traits<cutfuse_gemm::Operation> : cute::MMA_Traits<cutfuse_gemm::Atom> {};
#else
namespace cutfuse_gemm {
using Operation = Atom;
}
#endif

namespace cutfuse_gemm {

// mma.sync would truncate f32 to TF32. Hopper's TMA rounds, and so does this.
struct Round {
  template <class Element>
  __device__ Element operator()(Element value) const {
    if constexpr (sizeof(Element) == 4) {
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(value.storage) : "f"(__uint_as_float(value.storage)));
    }
    return value;
  }
};

// The warps stack along the rows, which gives the accumulators the same places as on Hopper.
using TileShape = cute::Shape<cute::Int<tile_m>, cute::Int<tile_n>, cute::Int<tile_k>>;
using TiledMma =
    cute::TiledMMA<cute::MMA_Atom<Operation>,
                   cute::Layout<cute::Shape<cute::Int<tile_threads / 32>, cute::_1, cute::_1>>,
                   cute::Tile<cute::Int<tile_threads / 2>, cute::_16, cute::Int<tile_k / 2>>>;

using Mainloop = cutlass::gemm::collective::CollectiveMma<
    cutlass::gemm::MainloopSm80CpAsync<stages>, TileShape, ElementA, int, ElementB, int, TiledMma,
    ReaderCopy<ReaderA>, decltype(ReaderA::atom()), ReaderA::ToRegisters, Round,
    ReaderCopy<ReaderB>, decltype(ReaderB::atom()), ReaderB::ToRegisters, Round>;

static_assert(sizeof(Mainloop::SharedStorage) <= shared_bytes);

using Sums = decltype(cute::partition_fragment_C(TiledMma{}, cute::take<0, 2>(TileShape{})));

// Promotion with a second set. The mainloop advances its K iterator once before each K tile's MMAs,
// `stages` ahead of them. Every second time, this one moves the tensor cores' sums to `totals`.
struct PromotingIterator {
  Sums &sums, &totals;
  int k_tile = 0;

  __device__ int operator*() const { return k_tile; }
  __device__ void operator++() {
    if ((++k_tile - stages) % 2 == 0) promote();
  }
  __device__ void promote() {
#pragma unroll
    for (int i = 0; i < accumulator_count; ++i) {
      totals(i) += sums(i);
      sums(i) = 0;
    }
  }
};

template <class A, class B>
__device__ __forceinline__ Sums multiply(A const& a, B const& b, int k_tiles, int thread,
                                         char* shared) {
  Sums sums;
  cute::clear(sums);
  auto mainloop = [&](auto k_tile) {
    Mainloop{}(sums, cursors<tile_m>(a, k_tiles), cursors<tile_n>(b, k_tiles), sums, k_tile,
               k_tiles, cute::make_tuple(tile_m, tile_n, 0), thread, shared);
  };
#if CUTFUSE_PROMOTES && !CUTFUSE_IN_PARTS
  Sums totals = sums;
  PromotingIterator k_tile{sums, totals};
  mainloop(k_tile);
  k_tile.promote();
  return totals;
#else
  mainloop(cute::counting_iterator<int>(0));
  return sums;
#endif
}

struct Arguments {
  Tiles tiles;
};

CUTFUSE_FIELD(Arguments, tiles)

extern __shared__ __align__(1024) char shared_memory[];

__device__ __forceinline__ void run(Tiles const& tiles, Operands const& parameter) {
  Tiles::Position position;
  Work work = tiles.find(position, blockIdx.x);
  if (work.k_tiles == 0) return;  // A grouped launch has CTAs for the most tiles it could have.
  int thread = threadIdx.x;

  Sources const& sources = tiles.sources_of(work);
  ReaderA a(sources, work, work.row, sources.rows);
  ReaderB b(sources, work, work.column, sources.columns);
  Sums sums = multiply(a, b, work.k_tiles, thread, shared_memory);

  Accumulator acc[accumulator_count];
#pragma unroll
  for (int i = 0; i < accumulator_count; ++i) {
    acc[i] = sums(i % 4, i / (tile_n / 2), i % (tile_n / 2) / 4);
  }

  // The mainloop ended with a sync, so its stages are free for the visitor.
  Operands const& operands = tiles.operands_of(work, parameter);
  unsigned shared = cute::cast_smem_ptr_to_uint(shared_memory);
  if (thread == 0) visitor_start(operands, shared);
  __syncthreads();
  Tile tile{work.row, work.column, Tiles::batch_of(work), work.row_end, 0};
  visitor_store(operands, tile, shared, thread, acc);
  visitor_tail(operands, shared, thread);
}

}  // namespace cutfuse_gemm

extern "C" __global__ void __launch_bounds__(cutfuse_gemm::tile_threads, 1)
    gemm(const __grid_constant__ cutfuse_gemm::Arguments arguments,
         const __grid_constant__ Operands operands) {
  cutfuse_gemm::run(arguments.tiles, operands);
}
