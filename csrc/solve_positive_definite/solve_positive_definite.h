// Solves small symmetric positive definite systems in one launch, without pivoting or a status code.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct SolvePositiveDefinite {
  static constexpr const char* name = "solve_positive_definite";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const double* systems;  // (batch, size, size + side_count): each matrix, then its right-hand sides
  double* solutions;      // (batch, size, side_count)
  int64_t batch, size, side_count;
};

}  // namespace meshattn
