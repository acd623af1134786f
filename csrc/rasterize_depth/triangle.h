// Projection and scan conversion, shared by the CPU and CUDA kernels.
#pragma once

#include "core/numerics.h"
#include "rasterize_depth/rasterize_depth.h"

namespace meshattn {

struct ScreenVertex {
  float column, row, inverse_depth;
};

MESHATTN_INLINE ScreenVertex project(const float* vertex, const float* intrinsics) {
  const float inverse_depth = 1.0f / vertex[2];
  return {fused(vertex[0] * inverse_depth, intrinsics[0], intrinsics[2]),
          fused(vertex[1] * inverse_depth, intrinsics[1], intrinsics[3]), inverse_depth};
}

// Twice the signed area. Exact products in double make it change sign exactly when a and b swap, so no
// pixel falls between two triangles.
MESHATTN_INLINE double edge_function(ScreenVertex a, ScreenVertex b, float column, float row) {
  return double(a.row - row) * double(b.column - column) - double(a.column - column) * double(b.row - row);
}

// Calls cover(pixel, depth) for each pixel of one image inside the face.
template <class Cover>
MESHATTN_INLINE void scan_face(const RasterizeDepth& args, const ScreenVertex* screen, int64_t face,
                               Cover cover) {
  const int64_t* corners = args.faces + 3 * face;
  if (larger(larger(uint64_t(corners[0]), uint64_t(corners[1])), uint64_t(corners[2])) >=
      uint64_t(args.vertex_count))
    return;
  const ScreenVertex a = screen[corners[0]], b = screen[corners[1]], c = screen[corners[2]];
  const double area = edge_function(a, b, c.column, c.row);
  const bool in_front = a.inverse_depth > 0 && b.inverse_depth > 0 && c.inverse_depth > 0;
  if (!(area > 0 && area < kInfinity<double> && in_front)) return;

  const float left = ceilf(larger(smaller(smaller(a.column, b.column), c.column), 0.0f));
  const float right = smaller(larger(larger(a.column, b.column), c.column), float(args.width - 1));
  const float top = ceilf(larger(smaller(smaller(a.row, b.row), c.row), 0.0f));
  const float bottom = smaller(larger(larger(a.row, b.row), c.row), float(args.height - 1));
  for (float row = top; row <= bottom; ++row) {
    for (float column = left; column <= right; ++column) {
      const double share_a = edge_function(b, c, column, row);
      const double share_b = edge_function(c, a, column, row);
      const double share_c = edge_function(a, b, column, row);
      const double total = share_a + share_b + share_c;
      if (!(smaller(smaller(share_a, share_b), share_c) >= 0 && total > 0)) continue;
      // Inverse depth, not depth, is linear on the screen.
      const double inverse =
          share_a * a.inverse_depth + share_b * b.inverse_depth + share_c * c.inverse_depth;
      cover(int64_t(row) * args.width + int64_t(column), float(total / inverse));
    }
  }
}

}  // namespace meshattn
