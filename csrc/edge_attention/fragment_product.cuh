// Float32 products of fragments on tensor cores. Tensor cores truncate when they accumulate, so every 8 terms
// start a new accumulator and the accumulators are added in float32.
#pragma once

#include "core/split_tf32.cuh"
#include "edge_attention/fragment.cuh"

namespace meshattn::cuda {

// Tf32Split::nearest in three instructions instead of five. The remainder of a value that rounds to infinity,
// or is not finite, is not finite.
__device__ __forceinline__ SplitValue split_rounded(float value) {
  const uint32_t rounded = bit_cast<uint32_t>(value) + 0x1000u;
  return {bit_cast<float>(rounded), value - bit_cast<float>(rounded & 0xffffe000u)};
}

__device__ __forceinline__ FragmentA split_left(float a0, float a1, float a2, float a3) {
  const SplitValue s0 = split_rounded(a0), s1 = split_rounded(a1), s2 = split_rounded(a2),
                   s3 = split_rounded(a3);
  return {{s0.high, s1.high, s2.high, s3.high}, {s0.low, s1.low, s2.low, s3.low}};
}

__device__ __forceinline__ float4 split_right(float b0, float b1) {
  const SplitValue s0 = split_rounded(b0), s1 = split_rounded(b1);
  return {s0.high, s1.high, s0.low, s1.low};
}

// A (kInputs, kOutputs) matrix in shared memory, as split B fragments.
template <int kInputs, int kOutputs>
struct SplitMatrix {
  static constexpr int kDepthSteps = kInputs / 8, kColumnSteps = kOutputs / 8;

  float4 fragments[kDepthSteps * kColumnSteps][kWarpSize];

  // A block of kWarps warps fills the matrix from get_entry(row, column).
  template <int kWarps, class GetEntry>
  __device__ __forceinline__ void fill(GetEntry get_entry) {
#pragma unroll
    for (int first = 0; first < kDepthSteps * kColumnSteps; first += kWarps) {
      const int index = first + warp_id(), k = index / kColumnSteps, n = index % kColumnSteps;
      if (k >= kDepthSteps) break;
      const int row = Fragment<kInputs>::get_column(2 * k);
      const int column = Fragment<kOutputs>::get_column(2 * n + get_row_group() % 2, get_row_group() / 2);
      fragments[index][lane_id()] = split_right(get_entry(row, column), get_entry(row + 1, column));
    }
  }

  // Returns left @ matrix, plus a constant for each of the lane's two rows.
  __device__ __forceinline__ Fragment<kOutputs> multiply(const Fragment<kInputs>& left,
                                                         float2 constants = {0, 0}) const {
    Fragment<kOutputs> product;
#pragma unroll
    for (int k = 0; k < kDepthSteps; ++k) {
      const FragmentA a =
          split_left(left.at[0][2 * k], left.at[1][2 * k], left.at[0][2 * k + 1], left.at[1][2 * k + 1]);
      const float2 initial = k ? float2{0, 0} : constants;
#pragma unroll
      for (int n = 0; n < kColumnSteps; ++n) {
        float sums[4] = {initial.x, initial.x, initial.y, initial.y};
        add_split_product(sums, a, fragments[k * kColumnSteps + n][lane_id()]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& total = product.at[i / 2][2 * n + i % 2];
          total = k ? total + sums[i] : sums[i];
        }
      }
    }
    return product;
  }
};

template <int kSize>
struct alignas(4 * kSize) FloatVector {
  float at[kSize];
};

// A warp's fragments in shared memory, side by side, from where any lane can read any row.
template <int kColumns>
struct alignas(16) StagedRows {
  // With this pitch and the row order of swap_low_bits, no access below has a bank conflict.
  static constexpr int kPitch = (kColumns + 7) / 16 * 16 + 8;

  float data[kFragmentRows * kPitch];

  static __device__ __forceinline__ RowPair get_own_rows() {
    return {{unsigned(get_row_group()), get_row_group() + 8u}, {true, true}};
  }

  template <int kWidth>
  __device__ __forceinline__ void store(const Fragment<kWidth>& fragment, int first_column,
                                        RowPair rows = get_own_rows()) {
    constexpr int kSize = Fragment<kWidth>::kVectorSize;
    Fragment<kWidth>::template for_each<kSize>([&](int half, int element) {
      FloatVector<kSize> vector;
#pragma unroll
      for (int i = 0; i < kSize; ++i) vector.at[i] = fragment.at[half][element + i];
      get_vector<kSize>(swap_low_bits(rows.indices[half]), first_column + fragment.get_column(element)) =
          vector;
    });
  }

  template <int kWidth>
  __device__ __forceinline__ Fragment<kWidth> load(int first_column) {
    constexpr int kSize = Fragment<kWidth>::kVectorSize;
    Fragment<kWidth> fragment;
    Fragment<kWidth>::template for_each<kSize>([&](int half, int element) {
      const FloatVector<kSize> vector = get_vector<kSize>(swap_low_bits(get_row_group()) + 8 * half,
                                                          first_column + fragment.get_column(element));
#pragma unroll
      for (int i = 0; i < kSize; ++i) fragment.at[half][element + i] = vector.at[i];
    });
    return fragment;
  }

  template <int kSize>
  __device__ __forceinline__ FloatVector<kSize>& get_vector(int position, int column) {
    return *reinterpret_cast<FloatVector<kSize>*>(data + position * kPitch + column);
  }

 private:
  static __device__ __forceinline__ int swap_low_bits(int row) {
    return (row & ~3) | (row & 1) << 1 | (row >> 1 & 1);
  }
};

// A warp's running sum of transpose(left) @ right, for fragments of 16 and kWidth columns.
template <int kWidth>
struct OuterProductSum {
  static constexpr int kColumnSteps = kWidth / 8;

  float totals[kColumnSteps][4] = {};

  template <class Staged>
  __device__ __forceinline__ void add(Staged& staged, int left_column, int right_column) {
    left_column += 2 * get_row_group(), right_column += kColumnSteps * get_row_group();
#pragma unroll
    for (int first = 0; first < kFragmentRows; first += 8) {
      const int upper = first + get_lane_in_group(), lower = upper + 4;
      const auto left_upper = staged.template get_vector<2>(upper, left_column);
      const auto left_lower = staged.template get_vector<2>(lower, left_column);
      const auto right_upper = staged.template get_vector<kColumnSteps>(upper, right_column);
      const auto right_lower = staged.template get_vector<kColumnSteps>(lower, right_column);
      const FragmentA a = split_left(left_upper.at[0], left_upper.at[1], left_lower.at[0], left_lower.at[1]);
#pragma unroll
      for (int n = 0; n < kColumnSteps; ++n) {
        float sums[4] = {};
        add_split_product(sums, a, split_right(right_upper.at[n], right_lower.at[n]));
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[n][i] += sums[i];
      }
    }
  }

  // Writes entry (row, column) of the sum to matrix[row * row_stride + column * column_stride].
  __device__ __forceinline__ void store(float* matrix, int row_stride, int column_stride) const {
#pragma unroll
    for (int n = 0; n < kColumnSteps; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 2 * get_row_group() + i / 2,
                  column = (2 * get_lane_in_group() + i % 2) * kColumnSteps + n;
        matrix[row * row_stride + column * column_stride] = totals[n][i];
      }
    }
  }
};

}  // namespace meshattn::cuda
