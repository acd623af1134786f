// Area-weighted unit vertex normals of meshes in meters, and how they face a camera at the origin.
//
// A face is skipped if it has a corner index out of range, or an area that is not finite or exceeds 100.
// A vertex without area has a zero normal.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct FacingNormals {
  static constexpr const char* name = "facing_normals";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* vertices;  // (batch, vertex_count, 3)
  const int64_t* faces;   // (face_count, 3)
  float* features;  // (batch, vertex_count, 7): position, normal, and its cosine with the ray to the camera
  float* front_vertices;  // (batch, vertex_count, 3): NaN where that cosine is below `min_cosine`
  int64_t batch, vertex_count, face_count;
  float min_cosine;
};

}  // namespace meshattn
