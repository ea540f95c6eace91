// Reductions over the 64 rows of a block: among the lanes of a warp, then among the four warps.
//
// A warp leaves its reducers in `scratch`, which has a row of `Columns` for each warp. After a
// barrier, one thread merges each column, always in the same order.
#pragma once

#include "fragments.cuh"
#include "reducers.cuh"

namespace cutfuse {

template <int Columns, class Reducer>
CUTFUSE_INLINE Reducer& kept(unsigned scratch, int warp, int column) {
  return in_shared<Reducer>(scratch + (warp * Columns + column) * sizeof(Reducer));
}

// Chooses word by word, which keeps both in registers.
template <class Reducer> CUTFUSE_INLINE Reducer choose(bool first, Reducer a, Reducer b) {
  using Words = Packed<int, sizeof(Reducer) / 4>;
  Words words = same_bits<Words>(a);
#pragma unroll
  for (int i = 0; i < Words::count; ++i)
    words.words[i] = first ? words.words[i] : same_bits<Words>(b).words[i];
  return same_bits<Reducer>(words);
}

// Eight lanes, `Distance` and more apart, hold different rows of the same K columns. In each round
// a lane gives its partner half of its columns and takes over the other half, so K columns cost
// about K shuffles rather than 3 K. `k` is the first of the columns that this lane still has.
template <int Columns, int Distance = 4, class Reducer, int K>
CUTFUSE_INLINE void merge_rows(Reducer (&columns)[K], unsigned scratch, int first, int k = 0,
                               bool writes = true) {
  if constexpr (Distance == 32) {
#pragma unroll
    for (int i = 0; i < K; ++i) {
      const int column = first + own_column(k) + i;
      if (writes) kept<Columns, Reducer>(scratch, warp_in_group(), column) = columns[i];
    }
  } else if constexpr (K == 1) {
    columns[0].merge(shuffle(columns[0], Distance));
    const bool lower = !(lane_index() & Distance);
    merge_rows<Columns, 2 * Distance>(columns, scratch, first, k, writes && lower);
  } else {
    const bool upper = lane_index() & Distance;
    Reducer half[K / 2];
#pragma unroll
    for (int i = 0; i < K / 2; ++i) {
      half[i] = choose(upper, columns[i + K / 2], columns[i]);
      half[i].merge(shuffle(choose(upper, columns[i], columns[i + K / 2]), Distance));
    }
    merge_rows<Columns, 2 * Distance>(half, scratch, first, k + upper * K / 2);
  }
}

// Reduces a warp's 16 rows of a fragment, which starts at the scratch's column `first`.
template <class Reducer, int Columns, class T, int K>
CUTFUSE_INLINE void keep_columns(Item<T> const (&items)[K][2], unsigned scratch, int first) {
  Reducer columns[K];
#pragma unroll
  for (int k = 0; k < K; ++k) columns[k].fold(items[k]);
  merge_rows<Columns>(columns, scratch, first);
}

// Reduces a whole warp into a scratch of one column.
template <class Reducer> CUTFUSE_INLINE void keep_warp(Reducer reducer, unsigned scratch) {
  merge_lanes<32>(reducer);
  if (lane_index() == 0) kept<1, Reducer>(scratch, warp_in_group(), 0) = reducer;
}

template <class Reducer, int Columns>
CUTFUSE_INLINE Reducer merge_warps(unsigned scratch, int column) {
  Reducer reducer = kept<Columns, Reducer>(scratch, 0, column);
#pragma unroll
  for (int warp = 1; warp < 4; ++warp) reducer.merge(kept<Columns, Reducer>(scratch, warp, column));
  return reducer;
}

}  // namespace cutfuse
