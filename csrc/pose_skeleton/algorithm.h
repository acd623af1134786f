// One thread per joint composes the rotations from the joint to the root.
#pragma once

#include "core/vector3.h"
#include "pose_skeleton/pose_skeleton.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

// The exponential map of a rotation vector, and its left Jacobian, by Rodrigues' formula.
struct AxisAngle {
  Vector3 vector;
  float sine_ratio, cosine_ratio, remainder_ratio;  // sin(a) / a, (1 - cos(a)) / a^2, (a - sin(a)) / a^3

  MESHATTN_DEVICE explicit AxisAngle(const float* source) : vector(Vector3::read(source)) {
    const float angle = larger(1e-6f, sqrtf(vector.dot(vector)));
    const float half_ratio = sinf(angle / 2) / angle;
    sine_ratio = 2 * half_ratio * cosf(angle / 2);
    cosine_ratio = 2 * half_ratio * half_ratio;
    remainder_ratio = angle < 0.1f ? 1.0f / 6 - angle * angle / 120 : (1 - sine_ratio) / (angle * angle);
  }

  MESHATTN_DEVICE Vector3 apply_series(Vector3 point, float first, float second) const {
    const Vector3 product = vector.cross(point);
    return point + product * first + vector.cross(product) * second;
  }
  MESHATTN_DEVICE Vector3 rotate(Vector3 point) const {
    return apply_series(point, sine_ratio, cosine_ratio);
  }
  MESHATTN_DEVICE Vector3 apply_jacobian(Vector3 step) const {
    return apply_series(step, cosine_ratio, remainder_ratio);
  }
};

MESHATTN_DEVICE void pose_joint(int64_t frame, int32_t joint, PoseSkeleton args) {
  const int64_t count = args.joint_count;
  const float* poses = args.poses + 3 * count * frame;
  const AxisAngle local(poses + 3 * joint);
  const Vector3 rest = Vector3::read(args.rest_joints + 3 * joint);
  Vector3 position = rest, columns[3], axes[3];
  MESHATTN_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    columns[axis] = local.rotate(Vector3::get_unit(axis));
    axes[axis] = local.apply_jacobian(Vector3::get_unit(axis));
  }
  for (int64_t ancestor = joint; uint64_t(args.parents[ancestor]) < uint64_t(ancestor);) {
    ancestor = args.parents[ancestor];
    const AxisAngle rotation(poses + 3 * ancestor);
    const Vector3 pivot = Vector3::read(args.rest_joints + 3 * ancestor);
    position = pivot + rotation.rotate(position - pivot);
    MESHATTN_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      columns[axis] = rotation.rotate(columns[axis]);
      axes[axis] = rotation.rotate(axes[axis]);
    }
  }
  position = position + Vector3::read(args.translations + 3 * frame);
  position.write(args.joints + 3 * (count * frame + joint));
  float* transform = args.transforms + 12 * count * frame + joint;
  float* twists = args.twists + 18 * (count + 1) * frame;
  (position - columns[0] * rest.x - columns[1] * rest.y - columns[2] * rest.z)
      .write(transform + 9 * count, count);
  MESHATTN_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    columns[axis].write(transform + 3 * axis * count, count);
    axes[axis].write(twists + 6 * (3 * joint + axis));
    position.cross(axes[axis]).write(twists + 6 * (3 * joint + axis) + 3);
    if (joint > 0) continue;
    Vector3{}.write(twists + 6 * (3 * count + axis));
    Vector3::get_unit(axis).write(twists + 6 * (3 * count + axis) + 3);
  }
}

static void run(const PoseSkeleton& args, const Context& context) {
  launch_elements<pose_joint>(args.batch, args.joint_count, context, args);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
