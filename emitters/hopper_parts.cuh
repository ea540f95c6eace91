// Promotion for tiles whose accumulators leave no room for the second set that CUTLASS's promoting
// mainloop needs. Each K tile is multiplied one part of the tile at a time, 64 rows by the width of
// `PartAtom`, and the part's sums are added in f32 before the next part starts.
#pragma once

namespace cutfuse_gemm {

// Stands in for `Stock::mma`.
template <class Stock, class Accumulators>
__device__ void mma_in_parts(typename Stock::MainloopPipeline pipeline,
                             typename Stock::PipelineState state, Accumulators& accumulators,
                             int k_tile_count, int thread, typename Stock::TensorStorage& storage) {
  using namespace cute;
  auto mma = make_tiled_mma(PartAtom{}, Layout<Shape<Int<tile_threads / 128>, _1, _1>>{});
  auto slice = mma.get_slice(128 * __shfl_sync(0xFFFFFFFF, thread / 128, 0));
  // Descriptors, by (value, part of the rows or of the columns, step along K, stage).
  auto a = slice.partition_fragment_A(
      make_tensor(make_smem_ptr(storage.smem_A.data()), typename Stock::SmemLayoutA{}));
  auto b = slice.partition_fragment_B(
      make_tensor(make_smem_ptr(storage.smem_B.data()), typename Stock::SmemLayoutB{}));
  auto sums = make_tensor<float>(size<1>(typename MMA_Traits<PartAtom>::CLayout{}));

  clear(accumulators);
#pragma unroll 1
  for (; k_tile_count > 0; --k_tile_count, ++state) {
    pipeline.consumer_wait(state);
#pragma unroll
    for (int part = 0; part < size<1>(a) * size<1>(b); ++part) {
      int row = part / size<1>(b), column = part % size<1>(b);
      warpgroup_fence_operand(sums);
      warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < size<2>(a); ++k) {
        mma.accumulate_ = k ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero;
        mma.call(a(_, row, k, state.index()), b(_, column, k, state.index()), sums);
      }
      warpgroup_commit_batch();
      warpgroup_wait<0>();
      warpgroup_fence_operand(sums);
#pragma unroll
      for (int i = 0; i < size(sums); ++i) accumulators(part * size(sums) + i) += sums(i);
    }
    // `Stock::mma_tail` releases the last stages.
    if (k_tile_count > Stock::K_PIPE_MMAS) pipeline.consumer_release(state);
  }
}

}  // namespace cutfuse_gemm
