// A stock CUTLASS GEMM, D = alpha A B + beta C, which is known to be right on hardware.
// NVRTC compiles its kernel, and g++ the host code that builds the kernel's Params.
// The test defines ELEMENT, ACCUMULATOR, LAYOUT_A, LAYOUT_B, TILE, CLUSTER, MAINLOOP, EPILOGUE,
// SCHEDULER and STAGES.

#ifdef __CUDACC_RTC__
#include <cuda/std/type_traits>
namespace std {
using cuda::std::is_pointer_v;
using cuda::std::void_t;
}
#endif

#include "cute/tensor.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

using namespace cute;
using namespace cutlass::gemm;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;
using Output = cutlass::half_t;
constexpr int alignment = 16 / sizeof(ELEMENT);

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Shape<TILE>, Shape<CLUSTER>,
    cutlass::epilogue::collective::EpilogueTileAuto, ACCUMULATOR, float, Output, RowMajor, 8, Output,
    RowMajor, 8, cutlass::epilogue::EPILOGUE>::CollectiveOp;
using Mainloop = collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, ELEMENT, LAYOUT_A, alignment, ELEMENT,
    LAYOUT_B, alignment, ACCUMULATOR, Shape<TILE>, Shape<CLUSTER>, collective::STAGES,
    MAINLOOP>::CollectiveOp;
using Kernel = kernel::GemmUniversal<Shape<int, int, int, int>, Mainloop, Epilogue, SCHEDULER>;

#ifdef __CUDACC_RTC__

namespace std {
template <class... T>
struct tuple_size<const cute::tuple<T...>> : tuple_size<cute::tuple<T...>> {};
template <size_t I, class... T>
struct tuple_element<I, const cute::tuple<T...>> {
  using type = const typename tuple_element<I, cute::tuple<T...>>::type;
};
}

extern "C" __global__ __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)
void stock(const __grid_constant__ Kernel::Params params) {
  extern __shared__ __align__(1024) char shared[];
  Kernel{}(params, shared);
}

#else

// The stride of a dense (rows, columns, batch) tensor, whose type says which mode is contiguous.
template <class Stride>
Stride dense(int rows, int columns) {
  Stride stride;
  if constexpr (is_static<decltype(get<0>(stride))>::value) get<1>(stride) = rows;
  else get<0>(stride) = columns;
  get<2>(stride) = int64_t(rows) * columns;
  return stride;
}

template <class Arguments>
void force_split(Arguments& scheduler) {
  if constexpr (is_same_v<SCHEDULER, StreamKScheduler>)
    scheduler.decomposition_mode = decltype(scheduler.decomposition_mode)::StreamK;
}

// `sizes` holds M, N, K, the batch and the SM count, and `tensors` A, B, C, D and a workspace.
// `launch` receives the grid, the threads, and the bytes of shared memory, Params and workspace.
extern "C" void build_params(const int* sizes, void** tensors, float alpha, float beta,
                             void* params, int64_t* launch) {
  int m = sizes[0], n = sizes[1], k = sizes[2];
  Kernel::Arguments arguments{
      GemmUniversalMode::kGemm,
      {m, n, k, sizes[3]},
      {(Kernel::ElementA*)tensors[0], dense<Kernel::StrideA>(m, k),
       (Kernel::ElementB*)tensors[1], dense<Kernel::StrideB>(n, k)},
      {{alpha, beta}, (Output*)tensors[2], dense<Kernel::StrideC>(m, n),
       (Output*)tensors[3], dense<Kernel::StrideD>(m, n)}};
  arguments.hw_info.sm_count = sizes[4];
  force_split(arguments.scheduler);
  Kernel::Params built = Kernel::to_underlying_arguments(arguments, tensors[4]);
  memcpy(params, &built, sizeof built);
  dim3 grid = Kernel::get_grid_shape(built);
  int64_t values[] = {grid.x, grid.y, grid.z, Kernel::MaxThreadsPerBlock, Kernel::SharedStorageSize,
                      sizeof built, int64_t(Kernel::get_workspace_size(arguments))};
  memcpy(launch, values, sizeof values);
}

#endif
