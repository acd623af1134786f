// Eigendecomposition of symmetric 3 x 3 or 4 x 4 matrices. Unlike torch.linalg.eigh, it never synchronizes.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct SymmetricEigen {
  static constexpr const char* name = "symmetric_eigen";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const float* matrices;  // (batch, size, size)
  float* eigenvalues;     // (batch, size), ascending
  float* eigenvectors;    // (batch, size, size): unit columns
  int64_t batch, size;
};

}  // namespace meshattn
