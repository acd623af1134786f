// Moves a panel's points between their rows and the packed form, (channels, kTileColumns).
#pragma once

#include <utility>

#include "soft_correspondence/tiles_simd.h"

namespace meshattn::MESHATTN_TARGET {

// The last channels, if they would leave most of a vector idle. The rest may run on into a row's padding.
template <class T>
int few_channels(int64_t channels) {
  const int rest = channels % kLanes<T>;
  return rest <= kFewChannels ? rest : 0;
}

// Alternates the lanes of two vectors, from lane kFirst on.
template <int kFirst, class T, int... kLane>
MESHATTN_INLINE Vector<T> interleave(Vector<T> a, Vector<T> b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes<T>)...);
#else
  return __builtin_shuffle(a, b, Mask<T>{(kFirst + kLane / 2 + kLane % 2 * kLanes<T>)...});
#endif
}

// Reads `rows` rows of a square, the rest being zeros, and calls write(column, vector) for its first
// `columns`.
template <class T, class Write>
MESHATTN_INLINE void transpose_square(const T* source, int64_t stride, int64_t rows, int64_t columns,
                                      Write write) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr std::make_integer_sequence<int, kLanes<T>> lanes;
  Vector<T> square[kLanes<T>], next[kLanes<T>];
  MESHATTN_UNROLL
  for (int row = 0; row < kLanes<T>; ++row)
    square[row] = row < rows ? load(source + row * stride) : Vector<T>{};
  MESHATTN_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes<T>); ++round) {
    MESHATTN_UNROLL
    for (int row = 0; row < kHalf; ++row) {
      next[2 * row] = interleave<0, T>(square[row], square[row + kHalf], lanes);
      next[2 * row + 1] = interleave<kHalf, T>(square[row], square[row + kHalf], lanes);
    }
    MESHATTN_UNROLL
    for (int row = 0; row < kLanes<T>; ++row) square[row] = next[row];
  }
  MESHATTN_UNROLL
  for (int column = 0; column < kLanes<T>; ++column) {
    if (column < columns) write(column, square[column]);
  }
}

// Pads the last block of columns with zeros.
template <class T>
__attribute__((noinline)) void pack_columns(const T* points, int64_t stride, int count, int64_t channels,
                                            T* packed) {
  for (int left = 0; left < round_up(count, kBlockColumns<T>); left += kLanes<T>) {
    const T* source = left < count ? points + left * stride : points;
    for (int64_t first = 0; first < channels; first += kLanes<T>) {
      transpose_square(source + first, stride, count - left, channels - first,
                       [&](int channel, Vector<T> values) {
                         store(packed + (first + channel) * kTileColumns + left, values);
                       });
    }
  }
}

template <class T>
__attribute__((noinline)) void add_unpacked(const T* packed, int count, int64_t channels, T* points,
                                            int64_t stride) {
  const int64_t many = channels - few_channels<T>(channels);
  for (int left = 0; left < count; left += kLanes<T>) {
    for (int64_t first = 0; first < many; first += kLanes<T>) {
      transpose_square(packed + first * kTileColumns + left, kTileColumns, many - first, count - left,
                       [&](int point, Vector<T> values) {
                         T* target = points + (left + point) * stride + first;
                         store(target, load(target) + values);
                       });
    }
  }
  for (int64_t channel = many; channel < channels; ++channel) {
    for (int point = 0; point < count; ++point)
      points[point * stride + channel] += packed[channel * kTileColumns + point];
  }
}

}  // namespace meshattn::MESHATTN_TARGET
