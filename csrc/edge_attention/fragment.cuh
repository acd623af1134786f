// A warp's 16 rows of a matrix, held in registers in the layout of tensor-core accumulators.
#pragma once

#include "core/float_format.cuh"
#include "core/warp.cuh"

namespace meshattn::cuda {

constexpr int kFragmentRows = 16;

// Four lanes share rows g and g + 8, where g is the row group.
__device__ __forceinline__ int get_row_group() { return threadIdx.x % kWarpSize / 4; }

__device__ __forceinline__ int get_lane_in_group() { return threadIdx.x % 4; }

// kWidth is 8, 16 or 32. Columns are assigned to lanes in vectors of adjacent ones, so that a vector is one
// load.
template <int kWidth>
struct Fragment {
  static constexpr int kLaneColumns = kWidth / 4, kVectorSize = kWidth == 8 ? 2 : 4;

  float at[2][kLaneColumns];

  static __device__ __forceinline__ int get_column(int element, int lane_in_group = get_lane_in_group()) {
    return (element / kVectorSize * 4 + lane_in_group) * kVectorSize + element % kVectorSize;
  }

  // Calls visit(half, element) for every kStep-th element of the lane's two rows.
  template <int kStep = 1, class Visit>
  static __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int element = 0; element < kLaneColumns; element += kStep) visit(half, element);
    }
  }
};

// A lane's two rows. Inactive rows are loaded like the others, so their indices must be valid, but never
// stored.
struct RowPair {
  unsigned indices[2];
  bool is_active[2];
};

// kWidth columns of row-major matrices in global memory, of at most 2^32 elements. Columns from
// `column_count` on load as copies of earlier ones and are not stored. Unless kWidth is 8, `column_count`
// must be a multiple of 4.
template <int kWidth>
struct ColumnRange {
  using Values = Fragment<kWidth>;
  static constexpr int kAccessSize = kWidth == 8 ? 1 : 4;

  unsigned first_column, column_count;

  __device__ __forceinline__ bool contains(int column) const { return first_column + column < column_count; }

  // The matrix column that a fragment's `column` is loaded from.
  __device__ __forceinline__ unsigned get_source_column(unsigned column) const {
    const unsigned offset = column % kAccessSize;
    return smaller(first_column + column - offset, column_count - kAccessSize) + offset;
  }

  // Half-precision data is left packed until decode(), so that a prefetch does not wait for its result.
  __device__ __forceinline__ Values load(const void* data, RowPair rows,
                                         FloatFormat format = FloatFormat::full_precision) const {
    Values values = {};
    if (format == FloatFormat::full_precision) {
      for_each_access(rows, [&](int half, int element, unsigned index) {
        load_access(static_cast<const float*>(data) + index, &values.at[half][element]);
      });
    } else {
      for_each_access(rows, [&](int half, int element, unsigned index) {
        const uint16_t* address = static_cast<const uint16_t*>(data) + index;
        if constexpr (kAccessSize == 1) {
          values.at[half][element] = bit_cast<float>(uint32_t(*address));
        } else {
          const float2 packed = *reinterpret_cast<const float2*>(address);
          values.at[half][element] = packed.x, values.at[half][element + 1] = packed.y;
        }
      });
    }
    return values;
  }

  static __device__ __forceinline__ Values decode(Values values, FloatFormat format) {
    if (format == FloatFormat::full_precision) return values;
    const Values packed = values;
    Values::for_each([&](int half, int element) {
      const int offset = element % kAccessSize;
      const uint32_t word = bit_cast<uint32_t>(packed.at[half][element - offset + offset / 2]);
      values.at[half][element] = decode_half(uint16_t(word >> offset % 2 * 16), format);
    });
    return values;
  }

  __device__ __forceinline__ void store(const Values& values, void* data, RowPair rows,
                                        FloatFormat format = FloatFormat::full_precision) const {
    for_each_access(rows, [&](int half, int element, unsigned index) {
      if (!rows.is_active[half] || !contains(Values::get_column(element))) return;
      if constexpr (kAccessSize == 1) {
        store_element(data, index, format, values.at[half][element]);
      } else {
        store_four_elements(data, index, format, &values.at[half][element]);
      }
    });
  }

 private:
  static __device__ __forceinline__ void load_access(const float* address, float* values) {
    if constexpr (kAccessSize == 1) {
      *values = *address;
    } else {
      const float4 vector = *reinterpret_cast<const float4*>(address);
      values[0] = vector.x, values[1] = vector.y, values[2] = vector.z, values[3] = vector.w;
    }
  }

  // Calls visit(half, element, index in the matrix) for each load or store.
  template <class Visit>
  __device__ __forceinline__ void for_each_access(RowPair rows, Visit visit) const {
    Values::template for_each<kAccessSize>([&](int half, int element) {
      visit(half, element,
            rows.indices[half] * column_count + get_source_column(Values::get_column(element)));
    });
  }
};

}  // namespace meshattn::cuda
