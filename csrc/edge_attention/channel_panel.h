// The CPU kernels take the channels a panel at a time, so that a tile's weights stay in the first cache.
#pragma once

#include "core/simd.h"

namespace meshattn::MESHATTN_TARGET {

constexpr int kPanelVectors = 4;
template <class T>
constexpr int kPanelChannels = kPanelVectors * kLanes<T>;

// Whole vectors of channels, from `first` on.
template <class T, int count>
struct WholePanel {
  static constexpr int vectors = count;
  static constexpr int64_t channels = count * kLanes<T>;
  int64_t first;

  MESHATTN_INLINE Vector<T> read(const T* row, int v) const { return load(row + first + v * kLanes<T>); }
  MESHATTN_INLINE void write(T* row, int v, Vector<T> value) const {
    store(row + first + v * kLanes<T>, value);
  }
};

// The last channels, too few for a vector. The other lanes read as zero and touch no memory.
template <class T>
struct PartialPanel {
  static constexpr int vectors = 1;
  static constexpr bool narrow = sizeof(T) == sizeof(float);
  int64_t first, channels;

#if MESHATTN_VECTOR_BYTES == 64 && defined(__AVX512F__)
  __mmask16 mask = (1 << channels) - 1;

  MESHATTN_INLINE Vector<T> read(const T* row, int) const {
    if constexpr (narrow) return _mm512_maskz_loadu_ps(mask, row + first);
    if constexpr (!narrow) return _mm512_maskz_loadu_pd(mask, row + first);
  }
  MESHATTN_INLINE void write(T* row, int, Vector<T> value) const {
    if constexpr (narrow) _mm512_mask_storeu_ps(row + first, mask, value);
    if constexpr (!narrow) _mm512_mask_storeu_pd(row + first, mask, value);
  }
#elif MESHATTN_VECTOR_BYTES == 32 && defined(__AVX__)
  __m256i mask = __m256i(splat(T(channels)) > __builtin_convertvector(lane_numbers<T>(), Vector<T>));

  MESHATTN_INLINE Vector<T> read(const T* row, int) const {
    if constexpr (narrow) return _mm256_maskload_ps(row + first, mask);
    if constexpr (!narrow) return _mm256_maskload_pd(row + first, mask);
  }
  MESHATTN_INLINE void write(T* row, int, Vector<T> value) const {
    if constexpr (narrow) _mm256_maskstore_ps(row + first, mask, value);
    if constexpr (!narrow) _mm256_maskstore_pd(row + first, mask, value);
  }
#else
  MESHATTN_INLINE Vector<T> read(const T* row, int) const {
    Vector<T> value = {};
    for (int lane = 0; lane < kLanes<T> - 1; ++lane) value[lane] = lane < channels ? row[first + lane] : 0;
    return value;
  }
  MESHATTN_INLINE void write(T* row, int, Vector<T> value) const {
    for (int lane = 0; lane < channels; ++lane) row[first + lane] = value[lane];
  }
#endif
};

template <class T, class Visit>
MESHATTN_INLINE void for_each_panel(int64_t channels, Visit visit) {
  int64_t first = 0;
  const auto take = [&](auto panel) {
    for (; first + panel.channels <= channels; first += panel.channels) visit(decltype(panel){first});
  };
  take(WholePanel<T, kPanelVectors>{});
  take(WholePanel<T, 2>{});
  take(WholePanel<T, 1>{});
  if (first < channels) visit(PartialPanel<T>{first, channels - first});
}

}  // namespace meshattn::MESHATTN_TARGET
