// Replaces csrc/core/float16.cuh in the emulator.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

inline float decode_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  const float finite = ldexpf(exponent ? mantissa + 1024 : mantissa, larger(exponent, 1) - 25);
  const float magnitude = exponent < 31 ? finite : mantissa ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

inline uint16_t encode_float16(float value) {
  if (isnan(value)) return 0x7fff;
  const float magnitude = smaller(fabsf(value), 65536.0f);  // encodes as infinity
  const int exponent = ilogbf(larger(magnitude, 0x1p-14f));
  const int significand = int(nearbyintf(ldexpf(magnitude, 10 - exponent)));
  return (signbit(value) ? 0x8000 : 0) + ((exponent + 14) << 10) + significand;
}

}  // namespace meshattn::cuda
