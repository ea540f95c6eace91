// Elements in memory and in registers, and the types of a kernel's parameters.
//
// A narrow float is stored in its own type and held as a float. All other types are held as they
// are stored. Rounding is to nearest even; to fp8 it saturates, and keeps NaN.
#pragma once

#include "offsets.cuh"

// Generated code names each position and value, whether or not a later statement needs it.
#pragma nv_diag_suppress 177

#define CUTFUSE_INLINE __device__ __forceinline__

namespace cutfuse {

struct alignas(64) TensorMap { unsigned char bytes[128]; };

// Divides numbers from 0 up to 2^31 by a run-time value, with a multiply and a shift.
struct Divisor {
  int value;
  unsigned multiplier, shift;
  CUTFUSE_INLINE int quotient(int n) const { return __umulhi(n, multiplier) >> shift; }
  CUTFUSE_INLINE int remainder(int n) const { return n - quotient(n) * value; }
};

// Each narrow float converts two at a time: `pack` puts `low` in the lower bits of its result, and
// `unpack` takes element `i` of a 32-bit word.
struct bf16 {
  unsigned short bits;
  static CUTFUSE_INLINE unsigned pack(float low, float high) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
  static CUTFUSE_INLINE float unpack(unsigned word, int i) {
    return __uint_as_float(i ? word & 0xffff0000u : word << 16);
  }
};

struct f16 {
  unsigned short bits;
  static CUTFUSE_INLINE unsigned pack(float low, float high) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
  }
  static CUTFUSE_INLINE float unpack(unsigned word, int i) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(word >> 16 * i)));
    return value;
  }
};

// Rounds to fp8 in integer arithmetic, for GPUs before sm_89.
template <int MantissaBits, int Bias, int Largest>
CUTFUSE_INLINE unsigned encode_fp8(float x) {
  constexpr int dropped = 23 - MantissaBits;
  constexpr unsigned least_normal = (128u - Bias) << 23;
  // Floats the size of this one lie as far apart as fp8's subnormals, so adding it rounds to them.
  constexpr unsigned anchor = least_normal + (dropped << 23);
  const float magnitude = fminf(fabsf(x), Largest);
  const unsigned bits = __float_as_uint(magnitude);
  const unsigned subnormal = __float_as_uint(magnitude + __uint_as_float(anchor)) - anchor;
  const unsigned rounded = bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  const unsigned normal = (rounded >> dropped) - ((127 - Bias) << MantissaBits);
  const unsigned sign = __float_as_uint(x) >> 24 & 0x80;
  return x != x ? 0x7f : sign | (bits < least_normal ? subnormal : normal);
}

struct e4m3 {
  unsigned char bits;
  static CUTFUSE_INLINE unsigned pack(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode_fp8<3, 7, 448>(low) | encode_fp8<3, 7, 448>(high) << 8;
#endif
  }
  static CUTFUSE_INLINE float unpack(unsigned word, int i) {
#if __CUDA_ARCH__ >= 890
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(halves) : "h"(static_cast<unsigned short>(word >> 16 * (i / 2))));
    return f16::unpack(halves, i % 2);
#else
    // Moved into an f16's fields, the exponent is 8 too small.
    const unsigned magnitude = word >> 8 * i & 0x7f, sign = word >> 8 * i & 0x80;
    return 256.f * f16::unpack(magnitude == 0x7f ? 0x7fff : sign << 8 | magnitude << 7, 0);
#endif
  }
};

struct e5m2 {
  unsigned char bits;
  static CUTFUSE_INLINE unsigned pack(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode_fp8<2, 15, 57344>(low) | encode_fp8<2, 15, 57344>(high) << 8;
#endif
  }
  // It is the upper byte of an f16.
  static CUTFUSE_INLINE float unpack(unsigned word, int i) {
    return f16::unpack((word >> 8 * i & 0xff) << 8, 0);
  }
};

template <class T> struct Holder { using Type = T; static constexpr bool narrow = false; };
struct NarrowHolder { using Type = float; static constexpr bool narrow = true; };
template <> struct Holder<bf16> : NarrowHolder {};
template <> struct Holder<f16> : NarrowHolder {};
template <> struct Holder<e4m3> : NarrowHolder {};
template <> struct Holder<e5m2> : NarrowHolder {};
template <class T> using Held = typename Holder<T>::Type;

// The nearest value that the narrow float T has.
template <class T> CUTFUSE_INLINE float round_to(float x) { return T::unpack(T::pack(0.f, x), 1); }
// A bf16 above a zero is that float already.
template <> CUTFUSE_INLINE float round_to<bf16>(float x) {
  return __uint_as_float(bf16::pack(0.f, x));
}

template <class To, class From> CUTFUSE_INLINE To same_bits(From const& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// N adjacent elements in registers, as they lie in memory. N is a power of two.
template <class T, int N> struct Packed {
  static constexpr int size = sizeof(T), bytes = N * size, count = (bytes + 3) / 4;
  unsigned words[count];

  CUTFUSE_INLINE Held<T> operator[](int i) const {
    const unsigned word = words[i * size / 4];
    if constexpr (Holder<T>::narrow) return T::unpack(word, i % (4 / size));
    else if constexpr (size == 8) return 1ull * words[2 * i + 1] << 32 | word;
    else if constexpr (size == 4) return same_bits<T>(word);
    else return static_cast<T>(word >> i * size % 4 * 8 & ((1 << 8 * size) - 1));
  }

  // Rounds values[0] to values[N - 1].
  static CUTFUSE_INLINE Packed of(Held<T> const* values) {
    Packed packed{};
#pragma unroll
    for (int i = 0; i < N; i += Holder<T>::narrow ? 2 : 1) {
      unsigned& word = packed.words[i * size / 4];
      const int shift = i * size % 4 * 8;
      if constexpr (Holder<T>::narrow) word |= T::pack(values[i], values[i + (N > 1)]) << shift;
      else if constexpr (size == 8) word = values[i], packed.words[2 * i + 1] = values[i] >> 32;
      else if constexpr (size == 4) word = same_bits<unsigned>(values[i]);
      else word |= (values[i] & ((1u << 8 * size) - 1)) << shift;
    }
    return packed;
  }
};

// An instruction that runs only where operand `condition` is not 0. Given an `if`, the compiler
// would make a branch, and move the work that feeds the instruction behind it.
#define CUTFUSE_IF(condition, instruction) \
  "{ .reg .pred valid; setp.ne.u32 valid, %" #condition ", 0; @valid " instruction "; }"

// Reads N elements from global memory, or gives zeros if not `valid`. The address is a multiple of
// their size, or of 16 bytes. An input may be an output's memory, so this is no read-only load.
template <int N, class T>
CUTFUSE_INLINE Packed<T, N> load_packed(T const* address, bool valid = true) {
  constexpr int bytes = Packed<T, N>::bytes;
  const unsigned flag = valid;
  Packed<T, N> packed{};
#pragma unroll
  for (int i = 0; i < bytes; i += 16) {
    unsigned* w = packed.words + i / 4;
    const auto at = __cvta_generic_to_global(address + i / sizeof(T));
    if constexpr (bytes == 1)
      asm volatile(CUTFUSE_IF(2, "ld.global.u8 %0, [%1]") : "+r"(w[0]) : "l"(at), "r"(flag));
    else if constexpr (bytes == 2)
      asm volatile(CUTFUSE_IF(2, "ld.global.u16 %0, [%1]") : "+r"(w[0]) : "l"(at), "r"(flag));
    else if constexpr (bytes == 4)
      asm volatile(CUTFUSE_IF(2, "ld.global.u32 %0, [%1]") : "+r"(w[0]) : "l"(at), "r"(flag));
    else if constexpr (bytes == 8)
      asm volatile(CUTFUSE_IF(3, "ld.global.v2.u32 {%0, %1}, [%2]")
                   : "+r"(w[0]), "+r"(w[1]) : "l"(at), "r"(flag));
    else
      asm volatile(CUTFUSE_IF(5, "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3]) : "l"(at), "r"(flag));
  }
  return packed;
}

template <int N, class T>
CUTFUSE_INLINE void store_packed(T* address, Packed<T, N> packed, bool valid = true) {
  constexpr int bytes = Packed<T, N>::bytes;
  const unsigned flag = valid;
#pragma unroll
  for (int i = 0; i < bytes; i += 16) {
    unsigned const* w = packed.words + i / 4;
    const auto at = __cvta_generic_to_global(address + i / sizeof(T));
    if constexpr (bytes == 1)
      asm volatile(CUTFUSE_IF(0, "st.global.u8 [%1], %2") :: "r"(flag), "l"(at), "r"(w[0]));
    else if constexpr (bytes == 2)
      asm volatile(CUTFUSE_IF(0, "st.global.u16 [%1], %2") :: "r"(flag), "l"(at), "r"(w[0]));
    else if constexpr (bytes == 4)
      asm volatile(CUTFUSE_IF(0, "st.global.u32 [%1], %2") :: "r"(flag), "l"(at), "r"(w[0]));
    else if constexpr (bytes == 8)
      asm volatile(CUTFUSE_IF(0, "st.global.v2.u32 [%1], {%2, %3}")
                   :: "r"(flag), "l"(at), "r"(w[0]), "r"(w[1]));
    else
      asm volatile(CUTFUSE_IF(0, "st.global.v4.u32 [%1], {%2, %3, %4, %5}")
                   :: "r"(flag), "l"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}

template <class T> CUTFUSE_INLINE Held<T> load_element(T const* address, bool valid = true) {
  return load_packed<1>(address, valid)[0];
}

template <class T>
CUTFUSE_INLINE void store_element(T* address, Held<T> value, bool valid = true) {
  store_packed(address, Packed<T, 1>::of(&value), valid);
}

}  // namespace cutfuse
