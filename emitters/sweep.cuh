// How the threads of a kernel without a product share out rows, and join what they fold.
//
// Each row belongs to a team of threads in one block. Its size and place are run-time values, so
// one kernel serves every shape. A long row without folds has several teams, one to a block.
#pragma once

#include "elements.cuh"
#include "reducers.cuh"

namespace cutfuse {

// The positions in a row that one thread visits: `start`, then on by `advance`, below `stop`. Each
// visit is a few unrolled steps, `step` apart. They are unsigned because they may pass 2^31.
struct Walk { unsigned start, stop, step, advance; };

template <int Threads> struct Team {
  unsigned size, spacing;  // its threads, and how far apart they are in the block; powers of two
  unsigned member;         // this thread, among them
  unsigned share, shares;  // this team, among those of its row
  int row;
  bool has_row;  // If not, the thread must still take part in `merge`.

  // With a `spacing_bits` of 0, neighbouring threads run along a row; otherwise across the rows.
  CUTFUSE_INLINE Team(unsigned block, unsigned rows, int size_bits, int spacing_bits,
                      unsigned teams_per_row)
      : size(1u << size_bits), spacing(1u << spacing_bits), shares(teams_per_row) {
    member = threadIdx.x >> spacing_bits & (size - 1);
    share = block % shares;
    const unsigned in_block = spacing_bits ? threadIdx.x & (spacing - 1) : threadIdx.x >> size_bits;
    row = block / shares * (Threads >> size_bits) + in_block;
    has_row = unsigned(row) < rows;
  }

  CUTFUSE_INLINE bool leads() const { return has_row && member == 0 && share == 0; }

  // The whole vectors of `Width` elements in a row, taken `Steps` at a time.
  template <int Width, int Steps> CUTFUSE_INLINE Walk vectors(unsigned extent) const {
    const unsigned step = size * Width;
    const unsigned stop = has_row ? extent / Width * Width : 0;
    return {share * step * Steps + member * Width, stop, step, shares * step * Steps};
  }
  // The elements after them.
  template <int Width> CUTFUSE_INLINE Walk leftovers(unsigned extent) const {
    return {extent / Width * Width + share * size + member, has_row ? extent : 0, 0, shares * size};
  }

  // Merges the members' reducers in a fixed order, and gives them all the same bits. The whole
  // block must call it.
  template <class Reducer> CUTFUSE_INLINE Reducer merge(Reducer reducer) const {
    using Words = Packed<int, sizeof(Reducer) / 4>;
    if (size == 1) return reducer;
    const unsigned span = size * spacing, leader = threadIdx.x - member * spacing;
#pragma unroll 1
    for (unsigned distance = spacing; distance < min(span, 32u); distance *= 2)
      reducer.merge(shuffle(reducer, distance));
    Words packed = same_bits<Words>(reducer);
    if (span <= 32) {
#pragma unroll
      for (unsigned& word : packed.words) word = __shfl_sync(~0u, word, leader % 32);
      return same_bits<Reducer>(packed);
    }
    // Each warp has a part of the row.
    static_assert(Words::count <= reducer_words);
    Words* parts = reinterpret_cast<Words*>(exchange());
    parts[threadIdx.x] = packed;
    __syncthreads();
    reducer = same_bits<Reducer>(packed = parts[leader]);
    const unsigned hop = max(spacing, 32u);
#pragma unroll 1
    for (unsigned offset = hop; offset < span; offset += hop)
      reducer.merge(same_bits<Reducer>(packed = parts[leader + offset]));
    __syncthreads();  // The next merge writes there again.
    return reducer;
  }

 private:
  static constexpr int reducer_words = 4;
  static CUTFUSE_INLINE unsigned* exchange() {
    __shared__ unsigned words[Threads * reducer_words];
    return words;
  }
};

// Waits until the kernels before this one have finished. The next may then start to set itself up,
// as it waits in the same way before it touches memory.
CUTFUSE_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Counts this block as finished. The last of them is told so, and then sees what all of them wrote.
CUTFUSE_INLINE bool is_last_block(int* finished, int blocks) {
  __shared__ bool is_last;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicAdd(finished, 1) == blocks - 1;
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

}  // namespace cutfuse
