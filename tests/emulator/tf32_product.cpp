#include "tf32_product.h"

#include <algorithm>
#include <cmath>

#include "core/numerics.h"
#include "scheduler.h"

namespace emulator {
namespace {

using meshattn::bit_cast;

constexpr int kRows = 16, kColumns = 8, kDepth = 8;

struct LaneFragments {
  float sums[4], left[4], right[2];
  bool is_computed;
};

double truncate_to_tf32(float value) { return bit_cast<float>(bit_cast<uint32_t>(value) & kTf32Mask); }

float add_truncated(float sum, const double (&row)[kDepth], const double (&column)[kDepth]) {
  double terms[kDepth], largest = std::abs(sum), total = sum;
  for (int k = 0; k < kDepth; ++k) {
    terms[k] = row[k] * column[k];
    largest = std::max(largest, std::abs(terms[k]));
    total += terms[k];
  }
  if (largest == 0 || !std::isfinite(total)) return float(total);
  const double unit = bit_cast<double>(bit_cast<uint64_t>(largest) & 0x7ff0000000000000u) * 0x1p-24;
  const double inverse_unit = 1 / unit;
  int32_t unit_count = int32_t(sum * inverse_unit);
  for (double term : terms) unit_count += int32_t(term * inverse_unit);
  total = unit_count * unit;
  const float nearest = float(total);
  return bit_cast<float>(bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(total)));
}

void compute_warp_product(const uint64_t* addresses) {
  double rows[kRows][kDepth], columns[kColumns][kDepth];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& fragments = *reinterpret_cast<const LaneFragments*>(addresses[lane]);
    for (int entry = 0; entry < 4; ++entry) {
      rows[lane / 4 + entry % 2 * 8][lane % 4 + entry / 2 * 4] = truncate_to_tf32(fragments.left[entry]);
    }
    for (int entry = 0; entry < 2; ++entry) {
      columns[lane / 4][lane % 4 + entry * 4] = truncate_to_tf32(fragments.right[entry]);
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    auto& fragments = *reinterpret_cast<LaneFragments*>(addresses[lane]);
    for (int entry = 0; entry < 4; ++entry) {
      float& sum = fragments.sums[entry];
      sum = add_truncated(sum, rows[lane / 4 + entry / 2 * 8], columns[lane % 4 * 2 + entry % 2]);
    }
    fragments.is_computed = true;
  }
}

}  // namespace

// The first lane to leave the barrier computes every lane's result, so one fiber switch per lane is enough.
void add_tf32_product(float (&sums)[4], const float (&left)[4], const float (&right)[2], int line) {
  LaneFragments own{{sums[0], sums[1], sums[2], sums[3]},
                    {left[0], left[1], left[2], left[3]},
                    {right[0], right[1]},
                    false};
  const uint64_t* addresses = exchange(reinterpret_cast<uintptr_t>(&own), line);
  if (!own.is_computed) compute_warp_product(addresses);
  std::copy_n(own.sums, 4, sums);
}

}  // namespace emulator
