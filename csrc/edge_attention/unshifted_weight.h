// A softmax weight straight from its logit, with nothing subtracted first.
#pragma once

#include "core/simd.h"

namespace meshattn::MESHATTN_TARGET {

// Weights carry this factor, so that ordinary totals are above 1 and small values cannot underflow.
constexpr float kWeightScale = 0x1p40f;

MESHATTN_INLINE Vector<double> unshifted_weight(Vector<double> logit) {
  return power_of_two(logit * kLog2E<double>) * double(kWeightScale);
}

// The logit is reduced in natural units: scaling it to base 2 first would round it a second time.
// Far out of range the result is zero, or large, or not finite. NaN stays NaN.
MESHATTN_INLINE Vector<float> unshifted_weight(Vector<float> logit) {
  using V = Vector<float>;
#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512F__)
  // The scaling instruction saturates by itself.
#elif MESHATTN_VECTOR_BYTES == 32 && defined(__AVX__)
  logit = _mm256_min_ps(splat(88.0f), _mm256_max_ps(splat(-88.0f), logit));
#else
  logit = smaller(splat(88.0f), larger(splat(-88.0f), logit));
#endif
  // Adding this leaves the biased exponent in the low bits of the mantissa.
  const V shifter = splat(0x1.8p23f + 127);
  const V shifted = multiply_add(logit, splat(kLog2E<float>), shifter), exponent = shifted - shifter;
#if defined(__FMA__) || defined(__aarch64__)
  const V rest = fused(exponent, splat(-kLn2<float>), logit);
#else
  constexpr float kShortLn2 = 355.0f / 512;  // its products with the exponent are exact
  const V rest = logit - exponent * kShortLn2 - exponent * float(kLn2<double> - kShortLn2);
#endif
  // A minimax polynomial for exp(rest), within 2e-7 relative.
  constexpr float kCoefficients[] = {8.290318548e-03f, 4.189792931e-02f, 1.666763614e-01f,
                                     4.999914954e-01f, 9.999997072e-01f, 1};
  V power = splat(kCoefficients[0] * kWeightScale);
  MESHATTN_UNROLL
  for (int term = 1; term < 6; ++term)
    power = multiply_add(power, rest, splat(kCoefficients[term] * kWeightScale));
#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xffff, power, exponent);
#else
  return power * bit_cast<V>(bit_cast<Vector<uint32_t> >(shifted) << 23);
#endif
}

}  // namespace meshattn::MESHATTN_TARGET
