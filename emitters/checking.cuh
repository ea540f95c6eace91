// What the tuner checks results with, so that they need not leave the device.
#pragma once

#include "elements.cuh"

namespace cutfuse {

using Count = unsigned long long;

CUTFUSE_INLINE Count first_index() { return 1ull * blockIdx.x * blockDim.x + threadIdx.x; }
CUTFUSE_INLINE Count index_step() { return 1ull * gridDim.x * blockDim.x; }

template <class Bits>
CUTFUSE_INLINE void gather(Bits const* from, Count const* offsets, Bits* to, Count size) {
  for (Count i = first_index(); i < size; i += index_step()) to[i] = from[offsets[i]];
}

template <class T, class Bits> CUTFUSE_INLINE float value_of(Bits bits) {
  if constexpr (Holder<T>::narrow) return T::unpack(bits, 0);
  else return same_bits<T>(bits);
}

// Adds to counts[0] the elements whose bits are those of `again`, and to counts[1] those that are
// close to `standard`. Counting what is right, a launch that did nothing cannot pass for a success.
template <class T, class Bits, bool IsFloat>
CUTFUSE_INLINE void compare(Bits const* result, Bits const* again, Bits const* standard,
                            Count* counts, Count size, float relative, float absolute) {
  Count repeated = 0, close = 0;
  for (Count i = first_index(); i < size; i += index_step()) {
    const Bits got = result[i], wanted = standard[i];
    repeated += got == again[i];
    bool is_close = got == wanted;
    if constexpr (IsFloat) {
      const float x = value_of<T>(got), y = value_of<T>(wanted);
      // The last term is NaN if y is infinite, which only the same bits then match.
      is_close |= fabsf(x - y) <= absolute + relative * fabsf(y) + (y - y) || (x != x && y != y);
    }
    close += is_close;
  }
  atomicAdd(counts, repeated);
  atomicAdd(counts + 1, close);
}

}  // namespace cutfuse
