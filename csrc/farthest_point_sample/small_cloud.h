// Sampling a cloud that fits on the stack. At this size, allocating scratch memory and building a tree take
// longer than updating every point for every sample.
#pragma once

#include "cloud/columns.h"

namespace meshattn::MESHATTN_TARGET {

constexpr int kMaxSmallCloudSize = 16 * kLanes<float>;

// Requires length <= kMaxSmallCloudSize. Returns the number of indices written, from `start` on.
template <class T, int dimensions>
int64_t sample_small_cloud(const T* points, int32_t length, int32_t start, int64_t* indices, int64_t count) {
  using Key = BitsOf<T>;  // the bits of a distance, or negative if the point is sampled or unusable
  using Keys = Vector<Key>;
  alignas(kVectorBytes) T columns[dimensions][kMaxSmallCloudSize];
  alignas(kVectorBytes) Key keys[kMaxSmallCloudSize];
  const int32_t padded_length = int32_t(round_up(length, kLanes<T>));
  for (int32_t index = 0; index < padded_length; ++index) {
    const bool is_usable = index < length && is_finite_point(points + index * dimensions, dimensions);
    for (int axis = 0; axis < dimensions; ++axis)
      columns[axis][index] = is_usable ? points[index * dimensions + axis] : 0;
    keys[index] = is_usable ? bit_cast<Key>(kInfinity<T>) : -1;
  }
  const Keys absent = splat(Key(-1));
  for (Key sample = start, sample_count = 0;;) {
    indices[sample_count++] = sample;
    if (sample_count == count) return sample_count;
    const Centre<T, dimensions> centre(points + sample * dimensions, 1);
    Keys best_keys = absent, best_indices = absent, point_indices = lane_numbers<T>();
    for (int32_t first = 0; first < padded_length; first += kLanes<T>, point_indices += kLanes<T>) {
      const Vector<T> distances =
          squared_distances(columns[0] + first, kMaxSmallCloudSize, dimensions, centre);
      const Keys old_keys = point_indices == sample ? absent : load(keys + first);
      const Keys new_keys = smaller(bit_cast<Keys>(distances), old_keys);
      store(keys + first, new_keys);
      best_indices = new_keys > best_keys ? point_indices : best_indices;
      best_keys = larger(best_keys, new_keys);
    }
    sample = smallest_lane(best_keys == largest_lane(best_keys) ? best_indices : point_indices);
    if (sample < 0) return sample_count;
  }
}

}  // namespace meshattn::MESHATTN_TARGET
