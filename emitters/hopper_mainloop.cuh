// CUTLASS's warp-specialised mainloop, with its pipeline and its MMAs, and a `load` that also knows
// pairs, broadcast batches, slices of K and groups.
#pragma once

#if CUTFUSE_PROMOTES
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized_fp8.hpp>
#else
#include <cutlass/gemm/collective/sm90_mma_tma_gmma_ss_warpspecialized.hpp>
#endif

namespace cutfuse_gemm {

using TiledMma = decltype(cute::make_tiled_mma(
    Atom{}, cute::Layout<cute::Shape<cute::Int<tile_threads / 128>, cute::_1, cute::_1>>{}));

template <bool KMajor>
using Strides = cute::conditional_t<KMajor, cute::Stride<int64_t, cute::_1, int64_t>,
                                    cute::Stride<cute::_1, int64_t, int64_t>>;

#if CUTFUSE_PROMOTES
using Policy = cutlass::gemm::MainloopSm90TmaGmmaWarpSpecializedFP8<stages, ClusterShape, Schedule>;
#else
using Policy = cutlass::gemm::MainloopSm90TmaGmmaWarpSpecialized<stages, ClusterShape, Schedule>;
#endif

using StockMainloop = cutlass::gemm::collective::CollectiveMma<
    Policy, TileShape, ElementA, Strides<a_k_major>, ElementB, Strides<b_k_major>, TiledMma,
    cute::SM90_TMA_LOAD, decltype(LoaderA::atom()), void, cute::identity, cute::SM90_TMA_LOAD,
    decltype(LoaderB::atom()), void, cute::identity>;

struct Mainloop : StockMainloop {
  struct Params {
    cutfuse_gemm::Arguments const* arguments;
    static constexpr uint32_t tma_transaction_bytes = LoaderA::stage_bytes + LoaderB::stage_bytes;
  };

  __device__ static void prefetch_tma_descriptors(Params const& params) {
#if !CUTFUSE_ARRAY
    for (TensorMap const& map : params.arguments->tiles.sources.maps) {
      asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
    }
#endif
  }

  // Every thread comes here once, after the barriers are set up and before it touches global
  // memory. CUTLASS itself makes only its producers wait for the previous kernel.
  template <class Problem>
  __device__ auto load_init(Problem const&, Params const& params) const {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    // Of these tensors, the kernel reads only the number of K tiles.
    auto shape = cute::make_shape(1, 1, 1, int(params.arguments->tiles.k_tiles), 1);
    auto tiles = cute::make_tensor(static_cast<char const*>(nullptr), cute::make_layout(shape));
    return cute::make_tuple(tiles, tiles);
  }

  template <class Inputs, class Coordinate, class Iterator>
  __device__ void load(Params const& params, MainloopPipeline pipeline, PipelineState state,
                       Inputs const&, Coordinate const& at, Iterator k_tile, int k_tile_count, int,
                       uint32_t rank, TensorStorage& storage) {
    if (!cute::elect_one_sync()) return;
    Work work = params.arguments->work_at(at);
    Sources const& sources = params.arguments->tiles.sources_of(work);
#if CUTFUSE_ARRAY
    for (TensorMap const& map : sources.maps) {  // The host wrote these to global memory.
      asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(&map) : "memory");
    }
#endif
    // Ranks run along m first. The CTAs of one row share A, and those of one column share B.
    int rank_m = rank % cluster_m, rank_n = rank / cluster_m % cluster_n;
    LoaderA a(sources, work.row, work.batch, rank_n, (1 | 1 << cluster_m) << rank_m);
    LoaderB b(sources, work.column, work.batch, rank_m, 3 << rank_n * cluster_m);
    char* stages_a = reinterpret_cast<char*>(storage.smem_A.data());
    char* stages_b = reinterpret_cast<char*>(storage.smem_B.data());
    int k = (work.first_k_tile + *k_tile) * tile_k;
#pragma unroll 1
    for (; k_tile_count > 0; --k_tile_count, k += tile_k, ++state) {
      pipeline.producer_acquire(state);
      uint64_t* barrier = pipeline.producer_get_barrier(state);
      a.load(barrier, stages_a + state.index() * LoaderA::stage_bytes, k);
      b.load(barrier, stages_b + state.index() * LoaderB::stage_bytes, k);
    }
  }

  template <class Accumulators>
  __device__ void mma(MainloopPipeline pipeline, PipelineState state, Accumulators& accumulators,
                      int k_tile_count, int thread, TensorStorage& storage, Params const& params) {
#if CUTFUSE_IN_PARTS
    mma_in_parts<StockMainloop>(pipeline, state, accumulators, k_tile_count, thread, storage);
#elif CUTFUSE_PROMOTES
    StockMainloop::Params stock{};
    stock.mma_promotion_interval = 4;  // MMAs, which is one K tile
    cute::clear(accumulators);
    StockMainloop::mma(pipeline, state, accumulators, k_tile_count, thread, storage, stock);
#else
    // Never read; making a real one would instantiate CuTe's TMA atoms, which takes seconds.
    auto const& stock = reinterpret_cast<StockMainloop::Params const&>(params);
    StockMainloop::mma(pipeline, state, accumulators, k_tile_count, thread, storage, stock);
#endif
  }
};

}  // namespace cutfuse_gemm
