// A persistent tile scheduler for grouped and Array launches, in the form that CUTLASS's kernels
// expect. Unlike CUTLASS's grouped kernel it rewrites no descriptors, and keeps dependent launch.
#pragma once

#include "hopper_chosen.cuh"

namespace cutfuse_gemm {

// The kernel hands a tile's batch index to both collectives through idx2crd, so the whole of the
// Work travels in its place.
__device__ __forceinline__ Work idx2crd(Work const& work, int) { return work; }

class RaggedScheduler {
  using Static = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90;

 public:
  struct Params {
    Tiles const* tiles;
  };
  struct WorkTileInfo {
    Work L_idx;
    int M_idx = 0, N_idx = 0;
    __device__ bool is_valid() const { return L_idx.k_tiles > 0; }
    __device__ int reduction_subtile_idx() const { return -1; }
  };
  using Arguments = Static::Arguments;
  using Pipeline = Static::Pipeline;
  using ThrottlePipeline = Static::ThrottlePipeline;
  using SharedStorage = Static::SharedStorage;
  static constexpr bool IsDynamicPersistent = false;

  __device__ explicit RaggedScheduler(Params const& params) : tiles(*params.tiles) {}

  __device__ void advance_to_next_work(unsigned count = 1) { index += count * gridDim.x; }
  __device__ WorkTileInfo get_current_work() { return {tiles.find(position, index)}; }

  __device__ WorkTileInfo initial_work_tile_info(ClusterShape) { return get_current_work(); }

  template <class... Unused>
  __device__ auto fetch_next_work(WorkTileInfo, Unused const&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }

  template <class Problem, class Tile>
  __device__ static int get_work_k_tile_count(WorkTileInfo const& info, Problem, Tile) {
    return info.L_idx.k_tiles;
  }

  // This only times the release of the next launch, and looking ahead would cost a second search.
  __device__ bool is_last_tile(WorkTileInfo const&, unsigned = 1) const { return true; }

  // K is never split.
  __device__ static int get_work_k_tile_start(WorkTileInfo const&) { return 0; }
  __device__ static bool valid_warpgroup_in_work_tile(WorkTileInfo const&) { return true; }
  __device__ static bool compute_epilogue(WorkTileInfo const&, Params const&) { return true; }
  __device__ static bool requires_separate_reduction(Params const&) { return false; }
  template <class... Unused>
  __device__ static void fixup(Unused const&...) {}

 private:
  Tiles const& tiles;
  Tiles::Position position;
  unsigned index = blockIdx.x;  // A cluster lies along y.
};

using SchedulerTag = Chosen<RaggedScheduler>;

struct Arguments {
  Tiles tiles;

  __device__ RaggedScheduler::Params scheduler_params() const { return {&tiles}; }

  template <class Coordinate>
  __device__ Work work_at(Coordinate const& at) const {
    return cute::get<3>(at);
  }
};

}  // namespace cutfuse_gemm
