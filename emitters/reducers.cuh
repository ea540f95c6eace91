// The running state of each kind of reduction, over float, int or long long.
//
// A new reducer is empty. `fold` takes a few items at a time, at rising positions, and ignores
// those that are not valid by a select, never a branch. `merge` joins two reducers. The result
// depends only on the order of the calls, so a fixed order gives the same bits on every run.
// Items are subtracted from with __fsub_rn: a product fused into that would not cancel itself.
#pragma once

#include "elements.cuh"

namespace cutfuse {

template <class T> struct Item {
  T value;
  int position;  // only argmax and argmin look at it
  bool valid;
};

constexpr float greatest_float = 3.402823466e38f;

template <class T> constexpr bool is_float = false;
template <> constexpr bool is_float<float> = true;

// What every value is at least as large (or as small) as.
template <class T, bool Largest> CUTFUSE_INLINE T worst() {
  if constexpr (is_float<T>) {
    return __uint_as_float(Largest ? 0xff800000u : 0x7f800000u);
  } else {
    constexpr T greatest = ~0ull >> (65 - 8 * sizeof(T));
    return Largest ? -greatest - 1 : greatest;
  }
}

// The larger or the smaller; NaN if either is.
template <bool Largest, class T> CUTFUSE_INLINE T better(T a, T b) {
  if constexpr (!is_float<T>) a = (Largest ? b > a : b < a) ? b : a;
  else if constexpr (Largest) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  else asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T> struct Sum {
  // Adding to -0 changes no float, so the compiler drops the first addition.
  T value = -T(0);

  template <int N> CUTFUSE_INLINE void fold(Item<T> const (&items)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) value += items[i].valid ? items[i].value : T(0);
  }
  CUTFUSE_INLINE void merge(Sum const& other) { value += other.value; }
  CUTFUSE_INLINE T result() const { return value + T(0); }
};

template <class T, bool Largest> struct Extreme {
  T value = worst<T, Largest>();

  template <int N> CUTFUSE_INLINE void fold(Item<T> const (&items)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      value = better<Largest>(value, items[i].valid ? items[i].value : worst<T, Largest>());
  }
  CUTFUSE_INLINE void merge(Extreme const& other) { value = better<Largest>(value, other.value); }
  CUTFUSE_INLINE T result() const { return value; }
};
template <class T> using Amax = Extreme<T, true>;
template <class T> using Amin = Extreme<T, false>;

// The first NaN wins, and otherwise the first of the best.
template <class T, bool Largest> struct ArgExtreme {
  static constexpr unsigned nowhere = 1u << 31;
  T value = worst<T, Largest>();
  unsigned where = nowhere;  // at least `nowhere` until something beats the worst value

  static CUTFUSE_INLINE bool beats(T a, T b) { return !(Largest ? a <= b : a >= b) & (b == b); }

  template <int N> CUTFUSE_INLINE void fold(Item<T> const (&items)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool wins = items[i].valid & beats(items[i].value, value);
      value = wins ? items[i].value : value;
      where = wins ? items[i].position : where;
    }
  }
  // The same for up to 16 floats, whose positions are constants less than 64 apart. Compares and
  // selects run at half the rate of multiply-adds; `fold` needs four for each item, and this two.
  template <int N> CUTFUSE_INLINE void fold_nearby(Item<float> const (&items)[N]) {
    const float none = worst<float, false>();
    float values[N], least[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      least[i] = values[i] = !items[i].valid ? none : Largest ? -items[i].value : items[i].value;
#pragma unroll
    for (int i = N - 1; i > 0; --i)
      least[(i - 1) / 2] = better<false>(least[(i - 1) / 2], least[i]);
    // The winners are what is not at or above this: the least values, or if there are NaNs, those.
    const float above = fmaxf(__fadd_ru(least[0], __uint_as_float(1)), -greatest_float);
    const float bound = least[0] == least[0] ? above : -none;
    // A winner at distance d adds 2^-d, so the exponent of the sum tells where the first one is.
    float marks = 0.f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float mark;
      asm("set.ltu.f32.f32 %0, %1, %2;" : "=f"(mark) : "f"(values[i]), "f"(bound));
      const int distance = items[i].position - items[0].position;
      marks = fmaf(mark, __uint_as_float((127 - distance) << 23), marks);
    }
    const int position = items[0].position + 127 - (__float_as_int(marks) >> 23);
    fold<1>({{Largest ? -least[0] : least[0], position, true}});
  }
  CUTFUSE_INLINE void merge(ArgExtreme const& other) {
    const bool wins = other.where < where ? !beats(value, other.value) : beats(other.value, value);
    value = wins ? other.value : value;
    where = wins ? other.where : where;
  }
  // Adds to the positions folded so far, which lets them be constants.
  CUTFUSE_INLINE void shift(int origin) { where += origin; }
  CUTFUSE_INLINE T result() const { return value; }
  // `first` is where the whole reduction starts: the answer if all its values are the worst.
  CUTFUSE_INLINE int position(int first = 0) const { return where < nowhere ? where : first; }
};
template <class T> using Argmax = ArgExtreme<T, true>;
template <class T> using Argmin = ArgExtreme<T, false>;

// `sum` adds up exp(x - peak). The peak stays finite, so that an infinite x gives a term of 0 or of
// infinity, never inf - inf. It passes over NaN, which reaches the result through the sum.
template <class T> struct Logsumexp {
  float peak = -greatest_float, sum = 0.f;

  static CUTFUSE_INLINE float exponential(float x) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041f));
    return x;
  }
  CUTFUSE_INLINE void raise_peak(float higher) {
    sum *= exponential(peak - higher);
    peak = higher;
  }
  template <int N> CUTFUSE_INLINE void fold(Item<T> const (&items)[N]) {
    float values[N], highest = peak;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = items[i].valid ? items[i].value : worst<float, true>();
      highest = fmaxf(highest, values[i]);
    }
    raise_peak(fminf(highest, greatest_float));
#pragma unroll
    for (int i = 0; i < N; ++i) sum += exponential(__fsub_rn(values[i], peak));
  }
  CUTFUSE_INLINE void merge(Logsumexp const& other) {
    raise_peak(fmaxf(peak, other.peak));
    sum = fmaf(other.sum, exponential(other.peak - peak), sum);
  }
  // The sum is 0 or at least 1, where lg2's error is at most 2^-22 of max(1, its result).
  CUTFUSE_INLINE float result() const {
    float logarithm;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(sum));
    return fmaf(logarithm, 0.693147181f, peak);
  }
};

template <class T> struct Sumexp : Logsumexp<T> {
  CUTFUSE_INLINE float result() const { return this->sum; }
};

// The sum of squared distances from the mean, by the pairwise updates of Chan, Golub and LeVeque.
template <class T> struct Deviation {
  float count = 0.f, mean = 0.f, deviation = 0.f;

  template <int N> CUTFUSE_INLINE void fold(Item<T> const (&items)[N]) {
    // Distances are taken from the first item, so that equal items give exactly 0.
    const float origin = items[0].valid ? items[0].value : 0.f;
    Deviation run;
    float total = 0.f;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      run.count += items[i].valid ? 1.f : 0.f;
      total += items[i].valid ? __fsub_rn(items[i].value, origin) : 0.f;
    }
    run.mean = origin + __fdividef(total, fmaxf(run.count, 1.f));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float distance = items[i].valid ? __fsub_rn(items[i].value, run.mean) : 0.f;
      run.deviation = fmaf(distance, distance, run.deviation);
    }
    merge(run);
  }
  CUTFUSE_INLINE void merge(Deviation const& other) {
    const float distance = other.mean - mean;
    const float share = count == 0.f ? 1.f : __fdividef(other.count, count + other.count);
    deviation += fmaf(distance * count, distance * share, other.deviation);
    mean = fmaf(distance, share, mean);
    count += other.count;
  }
  CUTFUSE_INLINE float result() const { return deviation; }
};

// The reducer of lane `lane ^ distance`. All 32 lanes must call it.
template <class Reducer> CUTFUSE_INLINE Reducer shuffle(Reducer const& reducer, int distance) {
  auto packed = same_bits<Packed<int, sizeof(Reducer) / 4>>(reducer);
#pragma unroll
  for (unsigned& word : packed.words) word = __shfl_xor_sync(~0u, word, distance);
  return same_bits<Reducer>(packed);
}

// Gives each of `Lanes` adjacent lanes (a power of two) the merger of them all.
template <int Lanes, class Reducer> CUTFUSE_INLINE void merge_lanes(Reducer& reducer) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) reducer.merge(shuffle(reducer, distance));
}

}  // namespace cutfuse
