// Labels each node of an undirected graph with the lowest node index in its component.
#pragma once

#include "core/kernel.h"

namespace meshattn {

struct ConnectedComponents {
  static constexpr const char* name = "connected_components";
  static constexpr const char* cpu_variants = "";
  static constexpr const char* cuda_variants = "";

  const int64_t*
      neighbors;    // (batch, size, degree): one direction of an edge suffices; out of range is no edge
  int64_t* labels;  // (batch, size)
  int64_t batch, size, degree;
};

}  // namespace meshattn
