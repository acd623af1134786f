// The pointwise phases that both fused passes (fused.h) share: centering, scaling and packing.
#pragma once

#include "core/split_tf32.cuh"
#include "soft_correspondence/fused_layout.cuh"

namespace meshattn::cuda::fused_sinkhorn {

// In a pointwise phase, kChunkSize consecutive lanes share a point.
constexpr int kPointsPerBlock = kThreadCount / kChunkSize;

__device__ __forceinline__ int get_point_lane() { return threadIdx.x % kChunkSize; }

// Calls visit(problem, part) for this block's parts.
template <class Visit>
__device__ __forceinline__ void for_each_part(const Layout& layout, Visit visit) {
  for (int task = blockIdx.x; task < layout.batch * layout.part_count; task += gridDim.x) {
    visit(task / layout.part_count, task % layout.part_count);
  }
}

// Calls visit(point) in whole warps, padding points included. The two sides start from opposite parts, which
// balances the load when there are more parts than groups of points.
template <class Visit>
__device__ __forceinline__ void for_each_point(const Layout& layout, const Axis& axis, int side, int part,
                                               Visit visit) {
  const int first_point = (side ? layout.part_count - 1 - part : part) * kPointsPerBlock;
  for (int point = first_point + threadIdx.x / kChunkSize; point < axis.padded_count;
       point += layout.part_count * kPointsPerBlock) {
    visit(point);
  }
}

// Sums each channel's offsets from the first point, and their squares. With that origin, a large translation
// costs no precision and equal points have a variance of exactly 0.
__device__ __forceinline__ void compute_moments(const Layout& layout, FrameStorage& storage) {
  constexpr int kPointStride = kThreadCount / kMomentChannelCount;
  const int dimension = layout.dimension, part_count = layout.moment_part_count;
  const int slice_count = int(ceil_divide(dimension, kMomentChannelCount));
  for (int task = blockIdx.x; task < 2 * layout.batch * part_count * slice_count; task += gridDim.x) {
    const int row = task / slice_count, part = row % part_count;
    const int side = row / part_count % 2, problem = row / part_count / 2;
    const int channel = task % slice_count * kMomentChannelCount + threadIdx.x % kMomentChannelCount;
    const int count = layout.tilings[0].axes[side].count;
    double2 sums = {0, 0};
    if (channel < dimension) {
      const float* column = layout.embeddings[side] + int64_t(problem) * count * dimension + channel;
      const double origin = *column;
#pragma unroll 4
      for (int point = part * kPointStride + threadIdx.x / kMomentChannelCount; point < count;
           point += part_count * kPointStride) {
        const double offset = column[int64_t(point) * dimension] - origin;
        sums.x += offset, sums.y += offset * offset;
      }
    }
    for (int distance = kMomentChannelCount; distance < kWarpSize; distance *= 2) {
      sums.x += __shfl_xor_sync(kAllLanes, sums.x, distance);
      sums.y += __shfl_xor_sync(kAllLanes, sums.y, distance);
    }
    __syncthreads();
    if (lane_id() < kMomentChannelCount) storage.warp_sums[warp_id()][lane_id()] = sums;
    __syncthreads();
    if (threadIdx.x < kMomentChannelCount && channel < dimension) {
      for (int warp = 1; warp < kWarpCount; ++warp) {
        sums.x += storage.warp_sums[warp][threadIdx.x].x, sums.y += storage.warp_sums[warp][threadIdx.x].y;
      }
      layout.moments[int64_t(row) * dimension + channel] = sums;
    }
  }
}

// Each set is centered on its own mean, and both are scaled so that their dot products are base-2 logits.
// Every thread of the block must call `load` and `sum_over_block`.
struct Frame {
  const Layout& layout;
  FrameStorage& storage;
  int problem = -1;
  double scale = 0;

  __device__ __forceinline__ double sum_over_block(double value) const {
    value = warp_sum(value);
    __syncthreads();
    if (lane_id() == 0) storage.warp_sums[warp_id()][0].x = value;
    __syncthreads();
    return warp_sum(lane_id() < kWarpCount ? storage.warp_sums[lane_id()][0].x : 0);
  }

  __device__ __forceinline__ void load(int new_problem) {
    if (new_problem == problem) return;
    problem = new_problem;
    const int channel = threadIdx.x, part_count = layout.moment_part_count;
    double mean_cost = 0;
    __syncthreads();
    if (channel < layout.dimension) {
      double2 sums[2] = {};
#pragma unroll 4
      for (int part = 0; part < part_count; ++part) {
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const int64_t row = (2 * problem + side) * part_count + part;
          const double2 moments = layout.moments[row * layout.dimension + channel];
          sums[side].x += moments.x, sums[side].y += moments.y;
        }
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const double weight = 1.0 / layout.tilings[0].axes[side].count, shift = sums[side].x * weight;
        storage.means[side][channel] = get_embedding(side, 0)[channel] + shift;
        mean_cost += sums[side].y * weight - shift * shift;
      }
      const double gap = storage.means[0][channel] - storage.means[1][channel];
      mean_cost += gap * gap;
    }
    mean_cost = sum_over_block(mean_cost);
    scale = mean_cost == 0 ? 0 : sqrt(layout.scaled_mean_cost / mean_cost);
  }

  __device__ __forceinline__ const float* get_embedding(int side, int point) const {
    const int64_t row = int64_t(problem) * layout.tilings[0].axes[side].count + point;
    return layout.embeddings[side] + row * layout.dimension;
  }

  // The mean of x minus the mean of y, scaled.
  __device__ __forceinline__ double get_gap(int channel) const {
    return (storage.means[0][channel] - storage.means[1][channel]) * scale;
  }

  // For the tensor cores the result is a sum of two TF32 values, so that they and the norms use one value.
  __device__ __forceinline__ float normalize_coordinate(int side, int point, int channel) const {
    const float value = float((get_embedding(side, point)[channel] - storage.means[side][channel]) * scale);
    if (is_narrow(layout.dimension)) return value;
    const SplitValue split = split_value<Tf32Split::nearest>(value);
    return split.high + round_to_tf32(split.low);
  }
};

// Copies a point's channels. A null `source` gives zeros.
__device__ __forceinline__ void pack_channels(const PackedMatrix& matrix, int problem, int point,
                                              const float* source, int channel_count) {
#pragma unroll 2
  for (int channel = get_point_lane(); channel < matrix.chunk_count * kChunkSize; channel += kChunkSize) {
    *matrix.get_address(problem, point, channel) = source && channel < channel_count ? source[channel] : 0;
  }
}

// Packs embedding `source`, or zeros if it is negative, as `point`. Returns a column's initial potential.
__device__ __forceinline__ float pack_embedding(const Frame& frame, const Axis& axis, int side, int point,
                                                int source) {
  double half_norm = 0, gap_product = 0;
#pragma unroll 4
  for (int channel = get_point_lane(); channel < axis.points.chunk_count * kChunkSize;
       channel += kChunkSize) {
    float coordinate = 0;
    if (source >= 0 && channel < frame.layout.dimension) {
      coordinate = frame.normalize_coordinate(side, source, channel);
      half_norm += 0.5 * coordinate * coordinate, gap_product += coordinate * frame.get_gap(channel);
    }
    *axis.points.get_address(frame.problem, point, channel) = coordinate;
  }
  half_norm = warp_sum<kChunkSize>(half_norm), gap_product = warp_sum<kChunkSize>(gap_product);
  // The offsets cancel in every softmax, and keep the logits of near pairs and the potentials small. Those
  // for the tensor cores are integers, which add exactly. An outlier's is 0, or its logits would lose low
  // digits.
  constexpr double kOutlierRatio = 4;
  const double offset = half_norm > kOutlierRatio * frame.layout.scaled_mean_cost ? 0
                        : is_narrow(frame.layout.dimension)                       ? -half_norm
                                                                                  : -rint(half_norm);
  if (get_point_lane() == 0) axis.offsets[int64_t(frame.problem) * axis.padded_count + point] = float(offset);
  return float(gap_product - (half_norm + offset));
}

// Needs a grid barrier after compute_moments. Only the forward pass sets `writes_history`.
__device__ __forceinline__ void pack_inputs(const Layout& layout, FrameStorage& storage,
                                            bool writes_history) {
  Frame frame{layout, storage};
  for_each_part(layout, [&](int problem, int part) {
    frame.load(problem);
    // The point sets are x, y and the landmarks.
    for (int set = layout.uses_all_rows() ? 0 : 1; set < (layout.landmarks ? 3 : 2); ++set) {
      const int side = set % 2, channel_count = layout.channel_counts[side];
      const Axis& axis = layout.tilings[set / 2].axes[side];
      for_each_point(layout, axis, side, part, [&](int point) {
        const bool is_valid = point < axis.count;
        const int source = !is_valid ? -1 : set == 2 ? layout.get_source_row(problem, point) : point;
        const float potential = pack_embedding(frame, axis, side, point, source);
        if (writes_history && side == 1 && is_valid && get_point_lane() == 0) {
          layout.get_history(problem, 0)[point] = {-potential, 1};
        }
        const int64_t offset = (int64_t(problem) * axis.count + point) * channel_count;
        pack_channels(layout.packed_values[side], problem, point,
                      is_valid ? layout.values[side] + offset : nullptr, channel_count);
      });
    }
  });
}

// Four channels of one point's product, and the sum of its weights.
struct ProductSum {
  float channels[4] = {}, weight_sum = 0;

  // Adds the partial results in order. Channels from product.width on are 0.
  __device__ __forceinline__ void add_partials(const PartialProduct& product, const Axis& axis, int problem,
                                               int point, int first_channel) {
#pragma unroll 6
    for (int partial = 0; partial < axis.partial_count; ++partial) {
      const int64_t index = axis.get_partial_index(problem, partial, point);
      weight_sum += product.weight_sums[index];
      if (first_channel >= product.width) continue;
      const float4 term =
          *reinterpret_cast<const float4*>(product.products + index * product.width + first_channel);
      channels[0] += term.x, channels[1] += term.y, channels[2] += term.z, channels[3] += term.w;
    }
  }
};

// Calls load(sum, first channel) and then visit(channel, product, weight sum) for the channels of this lane.
template <class Load, class Visit>
__device__ __forceinline__ void for_each_channel(int channel_count, Load load, Visit visit) {
  for (int first = 4 * get_point_lane(); first < channel_count; first += 4 * kChunkSize) {
    ProductSum sum;
    load(sum, first);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      if (first + index < channel_count) visit(first + index, sum.channels[index], sum.weight_sum);
    }
  }
}

}  // namespace meshattn::cuda::fused_sinkhorn
