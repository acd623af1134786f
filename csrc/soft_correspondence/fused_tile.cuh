// One tile of the logits in a block's shared memory, and its products and reductions along either side.
//
// Every pass computes a tile with the same instructions, so all steps see identical logits.
#pragma once

#include "core/split_tf32.cuh"
#include "soft_correspondence/fused_layout.cuh"

namespace meshattn::cuda::fused_sinkhorn {

constexpr int kFragmentRows = 16, kFragmentColumns = 8;

// A warp's accumulators for kFragmentRows x 32 entries. core/tensor_core.cuh gives a fragment's layout.
using Strip = float[4][4];

__device__ __forceinline__ float4 load_float4(const float* address) {
  return *reinterpret_cast<const float4*>(address);
}

__device__ __forceinline__ float2 load_float2(const float* address) {
  return *reinterpret_cast<const float2*>(address);
}

// exp2(logit + exponent - peak). `exponent` and `peak` are integers, so the argument is exact wherever the
// weight matters. From kMaxExactPeak on, the rounding of logit + exponent is repeated instead, since `peak`
// is a maximum of those rounded sums and any other order could overflow.
__device__ __forceinline__ float compute_weight(float logit, float exponent, float peak) {
  constexpr float kMaxExactPeak = 1 << 22;
  const float exact_peak = fabsf(peak) < kMaxExactPeak ? peak : 0;
  return fast_exp2((logit + (exponent - exact_peak)) - (peak - exact_peak));
}

// Tensor cores truncate their sums, so each product of depth 8 is added outside them.
__device__ __forceinline__ void add_fragment_product(float (&sums)[4], const FragmentA& left, float4 right) {
  float product[4] = {};
  add_split_product(product, left, right);
#pragma unroll
  for (int index = 0; index < 4; ++index) sums[index] += product[index];
}

// Adds the dot products of kStripCount * kFragmentRows points of `rows` with 32 points of `columns`.
template <int kStripCount>
__device__ __forceinline__ void add_dot_products(Strip (&sums)[kStripCount], const PackedMatrix& rows,
                                                 const PackedMatrix& columns, int problem, int first_row,
                                                 int first_column) {
  constexpr auto kSplit = Tf32Split::nearest;
  constexpr int kStride = kFragmentColumns * kChunkSize;
  const int lane = lane_id();
  const float* row_address = rows.get_address(problem, first_row, 0) + 4 * lane;
  const float* column_address = columns.get_address(problem, first_column, 0) + 4 * lane;
  float4 next_rows[2 * kStripCount] = {}, next_columns[4] = {};
  const auto prefetch_chunk = [&](int chunk) {
    if (chunk == rows.chunk_count) return;
#pragma unroll
    for (int index = 0; index < 2 * kStripCount; ++index) {
      next_rows[index] = load_float4(row_address + index * kStride);
    }
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      next_columns[index] = load_float4(column_address + index * kStride);
    }
    row_address += rows.point_count * kChunkSize, column_address += columns.point_count * kChunkSize;
  };
  prefetch_chunk(0);
#pragma unroll 1
  for (int chunk = 0; chunk < rows.chunk_count; ++chunk) {
    const float4 chunk_columns[4] = {next_columns[0], next_columns[1], next_columns[2], next_columns[3]};
    FragmentA left[kStripCount][2];
#pragma unroll
    for (int strip = 0; strip < kStripCount; ++strip) {
      const float4 upper = next_rows[2 * strip], lower = next_rows[2 * strip + 1];
      left[strip][0] = split_a<kSplit>(upper.x, lower.x, upper.y, lower.y);
      left[strip][1] = split_a<kSplit>(upper.z, lower.z, upper.w, lower.w);
    }
    prefetch_chunk(chunk + 1);
#pragma unroll
    for (int fragment = 0; fragment < 4; ++fragment) {
      const float4 column = chunk_columns[fragment];
      const float4 right[2] = {split_b<kSplit>(column.x, column.y), split_b<kSplit>(column.z, column.w)};
#pragma unroll
      for (int index = 0; index < 2 * kStripCount; ++index) {
        add_fragment_product(sums[index / 2][fragment], left[index / 2][index % 2], right[index % 2]);
      }
    }
  }
}

static_assert(kThreadCount >= kMaxTileSize);  // for Tile::for_each_point

// Updates strips with sum = add_term(row coordinate, column coordinate, sum) for each channel of one
// chunk.
template <int kStripCount, class AddTerm>
__device__ __forceinline__ void add_narrow_terms(Strip (&sums)[kStripCount], const PackedMatrix& rows,
                                                 const PackedMatrix& columns, int dimension, int problem,
                                                 int first_row, int first_column, AddTerm add_term) {
  const float* row_address = rows.get_address(problem, first_row + lane_id() / 4, 0);
  const float* column_address = columns.get_address(problem, first_column + lane_id() % 4 * 2, 0);
#pragma unroll 1
  for (int channel = 0; channel < dimension; channel += 4) {
#pragma unroll
    for (int index = 0; index < 16 * kStripCount; ++index) {
      const int half_strip = index / 8, fragment = index / 2 % 4, parity = index % 2;
      const float4 row = load_float4(row_address + 8 * half_strip * kChunkSize + channel);
      const float4 column =
          load_float4(column_address + (kFragmentColumns * fragment + parity) * kChunkSize + channel);
      float& sum = sums[half_strip / 2][fragment][half_strip % 2 * 2 + parity];
      sum = add_term(row.y, column.y, add_term(row.x, column.x, sum));
      sum = add_term(row.w, column.w, add_term(row.z, column.z, sum));
    }
  }
}

// A tile's extent along one side.
struct TileRange {
  int first, size, region;
};

// Every thread of the block must call the methods that do not return a value.
struct Tile {
  TileVectors& vectors;
  const Tiling& tiling;
  int problem;
  TileRange rows, columns;

  __device__ __forceinline__ TileRange get_range(int side) const { return side ? columns : rows; }

  __device__ __forceinline__ int get_row_pitch() const { return get_pitch(tiling.axes[1].tile_size); }

  __device__ __forceinline__ float* get_address(int row, int column) const {
    return reinterpret_cast<float*>(&vectors + 1) + row * get_row_pitch() + column;
  }

  // Whether no earlier tile of this region has written partial results for the points of `side`.
  __device__ __forceinline__ bool starts_partials(int side) const {
    const TileRange other = get_range(1 - side);
    return other.first == other.region * tiling.axes[1 - side].region_size;
  }

  __device__ __forceinline__ int64_t get_partial_index(int side, int index) const {
    return tiling.axes[side].get_partial_index(problem, get_range(1 - side).region,
                                               get_range(side).first + index);
  }

  // Calls visit(index in the tile, point) in one thread per point of `side`.
  template <class Visit>
  __device__ __forceinline__ void for_each_point(int side, Visit visit) const {
    const int index = threadIdx.x;
    if (index < get_range(side).size) visit(index, get_range(side).first + index);
  }

  // Calls visit(first index, first other index) in one warp per subtile of `step` x kGroupSize points.
  template <class Visit>
  __device__ __forceinline__ void for_each_subtile(int side, int step, Visit visit) const {
    const int group_count = get_range(1 - side).size / kGroupSize;
#pragma unroll 1
    for (int task = warp_id(); task < get_range(side).size / step * group_count; task += kWarpCount) {
      visit(task / group_count * step, task % group_count * kGroupSize);
    }
  }

  // Calls visit(accumulator, row, column) for this lane's entries of the strips at (top, left).
  template <int kStripCount, class Visit>
  static __device__ __forceinline__ void for_each_entry(Strip (&strips)[kStripCount], int top, int left,
                                                        Visit visit) {
#pragma unroll
    for (int index = 0; index < 16 * kStripCount; ++index) {
      const int strip = index / 16, fragment = index / 4 % 4, entry = index % 4;
      visit(strips[strip][fragment][entry], top + kFragmentRows * strip + entry / 2 * 8 + lane_id() / 4,
            left + kFragmentColumns * fragment + lane_id() % 4 * 2 + entry % 2);
    }
  }

  __device__ __forceinline__ void compute_logits(int dimension) const {
    const Axis &row_axis = tiling.axes[0], &column_axis = tiling.axes[1];
    const float* row_offsets = row_axis.offsets + int64_t(problem) * row_axis.padded_count + rows.first;
    const float* column_offsets =
        column_axis.offsets + int64_t(problem) * column_axis.padded_count + columns.first;
    for_each_subtile(0, 2 * kFragmentRows, [&](int top, int left) {
      Strip sums[2] = {};
      const int first_row = rows.first + top, first_column = columns.first + left;
      const auto add_terms = [&](auto add_term) {
        add_narrow_terms(sums, row_axis.points, column_axis.points, dimension, problem, first_row,
                         first_column, add_term);
      };
      if (is_narrow(dimension)) {
        // Differences avoid the cancellation between dot products and offsets, but need both offsets.
        const bool has_outlier =
            __any_sync(kAllLanes, row_offsets[top + lane_id()] == 0 || column_offsets[left + lane_id()] == 0);
        add_terms([](float x, float y, float sum) { return fmaf(x - y, x - y, sum); });
        for_each_entry(sums, top, left, [&](float& sum, int row, int column) {
          *get_address(row, column) = -0.5f * sum;
          sum = 0;
        });
        if (!has_outlier) return;
        add_terms([](float x, float y, float sum) { return fmaf(x, y, sum); });
      } else {
        add_dot_products(sums, row_axis.points, column_axis.points, problem, first_row, first_column);
      }
      for_each_entry(sums, top, left, [&](float sum, int row, int column) {
        const float row_offset = row_offsets[row], column_offset = column_offsets[column];
        if (is_narrow(dimension) && row_offset != 0 && column_offset != 0) return;
        *get_address(row, column) = sum + (row_offset + column_offset);
      });
    });
  }

  // Reduces along the other side into the partials of `side`. reduce_group(entries, index, first other index)
  // takes kGroupSize entries of one point, and merge(a, b) combines two of its results.
  template <class ReduceGroup, class Merge>
  __device__ __forceinline__ void reduce(int side, ReduceGroup reduce_group, Merge merge) const {
    __syncthreads();
    for_each_subtile(side, kWarpSize, [&](int first, int first_other) {
      const int index = first + lane_id();
      float entries[kGroupSize];
      if (side == 0) {
#pragma unroll
        for (int other = 0; other < kGroupSize; other += 4) {
          const float4 loaded = load_float4(get_address(index, first_other + other));
          entries[other] = loaded.x, entries[other + 1] = loaded.y;
          entries[other + 2] = loaded.z, entries[other + 3] = loaded.w;
        }
      } else {
#pragma unroll
        for (int other = 0; other < kGroupSize; ++other) {
          entries[other] = *get_address(first_other + other, index);
        }
      }
      vectors.group_partials[first_other / kGroupSize][index] = reduce_group(entries, index, first_other);
    });
    __syncthreads();
    for_each_point(side, [&](int index, int) {
      float2 total = vectors.group_partials[0][index];
      for (int group = 1; group < get_range(1 - side).size / kGroupSize; ++group) {
        total = merge(total, vectors.group_partials[group][index]);
      }
      float2& partial = tiling.axes[side].partials[get_partial_index(side, index)];
      partial = starts_partials(side) ? total : merge(partial, total);
    });
  }

  // Adds weights @ operand to the partial results of `side`, with weights = get_weight(entry, index, other
  // index). With result.width 0 it computes only the weights' sums.
  template <class GetWeight>
  __device__ __forceinline__ void multiply(int side, const PackedMatrix& operand,
                                           const PartialProduct& result, GetWeight get_weight) const {
    constexpr auto kSplit = Tf32Split::nearest;
    constexpr int kSliceSize = 32;
    if (operand.chunk_count == 1) return multiply_narrow(side, operand, result, get_weight);
    const TileRange other_range = get_range(1 - side);
    const int strip_count = get_range(side).size / kFragmentRows;
    const int slice_count = larger(int(ceil_divide(result.width, kSliceSize)), 1);
    const int stride = side ? 1 : get_row_pitch(), other_stride = side ? get_row_pitch() : 1;
    __syncthreads();
#pragma unroll 1
    for (int task = warp_id(); task < strip_count * slice_count; task += kWarpCount) {
      const int lane = lane_id();
      // A lane's two other indices in each depth of 8, permuted to avoid bank conflicts on either side.
      const int lane_other = lane % 4 * (1 + side), other_distance = side ? 1 : 4;
      const int index = task % strip_count * kFragmentRows + lane / 4;
      const int first_channel = task / strip_count * kSliceSize;
      // Column c of fragment f is channel 4 c + f, so one 16-byte load serves four fragments.
      const int channel = first_channel + lane / 4 * 4;
      const bool has_channel = channel < result.width;
      const float* points = operand.get_address(problem, other_range.first, has_channel ? channel : 0);
      Strip sums = {};
      const float* entries = get_address(0, index * stride + lane_other * other_stride);
      float weight_sums[2] = {};
      float4 prefetched[4] = {};
      const auto prefetch_operands = [&](int first_other) {
#pragma unroll
        for (int load = 0; load < 4; ++load) {
          const int other = first_other + load / 2 * 8 + lane_other + load % 2 * other_distance;
          if (has_channel && first_other < other_range.size) {
            prefetched[load] = load_float4(points + other * kChunkSize);
          }
        }
      };
      prefetch_operands(0);
#pragma unroll 1
      for (int first_other = 0; first_other < other_range.size; first_other += 16) {
        const float4 operands[4] = {prefetched[0], prefetched[1], prefetched[2], prefetched[3]};
        prefetch_operands(first_other + 16);
#pragma unroll
        for (int depth = 0; depth < 2; ++depth, entries += 8 * other_stride) {
          float weights[4];
#pragma unroll
          for (int entry = 0; entry < 4; ++entry) {
            const int own = index + entry % 2 * 8;
            const int other = first_other + 8 * depth + lane_other + entry / 2 * other_distance;
            const int offset = entry % 2 * 8 * stride + entry / 2 * other_distance * other_stride;
            weights[entry] = get_weight(entries[offset], own, other);
          }
          weight_sums[0] += weights[0] + weights[2], weight_sums[1] += weights[1] + weights[3];
          const FragmentA left = split_a<kSplit>(weights[0], weights[1], weights[2], weights[3]);
          const float4 first = operands[2 * depth], second = operands[2 * depth + 1];
          add_fragment_product(sums[0], left, split_b<kSplit>(first.x, second.x));
          add_fragment_product(sums[1], left, split_b<kSplit>(first.y, second.y));
          add_fragment_product(sums[2], left, split_b<kSplit>(first.z, second.z));
          add_fragment_product(sums[3], left, split_b<kSplit>(first.w, second.w));
        }
      }
      for (float& weight_sum : weight_sums) weight_sum = warp_sum<4>(weight_sum);
#pragma unroll
      for (int entry = 0; entry < 4; ++entry) {
        add_to_partial(side, index + entry / 2 * 8, first_channel + lane % 4 * 8 + entry % 2 * 4,
                       {sums[0][entry], sums[1][entry], sums[2][entry], sums[3][entry]},
                       weight_sums[entry / 2], result);
      }
    }
  }

  // `multiply` for a narrow operand, in float32 multiply-adds. A lane computes four channels of two points.
  template <class GetWeight>
  __device__ __forceinline__ void multiply_narrow(int side, const PackedMatrix& operand,
                                                  const PartialProduct& result, GetWeight get_weight) const {
    constexpr int kRunLength = 8;
    const TileRange other_range = get_range(1 - side);
    const int stride = side ? 1 : get_row_pitch(), other_stride = side ? get_row_pitch() : 1;
    const int channel = lane_id() % 4 * 4;
    __syncthreads();
#pragma unroll 1
    for (int index = warp_id() * kFragmentRows + lane_id() / 4; index < get_range(side).size;
         index += kWarpCount * kFragmentRows) {
      const float* entries = get_address(0, index * stride);
      const float* points = operand.get_address(problem, other_range.first, channel);
      float totals[2][5] = {};  // four channels and the weights' sum
#pragma unroll 1
      for (int first_other = 0; first_other < other_range.size; first_other += kRunLength) {
        float sums[2][5] = {};
#pragma unroll
        for (int other = 0; other < kRunLength; ++other, entries += other_stride, points += kChunkSize) {
          const float4 point = load_float4(points);
          const float weights[2] = {get_weight(entries[0], index, first_other + other),
                                    get_weight(entries[8 * stride], index + 8, first_other + other)};
          const float factors[5] = {point.x, point.y, point.z, point.w, 1};
#pragma unroll
          for (int term = 0; term < 10; ++term) {
            float& sum = sums[term / 5][term % 5];
            sum = fmaf(weights[term / 5], factors[term % 5], sum);
          }
        }
#pragma unroll
        for (int term = 0; term < 10; ++term) totals[term / 5][term % 5] += sums[term / 5][term % 5];
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* total = totals[half];
        add_to_partial(side, index + 8 * half, channel, {total[0], total[1], total[2], total[3]}, total[4],
                       result);
      }
    }
  }

  // Adds four channels to one point's partial result. The lane with channel 0 also adds `weight_sum`.
  __device__ __forceinline__ void add_to_partial(int side, int index, int channel, float4 product,
                                                 float weight_sum, const PartialProduct& result) const {
    const bool accumulates = !starts_partials(side);
    const int64_t partial = get_partial_index(side, index);
    if (channel == 0)
      result.weight_sums[partial] = weight_sum + (accumulates ? result.weight_sums[partial] : 0);
    if (channel >= result.width) return;
    float4& stored = *reinterpret_cast<float4*>(result.products + partial * result.width + channel);
    const float4 previous = accumulates ? stored : float4{};
    stored = {previous.x + product.x, previous.y + product.y, previous.z + product.z, previous.w + product.w};
  }
};

// Iterates over a block's tiles, and recomputes the logits unless shared memory still holds them.
struct TileIterator {
  const Layout& layout;
  TileVectors& vectors;
  int resident_tiling = -1;

  // Calls visit(tile), which needs a barrier before it reads the logits.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(int tiling_index, Visit visit) {
    const Tiling& tiling = layout.tilings[tiling_index];
    const Axis &rows = tiling.axes[0], &columns = tiling.axes[1];
    const int region_count = rows.region_count * columns.region_count;
    const auto get_end = [](const Axis& axis, int region) {
      return smaller((region + 1) * axis.region_size, axis.padded_count);
    };
    for (int task = blockIdx.x; task < layout.batch * region_count; task += gridDim.x) {
      const int row_region = task % region_count / columns.region_count;
      const int column_region = task % columns.region_count;
      for (int top = row_region * rows.region_size; top < get_end(rows, row_region); top += rows.tile_size) {
        for (int left = column_region * columns.region_size; left < get_end(columns, column_region);
             left += columns.tile_size) {
          const Tile tile{
              vectors,
              tiling,
              task / region_count,
              {top, smaller(rows.tile_size, get_end(rows, row_region) - top), row_region},
              {left, smaller(columns.tile_size, get_end(columns, column_region) - left), column_region}};
          __syncthreads();
          if (resident_tiling != tiling_index) tile.compute_logits(layout.dimension);
          resident_tiling = tiling.is_resident ? tiling_index : -1;
          visit(tile);
        }
      }
    }
  }
};

}  // namespace meshattn::cuda::fused_sinkhorn
