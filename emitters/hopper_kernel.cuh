// CUTLASS's GemmUniversal for Hopper, with a collective epilogue that only calls the visitor.
#pragma once

#if CUTFUSE_PINGPONG
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_pingpong.hpp>
#else
#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>
#endif

namespace cutfuse_gemm {

extern __shared__ __align__(1024) char shared_memory[];

// The visitor has barriers of its own, so the kernel's epilogue pipelines only count tiles.
struct TileCounter {
  static constexpr uint32_t Stages = 1;
  enum class ThreadCategory { Producer, Consumer };
  struct SharedStorage {};
  struct Params {
    ThreadCategory role;
    uint32_t dst_blockid, producer_arv_count, consumer_arv_count;
    bool always_wait;
  };
  template <class... Unused>
  __device__ TileCounter(Unused const&...) {}
};

struct Epilogue {
  using ElementC = void;
  using ElementD = void;
  using StrideC = Strides<true>;
  using StrideD = StrideC;
  using LoadPipeline = TileCounter;
  using StorePipeline = TileCounter;
  using PipelineStorage = TileCounter::SharedStorage;
  using Count = cutlass::PipelineState<1>;
  using LoadPipelineState = Count;
  static constexpr bool RequiresTransactionBytes = false;
  struct alignas(1024) TensorStorage {
    char bytes[visitor_shared_bytes];
  };
  struct Params {
    cutfuse_gemm::Arguments const* arguments;
    Operands const* operands;

    __device__ Operands const& operands_of(Work const& work) const {
      return arguments->tiles.operands_of(work, *operands);
    }
  };
  using Arguments = Params;

  Params const& params;
  __device__ Epilogue(Params const& params, TensorStorage&) : params(params) {}

  __device__ static constexpr int get_load_pipe_increment(TileShape) { return 1; }
  __device__ static constexpr int get_store_pipe_increment(TileShape) { return 1; }
  __device__ bool is_producer_load_needed() const { return true; }

  __device__ static unsigned shared() { return cute::cast_smem_ptr_to_uint(shared_memory) + 1024; }

  __device__ static Tile tile_of(Work const& work, Count count) {
    return {work.row, work.column, Tiles::batch_of(work), work.row_end, count.count()};
  }

  // The kernel calls this from one thread, before its first sync.
  __device__ static void prefetch_tma_descriptors(Params const& params) {
    visitor_start(params.operands_of({}), shared());
  }

  template <class Problem, class Coordinate, class... Unused>
  __device__ Count load(TileCounter, Count count, Problem, TileShape, Coordinate at,
                        Unused const&...) {
    Work work = params.arguments->work_at(at);
    visitor_load(params.operands_of(work), tile_of(work, count), shared());
    return count.advance(1);
  }

  __device__ void load_tail(TileCounter, Count) {}

  template <class Problem, class Coordinate, class Accumulators, class... Unused>
  __device__ auto store(TileCounter, Count count, TileCounter, Count unused, Problem, TileShape,
                        Coordinate at, Accumulators const& accumulators, TiledMma, int thread,
                        Unused const&...) {
    Work work = params.arguments->work_at(at);
    auto& acc = *reinterpret_cast<Accumulator const(*)[accumulator_count]>(accumulators.data());
    visitor_store(params.operands_of(work), tile_of(work, count), shared(), thread, acc);
    return cute::make_tuple(count.advance(1), unused);
  }

  __device__ auto store_tail(TileCounter, Count count, TileCounter, Count unused) {
    visitor_tail(params.operands_of({}), shared(), threadIdx.x % tile_threads);
    return cute::make_tuple(count, unused);
  }
};

using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop,
                                                    Epilogue, SchedulerTag>;

static_assert(CUTFUSE_OFFSET(Kernel::SharedStorage, tensors) == 1024);
static_assert(CUTFUSE_OFFSET(Kernel::SharedStorage, scheduler) + 16 <= 1024 - 256);
static_assert(Kernel::SharedStorageSize == shared_bytes);
CUTFUSE_FIELD(Arguments, tiles)

}  // namespace cutfuse_gemm

extern "C" __global__ void __launch_bounds__(cutfuse_gemm::Kernel::MaxThreadsPerBlock, 1)
#if CUTFUSE_CLUSTERED
    __cluster_dims__(cutfuse_gemm::cluster_m, cutfuse_gemm::cluster_n, 1)
#endif
        gemm(const __grid_constant__ cutfuse_gemm::Arguments arguments,
             const __grid_constant__ Operands operands) {
  // These dissolve into reads of the two parameters. Of the problem's shape, only K is read.
  cutfuse_gemm::Kernel::Params params;
  params.problem_shape = {0, 0, arguments.tiles.k_tiles * cutfuse_gemm::tile_k, 0};
  params.mainloop = {&arguments};
  params.epilogue = {&arguments, &operands};
  params.scheduler = arguments.scheduler_params();
  cutfuse_gemm::Kernel{}(params, cutfuse_gemm::shared_memory);
}
