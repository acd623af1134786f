// Forward kinematics from rotation vectors, with the twist of each degree of freedom.
//
// A twist (w, v) gives the velocity cross(w, p) + v of a point p that the joint carries.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct PoseSkeleton {
  static constexpr const char* name = "pose_skeleton";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* poses;         // (batch, joint_count, 3): rotation vectors relative to the parent
  const float* rest_joints;   // (joint_count, 3)
  const float* translations;  // (batch, 3)
  const int64_t* parents;     // (joint_count,): a joint whose parent is not a lower index is a root
  float* transforms;          // (batch, 4, 3, joint_count): the columns of each map from rest to posed space
  float* joints;              // (batch, joint_count, 3)
  float* twists;  // (batch, 3 * joint_count + 3, 6): of each component of `poses`, then of the translation
  int64_t batch, joint_count;
};

}  // namespace meshattn
