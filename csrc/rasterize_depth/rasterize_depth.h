// Z-buffer rendering of a batch of meshes that share their triangles.
//
// Pixel (row, column) looks along ((column - cx) / fx, (row - cy) / fy, 1). A pixel on a shared edge is
// covered by both triangles; the nearer wins, then the lower index. Triangles are skipped if they face away
// from the camera, reach z <= 0, or have a non-finite vertex or a corner index out of range.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct RasterizeDepth {
  static constexpr const char* name = "rasterize_depth";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* vertices;    // (batch, vertex_count, 3) in the camera's frame: x right, y down, z forward
  const int64_t* faces;     // (face_count, 3), counter-clockwise from outside
  const float* intrinsics;  // (batch, 4): fx, fy, cx, cy
  float* depth;             // (batch, height, width): z, or 0 where nothing is seen
  int32_t* face_ids;        // (batch, height, width): -1 where nothing is seen
  int64_t batch, vertex_count, face_count, height, width;
};

}  // namespace meshattn
