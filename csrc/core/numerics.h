// Arithmetic with one spelling for CPU scalars, SIMD vectors and CUDA threads, so that per-element
// mathematics is written once as a template.
#pragma once

#include <float.h>
#include <math.h>

#include "core/kernel.h"

namespace meshattn {

template <class T>
constexpr T kInfinity = T(__builtin_huge_val());
template <class T>
constexpr T kLargestFinite = sizeof(T) == sizeof(float) ? T(FLT_MAX) : T(DBL_MAX);
template <class T>
constexpr T kLog2E = T(1.4426950408889634074);
template <class T>
constexpr T kLn2 = T(0.69314718055994530942);

// simd.h specialises this for vectors.
template <class V>
struct Arithmetic;

template <>
struct Arithmetic<float> {
  static MESHATTN_INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
  static MESHATTN_INLINE float power_of_two(float x) { return exp2f(x); }
};

template <>
struct Arithmetic<double> {
  static MESHATTN_INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
  static MESHATTN_INLINE double power_of_two(double x) { return exp2(x); }
};

// a * b + c, rounded once on every target. Index ops use it so that all backends agree bit for bit.
template <class V>
MESHATTN_INLINE V fused(V a, V b, V c) {
  return Arithmetic<V>::fused(a, b, c);
}

// a * b + c, fused only where that is fast.
template <class V>
MESHATTN_INLINE V multiply_add(V a, V b, V c) {
#if defined(__CUDA_ARCH__) || defined(__FMA__) || defined(__aarch64__)
  return fused(a, b, c);
#else
  return a * b + c;
#endif
}

template <class V>
MESHATTN_INLINE V power_of_two(V x) {
  return Arithmetic<V>::power_of_two(x);
}

// Both return `b` when either side is NaN, as the x86 instructions do.
template <class V>
MESHATTN_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
MESHATTN_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

template <class To, class From>
MESHATTN_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

MESHATTN_INLINE constexpr int64_t ceil_divide(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

MESHATTN_INLINE constexpr int64_t round_up(int64_t count, int64_t step) {
  return ceil_divide(count, step) * step;
}

}  // namespace meshattn
