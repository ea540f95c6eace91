// Lets GemmUniversal be given a tile scheduler by its class, where it expects one of its own tags.
#pragma once

#include <cutlass/gemm/kernel/tile_scheduler.hpp>

namespace cutfuse_gemm {

using TileShape = cute::Shape<cute::Int<tile_m>, cute::Int<tile_n>, cute::Int<tile_k>>;
using ClusterShape = cute::Shape<cute::Int<cluster_m>, cute::Int<cluster_n>, cute::_1>;

template <class Scheduler>
struct Chosen {};

}  // namespace cutfuse_gemm

namespace cutlass::gemm::kernel::detail {

template <class Class, class Arch, class Tile, class Cluster, uint32_t Stages>
struct TileSchedulerSelector<cutfuse_gemm::Chosen<Class>, Arch, Tile, Cluster, Stages> {
  using Scheduler = Class;
};

}  // namespace cutlass::gemm::kernel::detail
