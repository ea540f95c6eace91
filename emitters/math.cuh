// The elementary functions and activations of ir/ops.py, in f32, in as few instructions as their
// bounds allow. Each comment gives the error; the op table has the exact form that tests hold.
//
// Polynomials are minimax fits over the stated range, weighted by the error that the function may
// have there. Results below 2^-126 may be 0. Infinities and NaN give what they give in torch.
#pragma once

#include "arithmetic.cuh"

namespace cf {

constexpr float log2_e = 1.44269504f, ln_2 = 0.693147181f;
constexpr float pi = 3.14159265f;

// c0 + x * (c1 + x * (...)): one FMA for each degree.
CF_INLINE float polynomial(float, float last) { return last; }
template <class... Rest> CF_INLINE float polynomial(float x, float first, Rest... rest) {
  return fmaf(polynomial(x, rest...), x, first);
}

// ---- Powers and logarithms

// Relative 2^-21 max(1, |x|): little more than x's own rounding causes.
CF_INLINE float exp(float x) { return exp2(x * log2_e); }

// Relative 2^-20 max(1, x).
CF_INLINE float expm1(float x) {
  const float near =
      polynomial(x, 1.f, 0.49999982f, 0.16666138f, 0.041669104f, 0.008402264f, 0.0013872455f);
  return fabsf(x) < 0.5f ? x * near : exp(x) - 1.f;
}

// `unit` times the natural logarithm of x, where `excess` is x - 1. Relative 2^-19: the hardware's
// error is absolute near 1, so a polynomial takes over there.
CF_INLINE float logarithm(float x, float excess, double unit) {
  const float near = excess * polynomial(excess, 1.f, -0.5000034f, 0.33334255f, -0.24954832f,
                                         0.1992841f, -0.18110326f, 0.15927082f);
  const float far = rough_log2(x) * float(unit * 0.6931471805599453);
  return fabsf(excess) < 0.25f ? near * float(unit) : far;
}
CF_INLINE float log(float x) { return logarithm(x, x - 1.f, 1.); }
CF_INLINE float log2(float x) { return logarithm(x, x - 1.f, 1.4426950408889634); }
CF_INLINE float log10(float x) { return logarithm(x, x - 1.f, 0.4342944819032518); }
CF_INLINE float log1p(float x) { return logarithm(1.f + x, x, 1.); }

CF_SLOW_PATH float general_pow(float a, float b) { return powf(a, b); }

// Relative 2^-20. The logarithm is carried in two floats, because b multiplies its error: RoPE's
// frequencies, which positions multiply again, are powers of this kind.
CF_INLINE float pow(float a, float b) {
  // a = 2^k (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const int exponent = __float_as_uint(a) - 0x3f3504f3u & 0xff800000u;
  const float k = exponent >> 23, f = __uint_as_float(__float_as_uint(a) - exponent) - 1.f;
  // log2(1 + f) = 2 log2(e) atanh(s), where s = f / (f + 2).
  const float inverse = quick_reciprocal(f + 2.f), s = f * inverse, square = s * s;
  const float s_low = inverse * fmaf(-s, f, fmaf(-2.f, s, f));
  constexpr float slope = 2.88539f, slope_low = 3.851926e-08f;
  const float high = fmaf(s, slope, k);
  float low = fmaf(s_low, fmaf(square, slope, slope), fmaf(s, slope, k - high));
  low = fmaf(s, polynomial(square, slope_low, 0.96179825f, 0.5767564f, 0.43090573f), low);
  const float power = fmaf(high, b, low * b), power_low = fmaf(low, b, fmaf(high, b, -power));
  const bool is_positive_normal = __float_as_uint(a) - 0x00800000u < 0x7f000000u;
  if (!(is_positive_normal && fabsf(power) < 126.f)) return general_pow(a, b);
  const float result = exp2(power);
  return fmaf(result, power_low * ln_2, result);
}

// Relative 2^-20.
CF_INLINE float hypot(float a, float b) {
  const float longer = maximum(fabsf(a), fabsf(b)), ratio = div(fminf(fabsf(a), fabsf(b)), longer);
  const float length = longer == 0.f ? 0.f : longer * quick_sqrt(fmaf(ratio, ratio, 1.f));
  return isinf(a) || isinf(b) ? __uint_as_float(infinity_bits) : length;
}

// Absolute 2^-20, relative 2^-19. Away from 0, erfc is 2 to the power of a polynomial, which falls
// without bound and so needs no clamp.
CF_INLINE float erf(float x) {
  const float tail = exp2(polynomial(fabsf(x), -8.105909e-05f, -1.6272572f, -0.9202483f,
                                     -0.14654045f, 0.02842434f, -0.0027119366f));
  const float near = x * polynomial(x * x, 1.1283786f, -0.37600988f, 0.109307796f);
  return fabsf(x) < 0.3f ? near : copysignf(1.f - tail, x);
}

// Relative 2^-20 max(1, x)^2. The polynomial is erfc(x) exp(x^2) / t, for x from 0 to 10.
CF_INLINE float erfc(float x) {
  const float t = quick_reciprocal(fmaf(fabsf(x), 0.4f, 1.f));
  const float tail = exp(-x * x) * t * polynomial(t, 0.22521582f, 0.233287f, 0.15525147f, 0.367119f,
                                                  -0.30892667f, 0.62498665f, -0.3651f, 0.06816665f);
  return x < 0.f ? 2.f - tail : tail;
}

// ---- Circular functions: relative 2^-20, and past 2^20 radians absolute 2^-21

// The same angle, between -pi and pi, for |x| of 2^20 or more. This is Payne and Hanek's method:
// x is an integer times 2^e, and the first e bits of 1 / (2 pi) only add whole turns.
CF_SLOW_PATH float reduce_angle(float x) {
  const unsigned bits = __float_as_uint(x);
  const int skipped = (bits >> 23 & 0xff) - 150 + 8;  // the table starts with 8 zeros
  constexpr Wide first = 0x0028be60db939105ull, second = 0x4a7f09d5f47d4d37ull;
  constexpr Wide third = 0x7036d8a5664f10e4ull;
  const Wide upper = skipped < 64 ? first : second, lower = skipped < 64 ? second : third;
  const Wide window = upper << (skipped & 63) | lower >> 1 >> (~skipped & 63);
  const long long turns = window * (bits & 0x7fffff | 0x800000);  // in units of 2^-64
  const float angle = float(turns) * (pi * 0x1p-63f);
  return (x < 0.f ? -angle : angle) + 0.f * x;  // An infinite angle has no sine.
}

// sin(x), or with `Cosine` cos(x). It subtracts the nearest zero of the function, with pi in three
// parts so that results near a zero keep their digits.
template <bool Cosine> CF_INLINE float sinusoid(float x) {
  if (fabsf(x) >= 0x1p20f) x = reduce_angle(x);
  constexpr float whole = 0x1.8p23f;  // Adding this rounds to an integer, left in the low bits.
  const float count = Cosine ? fmaf(x, 1.f / pi, 0.5f) + whole : fmaf(x, 1.f / pi, whole);
  const float k = Cosine ? count - whole - 0.5f : count - whole;
  const float r = fmaf(k, 3.430249e-15f, fmaf(k, 8.742278e-08f, fmaf(k, -pi, x)));
  const float sine =
      r * polynomial(r * r, 1.f, -0.16666657f, 0.008332985f, -0.00019803346f, 2.5915338e-06f);
  return __uint_as_float(__float_as_uint(sine) + (__float_as_uint(count) << 31));
}
CF_INLINE float sin(float x) { return sinusoid<false>(x); }
CF_INLINE float cos(float x) { return sinusoid<true>(x); }
CF_INLINE float tan(float x) { return sin(x) * quick_reciprocal(cos(x)); }

// CUDA's own are short and make no calls.
CF_INLINE float asin(float x) { return asinf(x); }
CF_INLINE float acos(float x) { return acosf(x); }
CF_INLINE float atan(float x) { return atanf(x); }

CF_INLINE float atan2(float a, float b) {
  // 0 / 0 and inf / inf have an angle too.
  const float ratio = fabsf(a) != fabsf(b) ? fabsf(div(a, b)) : a == 0.f ? 0.f : 1.f;
  const float angle = atanf(ratio);
  return copysignf(__float_as_int(b) < 0 ? pi - angle : angle, a);
}

// ---- Hyperbolic functions

// exp(|x|) / 2, which overflows only when sinh and cosh do. They have the error of `exp`, doubled.
CF_INLINE float half_exp(float x) { return exp2(fmaf(fabsf(x), log2_e, -1.f)); }
CF_INLINE float cosh(float x) { return fmaf(0.25f, quick_reciprocal(half_exp(x)), half_exp(x)); }
CF_INLINE float sinh(float x) {
  const float far = fmaf(-0.25f, quick_reciprocal(half_exp(x)), half_exp(x));
  const float near = x * polynomial(x * x, 1.f, 0.16666718f, 0.008330223f, 0.00020376634f);
  return fabsf(x) < 1.f ? near : copysignf(far, x);
}

// Absolute 2^-20, relative 2^-19. The hardware's tanh.approx is 500 times rougher.
CF_INLINE float tanh(float x) {
  const float far = fmaf(-2.f, quick_reciprocal(1.f + exp2(fabsf(x) * (2.f * log2_e))), 1.f);
  return fabsf(x) < 0.3f ? x * polynomial(x * x, 1.f, -0.33315548f, 0.1268453f) : copysignf(far, x);
}

// Relative 2^-19. Past 2^24, asinh and acosh are both log(2 x), whose argument might overflow.
CF_INLINE float inverse_hyperbolic(float x, float excess) {
  return log1p(x > 0x1p24f ? x : excess) + (x > 0x1p24f ? ln_2 : 0.f);
}
CF_INLINE float asinh(float x) {
  const float a = fabsf(x), root = quick_sqrt(fmaf(a, a, 1.f));
  return copysignf(inverse_hyperbolic(a, fmaf(a * a, quick_reciprocal(1.f + root), a)), x);
}
CF_INLINE float acosh(float x) {
  return inverse_hyperbolic(x, fmaf(quick_sqrt(x - 1.f), quick_sqrt(x + 1.f), x - 1.f));
}
CF_INLINE float atanh(float x) {
  const float a = minimum(fabsf(x), 2.f);  // The reciprocal of a huge number would be 0.
  return copysignf(0.5f * log1p(2.f * a * quick_reciprocal(1.f - a)), x);
}

// ---- Activations

// sigmoid(x) from `power` = -x log2(e). Relative 2^-21 max(1, -x).
CF_INLINE float logistic(float power) { return quick_reciprocal(1.f + exp2(power)); }
CF_INLINE float sigmoid(float x) { return logistic(x * -log2_e); }
CF_INLINE float silu(float x) { return x * sigmoid(x); }

// sigmoid(-x), with no cancellation. Saturation is free, and turns the NaN of inf * 0 into 0.
CF_INLINE float logistic_rest(float power) { return __saturatef(exp2(power) * logistic(power)); }

// Absolute 2^-20.
CF_INLINE float silu_slope(float x) {
  return sigmoid(x) * fmaf(logistic_rest(x * -log2_e), x, 1.f);
}

// The tanh form is x sigmoid(x (linear + cubic x^2)). Absolute 2^-21 |x|.
constexpr float gelu_linear = 1.59576912f, gelu_cubic = 0.0713548163f;
CF_INLINE float gelu_power(float x, float square) {
  return x * fmaf(square, -gelu_cubic * log2_e, -gelu_linear * log2_e);
}
CF_INLINE float gelu_tanh(float x) { return x * logistic(gelu_power(x, x * x)); }

// Absolute 2^-20.
CF_INLINE float gelu_tanh_slope(float x) {
  const float square = fminf(x * x, 900.f), power = gelu_power(x, square);
  const float stretch = fmaf(square, 3.f * gelu_cubic, gelu_linear);
  return logistic(power) * fmaf(logistic_rest(power) * x, stretch, 1.f);
}

// gelu(x) = relu(x) - a Q(a), where a = |x| and Q is the normal tail, 2 to the power of a
// polynomial. Absolute 2^-21 |x|, and down to x = -4 also relative 2^-10. At 14 the power is 0.
CF_INLINE float gelu(float x) {
  const float a = fminf(fabsf(x), 14.f);
  const float tail = exp2(polynomial(a, -1.f, -1.1511116f, -0.4590878f, -0.052969318f, 0.007804541f,
                                     -0.00069427904f, 2.6169866e-05f));
  return fmaf(-a, tail, relu(x));
}

// Absolute 2^-20. The slope at -a has one zero; divided by a - zero it is a falling exponential.
CF_INLINE float gelu_slope(float x) {
  const float a = fabsf(x);
  const float left = (0.75179152f - a) * exp2(polynomial(a, -0.5884052f, -0.3831657f, -0.56085175f,
      -0.054401807f, 0.014311858f, -0.0026666736f, 0.00030168597f, -1.506371e-05f));
  return x > 0.f ? 1.f - left : left;
}

// Relative 2^-20 max(1, -x). The polynomial is log1p(t) / t, for t from 0 to 1.
CF_INLINE float softplus(float x) {
  const float t = exp(-fabsf(x));
  return fmaf(t, polynomial(t, 1.f, -0.4999818f, 0.33284038f, -0.24536698f, 0.17846704f,
                            -0.109015375f, 0.044981156f, -0.0087774005f), relu(x));
}

// tanh(softplus(x)) = n / (n + 2), where n = e^x (e^x + 2). Absolute 2^-21 |x|.
CF_INLINE float mish(float x) {
  const float power = exp(fminf(x, 20.f)), n = power * (power + 2.f);
  return x * (n * quick_reciprocal(n + 2.f));
}

}  // namespace cf
