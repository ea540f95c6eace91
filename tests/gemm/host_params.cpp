// What CUTLASS's own host code makes of a launch. The test defines PERSISTENT_FIELDS and
// STREAM_K_FIELDS as lists of FIELD(name).
#include <cute/tensor.hpp>
#include <cutlass/gemm/kernel/tile_scheduler_params.h>

using namespace cutlass::gemm::kernel::detail;

struct Query {
  int m, n, k, batch, tile_m, tile_n, tile_k, cluster_m, cluster_n;
  int sm_count, max_clusters, swizzle, raster, splits, decomposition;
};

struct Answer {
  long long grid[3], workspace_bytes;
  char params[512];
  int offsets[32];
};

#define FIELD(name) *offset++ = reinterpret_cast<char*>(&params.name) - reinterpret_cast<char*>(&params);

extern "C" void schedule(Query const& q, Answer& answer) {
  cutlass::gemm::BatchedGemmCoord problem(q.m, q.n, q.k, q.batch);
  cutlass::gemm::GemmCoord tile(q.tile_m, q.tile_n, q.tile_k), cluster(q.cluster_m, q.cluster_n, 1);
  cutlass::KernelHardwareInfo hardware{0, q.sm_count, q.max_clusters};
  auto raster = RasterOrderOptions(q.raster);
  int* offset = answer.offsets;
  dim3 grid;
  if (q.decomposition == 0) {
    PersistentTileSchedulerSm90Params params;
    params.initialize(problem, tile, cluster, hardware, q.swizzle, raster);
    grid = params.get_grid_shape(problem, tile, cluster, hardware, q.swizzle, raster);
    memcpy(answer.params, &params, sizeof params);
    PERSISTENT_FIELDS
  } else {
    auto decomposition = DecompositionMode(q.decomposition);
    auto reduction = ReductionMode::Deterministic;
    PersistentTileSchedulerSm90StreamKParams params;
    params.initialize(problem, tile, cluster, hardware, q.splits, q.swizzle, raster, reduction,
                      decomposition, nullptr);
    grid = params.get_grid_shape(problem, tile, cluster, hardware, q.swizzle, raster);
    answer.workspace_bytes = params.get_workspace_size(
        problem, tile, cluster, hardware, q.splits, q.swizzle, raster, decomposition, reduction,
        /*warpgroups=*/2, /*counter bits=*/32, /*accumulator bits=*/32, 1, 1);
    memcpy(answer.params, &params, sizeof params);
    STREAM_K_FIELDS
  }
  answer.grid[0] = grid.x, answer.grid[1] = grid.y, answer.grid[2] = grid.z;
}

// The descriptors of the stock mainloop, for a 128x256 tile of 16-bit operands in a 2x1 cluster.
template <bool KMajor>
void describe(long long const* a, long long const* b, char* maps) {
  using namespace cute;
  using Tile = Shape<_128, _256, _64>;
  using Cluster = Shape<_2, _1, _1>;
  auto tensor = [](long long const* of) {
    auto shape = make_shape(int(of[0]), int(of[1]), int(of[2]));
    auto data = reinterpret_cast<uint16_t const*>(256);
    if constexpr (KMajor) return make_tensor(data, shape, make_stride(of[3], _1{}, of[4]));
    else return make_tensor(data, shape, make_stride(_1{}, of[3], of[4]));
  };
  auto shared = [](auto rows) {
    auto shape = make_shape(rows, _64{});
    if constexpr (KMajor) return tile_to_shape(GMMA::Layout_K_SW128_Atom<uint16_t>{}, shape);
    else return tile_to_shape(GMMA::Layout_MN_SW128_Atom<uint16_t>{}, shape, Step<_2, _1>{});
  };
  auto load_a = make_tma_copy_A_sm90(SM90_TMA_LOAD{}, tensor(a), shared(_128{}), Tile{}, Cluster{});
  auto load_b =
      make_tma_copy_B_sm90(SM90_TMA_LOAD_MULTICAST{}, tensor(b), shared(_256{}), Tile{}, Cluster{});
  memcpy(maps, load_a.get_tma_descriptor(), 128);
  memcpy(maps + 128, load_b.get_tma_descriptor(), 128);
}

// Each operand is its rows, k, batch, outer stride and batch stride.
extern "C" void tensor_maps(bool k_major, long long const* a, long long const* b, char* maps) {
  (k_major ? describe<true> : describe<false>)(a, b, maps);
}
