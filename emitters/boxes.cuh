// Moves a fragment between registers and a TMA box in shared memory, with no bank conflicts.
//
// A box has the 64 rows of a block, each of 32, 64 or 128 bytes and swizzled over that width. A
// transposed box, of 2-byte elements, has a line of 128 bytes for each column instead.
#pragma once

#include "fragments.cuh"

namespace cutfuse {

constexpr int transposed = 0;  // in place of a box's width

template <int Bytes> struct Unit { using Type = uint4; };
template <> struct Unit<8> { using Type = uint2; };
template <> struct Unit<2> { using Type = unsigned short; };

// Moves the 8x8 matrices a and b, or a to d, of 2-byte elements.
#define CUTFUSE_MOVE_MATRICES(layout)                                                           \
  if constexpr (Writes && Count == 2)                                                           \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" layout ".shared.b16 [%0], {%1, %2};"           \
                 :: "r"(address), "r"(a), "r"(b) : "memory");                                   \
  else if constexpr (Writes)                                                                    \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 [%0], {%1, %2, %3, %4};"   \
                 :: "r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");                   \
  else if constexpr (Count == 2)                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" layout ".shared.b16 {%0, %1}, [%2];"           \
                 : "=r"(a), "=r"(b) : "r"(address) : "memory");                                 \
  else                                                                                          \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address) : "memory")

template <bool Writes, bool Transposes, int Count>
CUTFUSE_INLINE void move_matrices(unsigned address, unsigned& a, unsigned& b, unsigned& c,
                                  unsigned& d) {
  if constexpr (Transposes) {
    CUTFUSE_MOVE_MATRICES(".trans");
  } else {
    CUTFUSE_MOVE_MATRICES("");
  }
}

// A fragment as pairs of columns.
template <class T, int Columns, int Values, int K> struct BoxedFragment {
  using Pair = Packed<T, 2 * Values>;
  static constexpr int count = K / 2, pair_bytes = Pair::bytes;
  static constexpr int row_bytes = Columns / 2 * pair_bytes;
  Pair pairs[2][count];

  // The hardware serves wide accesses a few rows at a time, and the swizzle gives two of those rows
  // the same banks. So one of the two visits the halves of its row in the opposite order.
  static constexpr bool staggers = pair_bytes >= 8 && count > 1 && 4 * K == Columns;
  static CUTFUSE_INLINE bool is_staggered() { return staggers && own_row(0) * row_bytes & 128; }

  CUTFUSE_INLINE void stagger() {
    if constexpr (staggers) {
      const BoxedFragment old = *this;
#pragma unroll
      for (int i = 0; i < 2 * count * Pair::count; ++i) {
        const int w = i % Pair::count, j = i / Pair::count % count, h = i / Pair::count / count;
        const unsigned own = old.pairs[h][j].words[w], other = old.pairs[h][j ^ count / 2].words[w];
        pairs[h][j].words[w] = is_staggered() ? other : own;
      }
    }
  }

  // Swizzling is an exclusive or, so an offset along a row joins the thread's place by another.
  template <bool Writes> CUTFUSE_INLINE void move(unsigned box, unsigned place, int first) {
    if constexpr (pair_bytes == 4) {
#pragma unroll
      for (int j = 0; j < count; j += 2) {
        const int column = first + 8 * j, next = j + (count > 1);
        const unsigned offset = Columns == transposed ? place + 128 * column : place ^ 2 * column;
        move_matrices<Writes, Columns == transposed, K == 2 ? 2 : 4>(
            box + offset, pairs[0][j].words[0], pairs[1][j].words[0], pairs[0][next].words[0],
            pairs[1][next].words[0]);
      }
    } else {
      using Bits = typename Unit<pair_bytes>::Type;
      place ^= is_staggered() * row_bytes / 2;
#pragma unroll
      for (int i = 0; i < 2 * count; ++i) {
        const int h = i % 2, j = i / 2;
        const unsigned offset = place ^ (first / 2 + 4 * j) * pair_bytes;
        Bits& bits = in_shared<Bits>(box + 8 * h * row_bytes + offset);
        if constexpr (pair_bytes == 2 && Writes) bits = pairs[h][j].words[0];
        else if constexpr (pair_bytes == 2) pairs[h][j].words[0] = bits;
        else if constexpr (Writes) bits = same_bits<Bits>(pairs[h][j]);
        else pairs[h][j] = same_bits<Pair>(Bits(bits));
      }
    }
  }
};

// The box is `Columns` wide, and the fragment starts at its column `first`. `place` is the swizzled
// byte at which this thread would start if `first` were 0.
template <class T, int Columns, int K>
CUTFUSE_INLINE void read_box(Held<T> (&values)[2][K], unsigned box, unsigned place, int first) {
  BoxedFragment<T, Columns, 1, K> fragment;
  fragment.template move<false>(box, place, first);
  fragment.stagger();
#pragma unroll
  for (int i = 0; i < 2 * K; ++i) values[i / K][i % K] = fragment.pairs[i / K][i % K / 2][i % 2];
}

template <class T, int Columns, int Values = 1, int N>
CUTFUSE_INLINE void write_box(Held<T> const (&values)[2][N], unsigned box, unsigned place,
                              int first) {
  BoxedFragment<T, Columns, Values, N / Values> fragment;
#pragma unroll
  for (int i = 0; i < 2 * N; i += 2 * Values)
    fragment.pairs[i / N][i % N / (2 * Values)] = Packed<T, 2 * Values>::of(&values[i / N][i % N]);
  fragment.stagger();
  fragment.template move<true>(box, place, first);
}

}  // namespace cutfuse
