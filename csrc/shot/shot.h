// The SHOT descriptor of every point: histograms of its neighbours' normals in 32 cells of a local frame.
//
// A point's neighbours are all finite points closer than `radius`, but for those that coincide with it.
// Its descriptor has unit length, or is zero if it is not finite or has no frame (frame.h).
#pragma once

#include "core/kernel.h"

namespace meshattn {

constexpr int kShotChannels = 352;

template <class T>
struct Shot {
  static constexpr const char* name = "shot";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const T* points;   // (batch, size, 3), with batch >= 1 and 1 <= size <= 2^30
  const T* normals;  // (batch, size, 3), of any length; a zero or non-finite one is square to every axis
  T* descriptors;    // (batch, size, kShotChannels)
  int64_t batch, size;
  T radius;  // from 1e-12 to 1e12
};

}  // namespace meshattn
