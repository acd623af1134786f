// A point's sort key is, from the highest bit: whether it is non-finite, its Hilbert code, and its index.
#include "cloud/spatial_sort.cuh"

namespace meshattn::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kDomainSampleCount = 128;
constexpr int kMaxSampleAttempts = 16;
constexpr int kMaxAxisBits = 16;
constexpr uint64_t kNonFiniteFlag = uint64_t(1) << 63;
// Away from the curve's first split, which would otherwise cut a noisy plane into two layers.
constexpr float kCenterFraction = 0.4f;

struct SortInput {
  const float* points;
  const int64_t* lengths;
  int64_t dimensions;
  int blocks_per_cloud, index_bits, axis_bits;

  __device__ int get_cloud() const { return blockIdx.x / blocks_per_cloud; }
  __device__ int32_t get_position() const { return blockIdx.x % blocks_per_cloud * kThreads + threadIdx.x; }
  __device__ IndexedPoint load_point(const SpatialOrder& sorted, int cloud, int32_t index) const {
    return IndexedPoint::load(points + cloud * sorted.capacity * dimensions, dimensions, index);
  }
};

// The given percentile of the block's values that are not NaN, or 0 if there are none.
__device__ float select_percentile(float value, int percent) {
  MESHATTN_SHARED(float, values, kDomainSampleCount);
  MESHATTN_SHARED(float, selected, 1);
  __syncthreads();
  values[threadIdx.x] = value;
  if (threadIdx.x == 0) *selected = 0;
  __syncthreads();
  int rank = 0, count = 0;
#pragma unroll 8
  for (int other = 0; other < kDomainSampleCount; ++other) {
    rank += values[other] < value || (values[other] == value && other < int(threadIdx.x));
    count += values[other] == values[other];
  }
  if (value == value && rank == ((count - 1) * percent + 50) / 100) *selected = value;
  __syncthreads();
  return *selected;
}

// Estimates the domain from percentiles of a sample of distinct points, so that neither outliers nor a
// repeated padding value collapse the rest of the cloud into one cell.
__global__ void __launch_bounds__(kDomainSampleCount) estimate_domains(SortInput input, SpatialOrder sorted) {
  MESHATTN_SHARED(IndexedPoint, samples, kDomainSampleCount);
  const int cloud = blockIdx.x;
  const int32_t length = length_of(input.lengths, cloud, sorted.capacity);
  IndexedPoint sample = {{NAN, NAN, NAN}, 0};
  for (int attempt = 0; attempt < kMaxSampleAttempts && length > 0 && !sample.is_finite(); ++attempt) {
    const uint32_t fraction = (attempt * kDomainSampleCount + threadIdx.x) * 0x9e3779b9u;  // golden ratio
    sample = input.load_point(sorted, cloud, int32_t(uint64_t(fraction) * length >> 32));
  }
  samples[threadIdx.x] = sample;
  __syncthreads();
  bool is_used = sample.is_finite();
#pragma unroll 8
  for (unsigned other = 0; other < threadIdx.x; ++other)
    is_used &= sample.compute_squared_distance(samples[other]) != 0;

  CurveDomain domain;
  float radius = 0;
#pragma unroll
  for (int axis = 0; axis < kSpatialDimensions; ++axis) {
    domain.center[axis] = select_percentile(is_used ? sample.coordinates[axis] : NAN, 50);
    radius = fmaxf(radius, fabsf(sample.coordinates[axis] - domain.center[axis]));
  }
  if (!is_used) radius = NAN;
  const float max_radius = select_percentile(radius, 100), inlier_radius = select_percentile(radius, 90);
  domain.inverse_side = 1 / fmaxf(fminf(5 * max_radius, 64 * inlier_radius), FLT_MIN);
  if (threadIdx.x == 0) {
    sorted.domains[cloud] = domain;
    sorted.sizes[cloud] = 0, sorted.key_lists.sizes[cloud] = length;
  }
}

// Skilling's algorithm: reflect and exchange the lower bits at each level, then decode the Gray code.
__device__ __forceinline__ uint64_t encode_hilbert(uint32_t (&cell)[kSpatialDimensions], int axis_bits) {
  uint64_t code = 0;
  for (uint32_t bit = 1u << (axis_bits - 1); bit > 0; bit /= 2) {
    uint32_t digit = 0;
#pragma unroll
    for (int axis = 0; axis < kSpatialDimensions; ++axis) {
      const bool is_set = cell[axis] & bit;
      const uint32_t exchanged = is_set ? 0 : (cell[0] ^ cell[axis]) & (bit - 1);
      cell[0] ^= is_set ? bit - 1 : exchanged;
      cell[axis] ^= exchanged;
      digit = 2 * digit + is_set;
    }
    code = code << kSpatialDimensions | digit;
  }
#pragma unroll
  for (int shift = 1; shift < 64; shift *= 2) code ^= code >> shift;
  return code;
}

__global__ void __launch_bounds__(kThreads) compute_keys(SortInput input, SpatialOrder sorted) {
  const int cloud = input.get_cloud();
  const int32_t index = input.get_position();
  if (index >= sorted.key_lists.sizes[cloud]) return;
  const IndexedPoint point = input.load_point(sorted, cloud, index);
  const CurveDomain domain = sorted.domains[cloud];
  const float cell_count = float(1 << input.axis_bits);
  uint32_t cell[kSpatialDimensions];
#pragma unroll
  for (int axis = 0; axis < kSpatialDimensions; ++axis) {
    const float fraction =
        (point.coordinates[axis] - domain.center[axis]) * domain.inverse_side + kCenterFraction;
    cell[axis] = uint32_t(fminf(fmaxf(fraction * cell_count, 0.0f), cell_count - 1));  // NaN becomes 0
  }
  sorted.key_lists.keys[cloud * sorted.capacity + index] =
      (point.is_finite() ? encode_hilbert(cell, input.axis_bits) << input.index_bits : kNonFiniteFlag) |
      index;
}

__global__ void __launch_bounds__(kThreads)
    gather_points(SortInput input, SpatialOrder sorted, const uint64_t* sorted_keys) {
  const int cloud = input.get_cloud();
  const int32_t position = input.get_position(), length = sorted.key_lists.sizes[cloud];
  const int64_t row = cloud * sorted.capacity + position;
  if (position >= length || sorted_keys[row] >= kNonFiniteFlag) return;
  const int32_t index = int32_t(sorted_keys[row] & ((1u << input.index_bits) - 1));
  sorted.points[row] = input.load_point(sorted, cloud, index);
  if (position + 1 == length || sorted_keys[row + 1] >= kNonFiniteFlag) sorted.sizes[cloud] = position + 1;
}

}  // namespace

void sort_spatially(const float* points, const int64_t* lengths, int64_t dimensions,
                    const SpatialOrder& sorted, const Context& context) {
  int index_bits = 0;
  while (int64_t(1) << index_bits < sorted.capacity) ++index_bits;
  const int blocks_per_cloud = int(ceil_divide(sorted.capacity, kThreads));
  const int axis_bits = smaller((63 - index_bits) / kSpatialDimensions, kMaxAxisBits);
  const SortInput input{points, lengths, dimensions, blocks_per_cloud, index_bits, axis_bits};
  const LaunchShape shape{dim3(sorted.batch * blocks_per_cloud), kThreads};
  launch(estimate_domains, {dim3(sorted.batch), kDomainSampleCount}, context, input, sorted);
  launch(compute_keys, shape, context, input, sorted);
  launch(gather_points, shape, context, input, sorted, sort_keys(sorted.key_lists, context));
}

}  // namespace meshattn::cuda
