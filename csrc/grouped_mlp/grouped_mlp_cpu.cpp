#include "core/simd.h"
#include "core/threads.h"
#include "grouped_mlp/steps.h"

namespace meshattn::MESHATTN_TARGET {

constexpr int64_t kReadsPerTask = 1 << 17;

// Several vectors side by side. A step then reads whole cache lines of each row, and has several sums in
// flight.
template <class T, int kParts>
struct Bundle {
  using V = Bundle;
  Vector<T> parts[kParts];

  template <class Make>
  static MESHATTN_INLINE V of(Make make) {
    V result;
    MESHATTN_UNROLL
    for (int i = 0; i < kParts; ++i) result.parts[i] = make(i);
    return result;
  }

  static MESHATTN_INLINE V load(const T* source) {
    return of([&](int i) { return MESHATTN_TARGET::load(source + i * kLanes<T>); });
  }
  static MESHATTN_INLINE void store(T* destination, const V& value) {
    MESHATTN_UNROLL
    for (int i = 0; i < kParts; ++i) MESHATTN_TARGET::store(destination + i * kLanes<T>, value.parts[i]);
  }
  static MESHATTN_INLINE V splat(T value) {
    return of([&](int) { return MESHATTN_TARGET::splat(value); });
  }
  static MESHATTN_INLINE V if_at_most(const V& a, const V& b, const V& then, const V& otherwise) {
    return of([&](int i) { return a.parts[i] <= b.parts[i] ? then.parts[i] : otherwise.parts[i]; });
  }
  friend MESHATTN_INLINE V operator+(const V& a, const V& b) {
    return of([&](int i) { return a.parts[i] + b.parts[i]; });
  }
  friend MESHATTN_INLINE V operator-(const V& a, const V& b) {
    return of([&](int i) { return a.parts[i] - b.parts[i]; });
  }
  friend MESHATTN_INLINE V operator*(const V& a, const V& b) {
    return of([&](int i) { return a.parts[i] * b.parts[i]; });
  }
  friend MESHATTN_INLINE V multiply_add(const V& a, const V& b, const V& c) {
    return of([&](int i) { return meshattn::multiply_add(a.parts[i], b.parts[i], c.parts[i]); });
  }
};

template <class T, class Row, class Pass>
static void sweep(const Pass& shared, const Context& context) {
  const grouped_mlp::Extent extent = shared.extent();
  const int64_t items_per_task = ceil_divide(kReadsPerTask, extent.channels * extent.reads);
  parallel_for(ceil_divide(extent.items, items_per_task), context.threads, [&](int64_t task, int) {
    const Pass pass = shared;  // a copy, which no store can alias
    const int64_t channels = extent.channels, end = smaller((task + 1) * items_per_task, extent.items);
    for (int64_t item = task * items_per_task; item < end; ++item) {
      int64_t channel = 0;
      if constexpr (sizeof(Row) == sizeof(T)) {
        for (; channel + 4 * kLanes<T> <= channels; channel += 4 * kLanes<T>) {
          pass.template step<Bundle<T, 4>>(item, channel);
        }
        for (; channel + kLanes<T> <= channels; channel += kLanes<T>) {
          pass.template step<Bundle<T, 1>>(item, channel);
        }
      }
      for (; channel < channels; ++channel) pass.template step<grouped_mlp::OneLane<T>>(item, channel);
    }
  });
}

}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_GROUPED_MLP(MESHATTN_TARGET)
