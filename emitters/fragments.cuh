// Moves a thread's share of a tile between its registers and memory.
//
// A fragment is `values[2][K]`: what one thread holds of 64 rows by 4 * K columns. Element [h][k]
// is in row own_row(h) and column own_column(k), so the thread has its columns in adjacent pairs.
// Where each element has two interleaved values, a row of the array is twice as long.
#pragma once

#include "elements.cuh"

namespace cutfuse {

// Hides which bits of a number are zero. Knowing them, the optimiser turns `x + constant` into
// `x | constant`, which no longer folds into the offset of an address.
CUTFUSE_INLINE int opaque(int x) {
  asm("" : "+r"(x));
  return x;
}

// The same number, by a way that ptxas cannot see through. What one block derives from it is then
// not kept in registers for the next.
CUTFUSE_INLINE int renewed(int x) { return __shfl_xor_sync(~0u, x, 0); }

CUTFUSE_INLINE int lane_index() { return threadIdx.x % 32; }
CUTFUSE_INLINE int warp_in_group() { return threadIdx.x / 32 % 4; }
CUTFUSE_INLINE int thread_in_group() { return threadIdx.x % 128; }
CUTFUSE_INLINE int own_row(int h) { return 16 * warp_in_group() + lane_index() / 4 + 8 * h; }
CUTFUSE_INLINE int column_offset(int k) { return k / 2 * 8 + k % 2; }
CUTFUSE_INLINE int own_column(int k) { return opaque(2 * (lane_index() % 4)) + column_offset(k); }
CUTFUSE_INLINE int accumulator_index(int h, int k) { return k / 2 * 4 + 2 * h + k % 2; }

// 0 <= position < extent
CUTFUSE_INLINE bool within(unsigned position, unsigned extent) { return position < extent; }

// Whether any of `length` positions from `first` on is within `extent`.
CUTFUSE_INLINE bool overlaps(int first, int length, int extent) {
  return first > -length && first < extent;
}

// Lane 0's value. The compiler then knows that all lanes agree, as TMA instructions need.
CUTFUSE_INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

template <class T> CUTFUSE_INLINE T& in_shared(unsigned address, int index = 0) {
  return static_cast<T*>(__cvta_shared_to_generic(address))[index];
}

// Waits for the 128 threads of a group.
CUTFUSE_INLINE void sync_group(int group) {
  asm volatile("bar.sync %0, 128;" :: "r"(8 + group) : "memory");
}

// Copies acc[first] onwards, for a `first` that is a multiple of Count and known only at run time.
// Registers cannot be indexed, so this branches to the right copy.
template <int Low, int High, int Count, class T>
CUTFUSE_INLINE void pick_accumulators(T (&part)[Count], T const* acc, int first) {
  constexpr int middle = Low + (High - Low) / Count / 2 * Count;
  if constexpr (middle == Low) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      // Volatile, or the branches would become one select for every accumulator.
      unsigned bits;
      asm volatile("mov.b32 %0, %1;" : "=r"(bits) : "r"(same_bits<unsigned>(acc[Low + i])));
      part[i] = same_bits<T>(bits);
    }
  } else if (first < middle) {
    pick_accumulators<Low, middle>(part, acc, first);
  } else {
    pick_accumulators<middle, High>(part, acc, first);
  }
}

// Makes a fragment of every second column of the accumulators from `source` on. A thread's pair
// lies with two lanes of its quad, in their left or right eight columns: two shuffles bring it.
template <class T, int Count>
CUTFUSE_INLINE void take_alternate_columns(T (&part)[Count], T const* source) {
  const bool odd = lane_index() & 1, upper = lane_index() & 2;
#pragma unroll
  for (int i = 0; i < Count; i += 2) {
    const T left = source[i / 4 * 8 + i % 4], right = source[i / 4 * 8 + i % 4 + 4];
    const T first = __shfl_sync(~0u, odd ? right : left, 2 * odd + upper, 4);
    const T second = __shfl_sync(~0u, odd ? left : right, 2 * odd + !upper, 4);
    part[i] = upper ? second : first;
    part[i + 1] = upper ? first : second;
  }
}

// ---- Vectors in shared memory

// A vector along the tile's columns is laid out so that a thread reads `Run` (2 or 4) of its
// columns at once. This is the index at which a column is kept.
template <int Run> CUTFUSE_INLINE int column_slot(int column) {
  return Run == 2 ? column : (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
}

// Reads a fragment's columns, which start at the tile's column `first`.
template <int Run, class T, int K>
CUTFUSE_INLINE void read_columns(T (&values)[K], unsigned vector, int first) {
  struct alignas(sizeof(T) * Run < 16 ? sizeof(T) * Run : 16) Piece { T values[Run]; };
#pragma unroll
  for (int k = 0; k < K; k += Run) {
    const Piece piece = in_shared<Piece>(vector, lane_index() % 4 + (first + 4 * k) / Run);
#pragma unroll
    for (int i = 0; i < Run; ++i) values[k + i] = piece.values[i];
  }
}

// ---- Fragments in global memory

// Where a fragment lies, and which of its rows and columns exist. A thread's columns are taken as
// one `origin` for the whole tile, plus constants, which then cost no instructions.
struct Window {
  int first_column, offset, columns;
  bool starts_before;  // whether `first_column` may be negative
  bool row_inside[2];

  // Where a thread's columns start, once `trade_pairs` has made `Width` of them adjacent.
  template <int Width> CUTFUSE_INLINE int origin() const {
    const int lane = lane_index() % 4, pairs = Width == 1 ? 1 : Width / 2;
    return opaque(first_column + 8 * (lane % pairs) + 2 * (lane - lane % pairs));
  }
  CUTFUSE_INLINE int ahead(int k) const { return offset + column_offset(k); }
  CUTFUSE_INLINE bool has(int h, int origin, int ahead) const {
    const bool has_started = !starts_before | (ahead >= -origin);
    return row_inside[h] & has_started & (ahead < opaque(columns - origin));
  }
};

// Turns a thread's own `Width / 2` pairs of columns into adjacent ones, or back, by transposing
// among neighbouring lanes. Each access then covers whole 32-byte sectors.
template <int Width, class T, int N> CUTFUSE_INLINE void trade_pairs(Packed<T, N>& run) {
  if constexpr (Width > 2) {
    constexpr int count = Width / 2;
    constexpr bool halves = Packed<T, N>::bytes / count == 2;  // or else a pair fills a word
    unsigned pairs[count];
#pragma unroll
    for (int i = 0; i < count; ++i) pairs[i] = run.words[i >> halves] >> (halves ? i % 2 * 16 : 0);
#pragma unroll
    for (int bit = 1; bit < count; bit *= 2) {
      const bool upper = lane_index() & bit;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        if (i & bit) continue;
        const unsigned low = pairs[i], high = pairs[i | bit];
        const unsigned received = __shfl_xor_sync(~0u, upper ? low : high, bit);
        pairs[i] = upper ? received : low;
        pairs[i | bit] = upper ? high : received;
      }
    }
#pragma unroll
    for (int i = 0; i < Packed<T, N>::count; ++i) {
      if constexpr (halves) run.words[i] = __byte_perm(pairs[2 * i], pairs[2 * i + 1], 0x5410);
      else run.words[i] = pairs[i];
    }
  }
}

// `at(h, origin, ahead)` is an element's address. `Width` columns from a multiple of `Width` are
// adjacent and aligned in memory, and exist all or none.
template <int Width, class Value, int K, class At>
CUTFUSE_INLINE void load_fragment(Value (&values)[2][K], At at, Window window) {
  decltype(load_packed<Width>(at(0, 0, 0))) runs[2][K / Width];
  const int origin = window.origin<Width>();
#pragma unroll
  for (int i = 0; i < 2 * K; i += Width) {
    const int h = i / K, k = i % K, ahead = window.ahead(k);
    runs[h][k / Width] = load_packed<Width>(at(h, origin, ahead), window.has(h, origin, ahead));
  }
#pragma unroll
  for (int i = 0; i < 2 * K; ++i) {
    auto& run = runs[i / K][i % K / Width];
    if (i % Width == 0) trade_pairs<Width>(run);
    values[i / K][i % K] = run[i % Width];
  }
}

// Stores the first `count` elements one by one.
template <class T, int N> CUTFUSE_INLINE void store_start(T* address, Packed<T, N> run, int count) {
#pragma unroll
  for (int i = 0; i < N - 1; ++i) {
    Packed<T, 1> element;
#pragma unroll
    for (int w = 0; w < element.count; ++w)
      element.words[w] = run.words[i * sizeof(T) / 4 + w] >> i * sizeof(T) % 4 * 8;
    store_packed(address + i, element, i < count);
  }
}

// As `load_fragment`, with `Values` for each column. If `Ragged`, a row may end inside a run.
template <class T, int Width, int Values = 1, bool Ragged = false, int N, class At>
CUTFUSE_INLINE void store_fragment(Held<T> const (&values)[2][N], At at, Window window) {
  constexpr int length = Width == 1 ? 1 : Width * Values;
  const int origin = window.origin<Width>();
#pragma unroll
  for (int i = 0; i < 2 * N; i += length) {
    const int h = i / N, ahead = window.ahead(i % N / Values);
    auto run = Packed<T, length>::of(&values[h][i % N]);
    trade_pairs<Width>(run);
    T* address = at(h, origin, ahead) + i % Values;
    const bool inside = window.has(h, origin, ahead);
    const bool whole = inside & (!Ragged || window.has(h, origin, ahead + Width - 1));
    store_packed(address, run, whole);
    if constexpr (Ragged)
      if (inside & !whole) store_start(address, run, (window.columns - origin - ahead) * Values);
  }
}

}  // namespace cutfuse
