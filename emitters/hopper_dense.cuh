// The kernel's first parameter under either of CUTLASS's tile schedulers.
#pragma once

namespace cutfuse_gemm {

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
