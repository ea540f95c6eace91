// CUTLASS's persistent tile scheduler.
#pragma once

#include "hopper_chosen.cuh"

namespace cutfuse_gemm {

using Scheduler = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90Params;
CUTFUSE_FIELD(Scheduler, blocks_per_problem_)
CUTFUSE_FIELD(Scheduler, problem_tiles_m_)
CUTFUSE_FIELD(Scheduler, problem_tiles_n_)
CUTFUSE_FIELD(Scheduler, problem_tiles_l_)
CUTFUSE_FIELD(Scheduler, cluster_shape_m_)
CUTFUSE_FIELD(Scheduler, cluster_shape_n_)

// The persistent scheduler's order and Params, in 32-bit arithmetic. The kernel inlines the search
// for a tile seven times, and in 64 bits each is a hundred instructions between two tiles' MMAs.
class NarrowScheduler : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90 {
 public:
  __device__ explicit NarrowScheduler(Params const& params)
      : PersistentTileSchedulerSm90(params),
        index(along_n() ? blockIdx.x + blockIdx.y * gridDim.x
                        : blockIdx.x * gridDim.y + blockIdx.y) {}

  __device__ void advance_to_next_work(unsigned count = 1) {
    index += count * gridDim.x * gridDim.y;
  }

  __device__ WorkTileInfo get_current_work() const {
    Params const& params = scheduler_params;
    unsigned batch = quotient(index, params.divmod_batch_);
    unsigned cluster =
        (index - batch * unsigned(params.divmod_batch_.divisor)) / (cluster_m * cluster_n);
    unsigned step = cluster >> params.log_swizzle_size_;
    unsigned band = quotient(step, params.divmod_cluster_blk_major_);
    unsigned major = step - band * unsigned(params.divmod_cluster_blk_major_.divisor);
    unsigned minor = cluster + ((band - step) << params.log_swizzle_size_);
    return {int((along_n() ? minor : major) * cluster_m + blockIdx.x % cluster_m),
            int((along_n() ? major : minor) * cluster_n + blockIdx.y % cluster_n), int(batch),
            index < unsigned(params.blocks_per_problem_)};
  }

  __device__ WorkTileInfo initial_work_tile_info(ClusterShape) const { return get_current_work(); }

  template <class... Unused>
  __device__ auto fetch_next_work(WorkTileInfo, Unused const&...) {
    advance_to_next_work();
    return cute::make_tuple(get_current_work(), true);
  }

  __device__ bool is_last_tile(WorkTileInfo const&, unsigned count = 1) const {
    return index + count * gridDim.x * gridDim.y >= unsigned(scheduler_params.blocks_per_problem_);
  }

 private:
  unsigned index;

  __device__ bool along_n() const { return scheduler_params.raster_order_ == RasterOrder::AlongN; }

  // The top half of the multiplier, rounded up, is exact for dividends below 2^31. A power of two
  // has no multiplier.
  __device__ static unsigned quotient(unsigned dividend, cutlass::FastDivmodU64 const& by) {
    unsigned top = by.multiplier >> 32;
    return (top ? __umulhi(dividend, top + 1) : dividend) >> by.shift_right;
  }
};

using SchedulerTag = Chosen<NarrowScheduler>;

}  // namespace cutfuse_gemm
