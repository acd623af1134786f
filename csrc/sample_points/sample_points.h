// Sampling without replacement, in a pseudorandom order that depends only on the number of eligible points.
//
// A point is eligible if its 1-norm is positive and finite, it is strictly inside the bounds, and the mask
// selects it.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct SamplePoints {
  static constexpr const char* name = "sample_points";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* points;  // (batch, size, 3)
  const bool* mask;     // (batch, size), or null
  const float* bounds;  // (batch, 2, 3): the lower and upper corner, or null
  float* samples;       // (batch, count, 3): NaN for padding
  int64_t* indices;     // (batch, count): 0 for padding
  int64_t* lengths;     // (batch,): the number of distinct samples
  int64_t batch, size, count;
  bool repeat;  // whether the samples repeat in place of padding
};

}  // namespace meshattn
