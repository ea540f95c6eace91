// CUTLASS's own tile schedulers, for dense products: the persistent one, or stream-K.
#pragma once

#include <cutlass/gemm/kernel/tile_scheduler.hpp>

namespace cutfuse_gemm {

#if CUTFUSE_STREAM_K
using SchedulerTag = cutlass::gemm::StreamKScheduler;
using Scheduler = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90StreamKParams;
CUTFUSE_FIELD(Scheduler, divmod_clusters_mnl_)
CUTFUSE_FIELD(Scheduler, divmod_sk_groups_)
CUTFUSE_FIELD(Scheduler, divmod_sk_units_per_group_)
CUTFUSE_FIELD(Scheduler, units_per_problem_)
CUTFUSE_FIELD(Scheduler, divmod_tiles_per_output_tile_)
CUTFUSE_FIELD(Scheduler, divmod_splits_)
CUTFUSE_FIELD(Scheduler, big_units_)
CUTFUSE_FIELD(Scheduler, big_groups_)
CUTFUSE_FIELD(Scheduler, reduction_workspace_)
CUTFUSE_FIELD(Scheduler, sk_tiles_)
CUTFUSE_FIELD(Scheduler, sk_units_)
CUTFUSE_FIELD(Scheduler, divmod_k_tiles_per_sk_unit_)
CUTFUSE_FIELD(Scheduler, divmod_k_tiles_per_sk_big_unit_)
CUTFUSE_FIELD(Scheduler, reduction_mode_)
CUTFUSE_FIELD(Scheduler, divmod_epilogue_subtile_)
CUTFUSE_FIELD(Scheduler, separate_reduction_units_)
CUTFUSE_FIELD(Scheduler, ktile_start_alignment_count_)
#else
using SchedulerTag = cutlass::gemm::PersistentScheduler;
using Scheduler = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90Params;
CUTFUSE_FIELD(Scheduler, blocks_per_problem_)
CUTFUSE_FIELD(Scheduler, problem_tiles_m_)
CUTFUSE_FIELD(Scheduler, problem_tiles_n_)
CUTFUSE_FIELD(Scheduler, problem_tiles_l_)
CUTFUSE_FIELD(Scheduler, cluster_shape_m_)
CUTFUSE_FIELD(Scheduler, cluster_shape_n_)
#endif
CUTFUSE_FIELD(Scheduler, divmod_cluster_shape_major_)
CUTFUSE_FIELD(Scheduler, divmod_cluster_shape_minor_)
CUTFUSE_FIELD(Scheduler, divmod_batch_)
CUTFUSE_FIELD(Scheduler, divmod_cluster_blk_major_)
CUTFUSE_FIELD(Scheduler, log_swizzle_size_)
CUTFUSE_FIELD(Scheduler, raster_order_)

struct Arguments {
  Tiles tiles;
  Scheduler scheduler;

  __device__ Scheduler scheduler_params() const { return scheduler; }

  template <class Coordinate>
  __device__ Work work_at(Coordinate const& at) const {
    return tiles.at(cute::get<0>(at), cute::get<1>(at), cute::get<3>(at));
  }
};

CUTFUSE_FIELD(Arguments, scheduler)

}  // namespace cutfuse_gemm
