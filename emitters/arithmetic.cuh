// The ops of ir/ops.py that need no approximation: integers, selection, division and random bits.
//
// Templates take bool and the integer types, and overloads take float. Integers wrap as torch's do,
// and nothing here traps or is undefined. Error bounds are in the op table, where tests hold them.
#pragma once

#define CF_INLINE __device__ __forceinline__
// A rare case, kept out of line so that the 128 or more elements of a thread share one copy.
#define CF_SLOW_PATH static __device__ __noinline__

namespace cf {

using Wide = unsigned long long;  // Signed overflow is undefined; the compiler narrows this again.

// The special function unit, which has an eighth of the rate of FMA. With .ftz each is a single
// instruction, and takes and gives 0 in place of subnormals. The errors are the PTX ISA's.
#define CF_APPROXIMATE(name, instruction)                \
  CF_INLINE float name(float x) {                        \
    asm(instruction ".f32 %0, %1;" : "=f"(x) : "f"(x));  \
    return x;                                            \
  }
CF_APPROXIMATE(quick_reciprocal, "rcp.approx.ftz")  // 1 ulp
CF_APPROXIMATE(quick_sqrt, "sqrt.approx.ftz")       // 2^-23, relative
CF_APPROXIMATE(exp2, "ex2.approx.ftz")              // 2 ulp
CF_APPROXIMATE(rough_log2, "lg2.approx")            // 2^-22 of max(1, the result)
CF_APPROXIMATE(rsqrt, "rsqrt.approx")               // 2^-22.9, relative
#undef CF_APPROXIMATE

constexpr float least_normal = 0x1p-126f;
constexpr unsigned infinity_bits = 0x7f800000u;

// ---- Classes of number

template <class T> CF_INLINE bool isnan(T) { return false; }
template <class T> CF_INLINE bool isinf(T) { return false; }
template <class T> CF_INLINE bool isfinite(T) { return true; }
CF_INLINE bool isnan(float x) { return x != x; }
CF_INLINE bool isinf(float x) { return fabsf(x) == __uint_as_float(infinity_bits); }
CF_INLINE bool isfinite(float x) { return fabsf(x) < __uint_as_float(infinity_bits); }
template <class T> CF_INLINE bool is_negative(T x) { return static_cast<long long>(x) < 0; }
// 65520 is halfway from the largest f16 to 2^16, and rounds up.
CF_INLINE float overflow(float x) {
  return fabsf(x) < 65520.f ? x : x * __uint_as_float(infinity_bits);
}

// ---- Selection

template <class T> CF_INLINE T maximum(T a, T b) { return a < b ? b : a; }
template <class T> CF_INLINE T minimum(T a, T b) { return b < a ? b : a; }
CF_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
CF_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
template <class T> CF_INLINE T fmax(T a, T b) { return maximum(a, b); }
template <class T> CF_INLINE T fmin(T a, T b) { return minimum(a, b); }
CF_INLINE float fmax(float a, float b) { return fmaxf(a, b); }
CF_INLINE float fmin(float a, float b) { return fminf(a, b); }
template <class T> CF_INLINE T relu(T x) { return maximum(x, T(0)); }

// ---- Integers

template <class T> CF_INLINE T add(T a, T b) { return T(Wide(a) + Wide(b)); }
template <class T> CF_INLINE T sub(T a, T b) { return T(Wide(a) - Wide(b)); }
template <class T> CF_INLINE T mul(T a, T b) { return T(Wide(a) * Wide(b)); }
template <class T> CF_INLINE T neg(T x) { return sub(T(0), x); }
template <class T> CF_INLINE T abs(T x) { return is_negative(x) ? neg(x) : x; }
template <class T> CF_INLINE T sign(T x) { return is_negative(x) ? T(-1) : T(x != 0); }

// C++ leaves division undefined by 0, and by -1 for the least integer.
template <class T> CF_INLINE T trunc_divide(T a, T b) {
  return b == 0 ? T(0) : static_cast<long long>(b) == -1 ? neg(a) : T(a / b);
}
template <class T> CF_INLINE T fmod(T a, T b) {
  return b == 0 ? T(0) : sub(a, mul(trunc_divide(a, b), b));
}
// Whether a division that left `rest` rounded its quotient up.
template <class T> CF_INLINE bool rounded_up(T rest, T b) {
  return rest != 0 && is_negative(rest) != is_negative(b);
}
template <class T> CF_INLINE T floor_divide(T a, T b) {
  return sub(trunc_divide(a, b), T(rounded_up(fmod(a, b), b)));
}
template <class T> CF_INLINE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rounded_up(rest, b) ? add(rest, b) : rest;
}

template <class T> CF_INLINE T pow(T base, T exponent) {
  if (is_negative(exponent)) return abs(base) != 1 ? T(0) : exponent & 1 ? base : T(1);
  T result = 1;
#pragma unroll 1
  for (; exponent != 0; exponent >>= 1, base = mul(base, base))
    if (exponent & 1) result = mul(result, base);
  return result;
}

template <class T> CF_INLINE T bitwise_and(T a, T b) { return a & b; }
template <class T> CF_INLINE T bitwise_or(T a, T b) { return a | b; }
template <class T> CF_INLINE T bitwise_xor(T a, T b) { return a ^ b; }
template <class T> CF_INLINE T bitwise_not(T x) { return ~x; }
CF_INLINE bool bitwise_not(bool x) { return !x; }
template <class T> CF_INLINE T bitwise_left_shift(T a, T b) {
  return Wide(b) < 8 * sizeof(T) ? T(Wide(a) << b) : T(0);
}
template <class T> CF_INLINE T bitwise_right_shift(T a, T b) {
  return Wide(b) < 8 * sizeof(T) ? T(a >> b) : T(-int(is_negative(a)));
}

// ---- Floats

CF_INLINE float abs(float x) { return fabsf(x); }
CF_INLINE float sign(float x) { return (x > 0.f ? 1.f : 0.f) - (x < 0.f ? 1.f : 0.f); }
CF_INLINE float copysign(float a, float b) { return copysignf(a, b); }
CF_INLINE float floor(float x) { return floorf(x); }
CF_INLINE float ceil(float x) { return ceilf(x); }
CF_INLINE float trunc(float x) { return truncf(x); }
CF_INLINE float round(float x) { return rintf(x); }

// One Newton step rounds all but a few quotients correctly, with none of the calls of C++'s `/`.
// Where b is the same for many elements, five instructions remain for each.
CF_INLINE float div(float a, float b) {
  // Scaling keeps both b and its reciprocal normal.
  const float scale = fabsf(b) < least_normal ? 0x1p24f : fabsf(b) > 0x1p126f ? 0.25f : 1.f;
  a *= scale, b *= scale;
  const float inverse = quick_reciprocal(b), guess = a * inverse;
  const float refined = fmaf(fmaf(-guess, b, a), inverse, guess);
  return fabsf(refined) > 0.f ? refined : guess;  // The step spoils infinities and signed zeros.
}
CF_INLINE float reciprocal(float x) { return div(1.f, x); }
CF_INLINE float trunc_divide(float a, float b) { return truncf(div(a, b)); }

CF_INLINE float sqrt(float x) {
  const float inverse = rsqrt(x), guess = x * inverse;
  const float refined = fmaf(fmaf(-guess, guess, x), 0.5f * inverse, guess);
  return x == 0.f || x == __uint_as_float(infinity_bits) ? x : refined;
}

CF_SLOW_PATH float long_fmod(float a, float b) { return fmodf(a, b); }

// Exact. Below 2^21 the rounded quotient is the truncated one, or one more.
CF_INLINE float fmod(float a, float b) {
  const float above = fabsf(a), below = fabsf(b);
  float quotient = rintf(above * quick_reciprocal(below));
  if (!(quotient < 0x1p21f && below < 0x1p126f)) return long_fmod(a, b);
  quotient -= fmaf(-quotient, below, above) < 0.f ? 1.f : 0.f;
  return copysignf(fmaf(-quotient, below, above), a);
}
CF_INLINE bool rounded_up(float rest, float b) { return rest != 0.f && (rest < 0.f) != (b < 0.f); }
CF_INLINE float remainder(float a, float b) {
  const float rest = fmod(a, b);
  return rounded_up(rest, b) ? rest + b : rest;
}
// As in Python, this agrees with `remainder`, where flooring a rounded quotient would not.
CF_INLINE float floor_divide(float a, float b) {
  const float rest = b == 0.f ? 0.f : fmod(a, b);
  return rintf(div(a - rest, b)) - (rounded_up(rest, b) ? 1.f : 0.f);
}

// Ties go away from zero. The few largest numbers round down, as rounding up would overflow.
CF_INLINE float round_tf32(float x) {
  const float nearest = __uint_as_float(__float_as_uint(x) + 0x1000u & 0xffffe000u);
  constexpr float largest = 0x1.ffcp127f;
  return fabsf(x) < largest ? nearest : isfinite(x) ? copysignf(largest, x) : x;
}

// ---- Random bits. ir/references.py gives the same ones.

CF_INLINE Wide split_mix(Wide z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// Output number `row` of the SplitMix64 generator whose state is the hashed seed.
CF_INLINE long long random_key(Wide seed, Wide row) {
  constexpr Wide gamma = 0x9e3779b97f4a7c15ull;
  return split_mix(split_mix(seed + gamma) + row * gamma);
}

CF_INLINE unsigned fold_product(unsigned word, unsigned factor) {
  const Wide product = Wide(word) * factor;
  return unsigned(product) ^ unsigned(product >> 32);
}

// The key is already random, so two folded products of a Weyl sequence are enough.
CF_INLINE float random_uniform(Wide key, unsigned column) {
  const unsigned counter = unsigned(key) + column * 0x9e3779b9u;
  const unsigned mixed = fold_product(counter, 0xd2511f53u) ^ unsigned(key >> 32);
  return __uint_as_float((fold_product(mixed, 0xcd9e8d57u) >> 9) + 0x3f800000u) - 1.f;
}

}  // namespace cf
