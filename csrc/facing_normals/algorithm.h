// Face normals are summed in fixed point, so that the order of the atomic additions has no effect.
#pragma once

#include "core/vector3.h"
#include "facing_normals/facing_normals.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

using NormalSum = unsigned long long;  // two's complement
constexpr float kNormalScale = 0x1p44f, kMaxDoubledArea = 200;
constexpr int kFeatureWidth = 7;

MESHATTN_DEVICE void add_face_normal(int64_t mesh, int32_t face, FacingNormals args, NormalSum* sums) {
  int64_t rows[3];
  MESHATTN_UNROLL
  for (int corner = 0; corner < 3; ++corner) {
    const int64_t vertex = args.faces[3 * int64_t(face) + corner];
    if (uint64_t(vertex) >= uint64_t(args.vertex_count)) return;
    rows[corner] = 3 * (mesh * args.vertex_count + vertex);
  }
  const Vector3 origin = Vector3::read(args.vertices + rows[0]);
  const Vector3 normal = (Vector3::read(args.vertices + rows[1]) - origin)
                             .cross(Vector3::read(args.vertices + rows[2]) - origin);
  if (!(normal.dot(normal) <= kMaxDoubledArea * kMaxDoubledArea)) return;
  const Vector3 scaled = normal * kNormalScale;
  const int64_t terms[3] = {int64_t(scaled.x), int64_t(scaled.y), int64_t(scaled.z)};
  MESHATTN_UNROLL
  for (int entry = 0; entry < 9; ++entry)
    atomic_add(sums + rows[entry / 3] + entry % 3, NormalSum(terms[entry % 3]));
}

MESHATTN_DEVICE void write_vertex_features(int64_t mesh, int32_t vertex, FacingNormals args,
                                           const NormalSum* sums) {
  const int64_t row = mesh * args.vertex_count + vertex;
  const Vector3 position = Vector3::read(args.vertices + 3 * row);
  const Vector3 sum{float(int64_t(sums[3 * row])), float(int64_t(sums[3 * row + 1])),
                    float(int64_t(sums[3 * row + 2]))};
  const Vector3 normal = sum * (1 / sqrtf(larger(sum.dot(sum), 1.0f)));
  const float cosine = -normal.dot(position) / sqrtf(position.dot(position));
  float* features = args.features + kFeatureWidth * row;
  position.write(features);
  normal.write(features + 3);
  features[6] = cosine;
  (position * (cosine < args.min_cosine ? NAN : 1.0f)).write(args.front_vertices + 3 * row);
}

static void run(const FacingNormals& args, const Context& context) {
  const int64_t sum_count = 3 * args.batch * args.vertex_count;
  NormalSum* sums = context.scratch<NormalSum>(sum_count);
  fill_bytes(sums, 0, sum_count * sizeof(NormalSum), context);
  launch_elements<add_face_normal>(args.batch, args.face_count, context, args, sums);
  launch_elements<write_vertex_features>(args.batch, args.vertex_count, context, args, sums);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
