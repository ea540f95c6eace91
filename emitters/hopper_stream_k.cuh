// CUTLASS's stream-K tile scheduler, which runs serial split-K too.
#pragma once

#include "hopper_chosen.cuh"

namespace cutfuse_gemm {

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

struct StreamKScheduler
    : cutlass::gemm::kernel::detail::PersistentTileSchedulerSm90StreamK<TileShape, ClusterShape> {
  using PersistentTileSchedulerSm90StreamK::PersistentTileSchedulerSm90StreamK;

  // CUTLASS 4.2's does not compile. It only times the release of the next launch, which waits for
  // this one to end however early that is.
  __device__ bool is_last_tile(WorkTileInfo const&) const { return true; }
};

using SchedulerTag = Chosen<StreamKScheduler>;

}  // namespace cutfuse_gemm
