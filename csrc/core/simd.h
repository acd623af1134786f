// Vectors of the target's native width, on the GCC and Clang vector extensions. Ordinary operators,
// comparisons, `?:` and everything in numerics.h work on them.
//
// Code in a CPU source stays inside `namespace meshattn::MESHATTN_TARGET` and instantiates standard
// templates only on its own types or lambdas: the linker keeps one copy of anything else, from any target.
#pragma once

#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#include "core/numerics.h"

namespace meshattn {
namespace MESHATTN_TARGET {

constexpr int kVectorBytes = MESHATTN_VECTOR_BYTES;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Vector = typename VectorOf<T>::type;

// What comparing two Vector<T> gives: integer lanes of all ones or all zeros. It also holds lane indices.
template <class T>
using Mask = decltype(Vector<T>{} < Vector<T>{});

template <class T>
MESHATTN_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // subtracting zero keeps -0, so it compiles to a bare broadcast
}

template <class T>
MESHATTN_INLINE Vector<T> load(const T* source) {
  Vector<T> value;
  memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
MESHATTN_INLINE void store(T* destination, Vector<T> value) {
  memcpy(destination, &value, sizeof value);
}

template <class T>
MESHATTN_INLINE Mask<T> lane_numbers() {
  Mask<T> numbers = {};
  for (int lane = 0; lane < kLanes<T>; ++lane) numbers[lane] = lane;
  return numbers;
}

// Bit i is set where lane i of the mask is.
template <class M>
MESHATTN_INLINE uint32_t mask_bits(M mask) {
  constexpr bool narrow = sizeof(mask[0]) == 4;
#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512DQ__)
  return narrow ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif MESHATTN_VECTOR_BYTES == 32 && defined(__AVX__)
  return narrow ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#elif MESHATTN_VECTOR_BYTES == 16 && defined(__SSE2__)
  return narrow ? _mm_movemask_ps(__m128(mask)) : _mm_movemask_pd(__m128d(mask));
#else
  uint32_t bits = 0;
  for (int lane = 0; lane < kVectorBytes / (narrow ? 4 : 8); ++lane) bits |= uint32_t(mask[lane] & 1) << lane;
  return bits;
#endif
}

// Combines all lanes by halving, which takes log2(lanes) steps.
template <class V, class Combine>
MESHATTN_INLINE auto reduce_lanes(V value, Combine combine) {
  using T = std::decay_t<decltype(value[0])>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return combine(T(value[0]), T(value[1]));
  } else {
    typedef T Half __attribute__((vector_size(sizeof(V) / 2)));
    struct Halves {
      Half low, high;
    };
    const auto halves = bit_cast<Halves>(value);
    return reduce_lanes(combine(halves.low, halves.high), combine);
  }
}

template <class V>
MESHATTN_INLINE auto sum_of_lanes(V value) {
  return reduce_lanes(value, [](auto a, auto b) { return a + b; });
}

template <class V>
MESHATTN_INLINE auto largest_lane(V value) {
  return reduce_lanes(value, [](auto a, auto b) { return larger(a, b); });
}

template <class V>
MESHATTN_INLINE auto smallest_lane(V value) {
  return reduce_lanes(value, [](auto a, auto b) { return smaller(a, b); });
}

template <class V>
MESHATTN_INLINE V fused_lanes(V a, V b, V c) {
  [[maybe_unused]] constexpr bool narrow = sizeof(a[0]) == 4;
#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512F__)
  if constexpr (narrow)
    return _mm512_fmadd_ps(a, b, c);
  else
    return _mm512_fmadd_pd(a, b, c);
#elif MESHATTN_VECTOR_BYTES == 32 && defined(__FMA__)
  if constexpr (narrow)
    return _mm256_fmadd_ps(a, b, c);
  else
    return _mm256_fmadd_pd(a, b, c);
#else
  for (size_t lane = 0; lane < sizeof(V) / sizeof(a[0]); ++lane) c[lane] = fused(a[lane], b[lane], c[lane]);
  return c;
#endif
}

}  // namespace MESHATTN_TARGET

template <>
struct Arithmetic<MESHATTN_TARGET::Vector<float>> {
  using V = MESHATTN_TARGET::Vector<float>;

  static MESHATTN_INLINE V fused(V a, V b, V c) { return MESHATTN_TARGET::fused_lanes(a, b, c); }

  // A minimax polynomial, within 2e-7 relative for x in [-126, 127]; exactly 0 from -127 down, -inf included.
  // NaN stays NaN.
  static MESHATTN_INLINE V power_of_two(V x) {
    using MESHATTN_TARGET::splat;
    using Bits = MESHATTN_TARGET::Vector<uint32_t>;
    // Adding this leaves round(x) + 127, the biased exponent, in the low bits of the mantissa.
    const V shifter = splat(12582912.0f + 127.0f);
    x = larger(splat(-127.0f), x);
    const V shifted = x + shifter;
    const V fraction = x - (shifted - shifter);
    V power = splat(1.326473333e-03f);
    power = multiply_add(power, fraction, splat(9.671512643e-03f));
    power = multiply_add(power, fraction, splat(5.550733724e-02f));
    power = multiply_add(power, fraction, splat(2.402224209e-01f));
    power = multiply_add(power, fraction, splat(6.931469776e-01f));
    power = multiply_add(power, fraction, splat(1.0f));
    return power * bit_cast<V>(bit_cast<Bits>(shifted) << 23);
  }
};

template <>
struct Arithmetic<MESHATTN_TARGET::Vector<double>> {
  using V = MESHATTN_TARGET::Vector<double>;

  static MESHATTN_INLINE V fused(V a, V b, V c) { return MESHATTN_TARGET::fused_lanes(a, b, c); }

  static MESHATTN_INLINE V power_of_two(V x) {
    for (int lane = 0; lane < MESHATTN_TARGET::kLanes<double>; ++lane) x[lane] = exp2(x[lane]);
    return x;
  }
};

}  // namespace meshattn
