// A point or direction, for the kernels of portable_launch.h.
#pragma once

#include "core/portable_launch.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

struct Vector3 {
  float x, y, z;

  MESHATTN_DEVICE static Vector3 read(const float* source) { return {source[0], source[1], source[2]}; }
  MESHATTN_DEVICE static Vector3 get_unit(int axis) {
    return {float(axis == 0), float(axis == 1), float(axis == 2)};
  }
  MESHATTN_DEVICE void write(float* target, int64_t stride = 1) const {
    target[0] = x, target[stride] = y, target[2 * stride] = z;
  }
  MESHATTN_DEVICE Vector3 operator+(Vector3 other) const { return {x + other.x, y + other.y, z + other.z}; }
  MESHATTN_DEVICE Vector3 operator-(Vector3 other) const { return {x - other.x, y - other.y, z - other.z}; }
  MESHATTN_DEVICE Vector3 operator*(float scale) const { return {x * scale, y * scale, z * scale}; }
  MESHATTN_DEVICE float dot(Vector3 other) const { return x * other.x + y * other.y + z * other.z; }
  MESHATTN_DEVICE Vector3 cross(Vector3 other) const {
    return {y * other.z - z * other.y, z * other.x - x * other.z, x * other.y - y * other.x};
  }
};

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
