// Neighbouring threads take neighbouring channels, so every access is coalesced and none needs a barrier.
#include "core/warp.cuh"
#include "grouped_mlp/steps.h"

namespace meshattn::cuda {
namespace {

template <class Lanes, int kLaneCount, class Pass>
__global__ void take_step(Pass pass) {
  const grouped_mlp::Extent extent = pass.extent();
  const int64_t threads_per_item = extent.channels / kLaneCount;
  const int64_t item = global_thread_id() / threads_per_item;
  if (item < extent.items)
    pass.template step<Lanes>(item, global_thread_id() % threads_per_item * kLaneCount);
}

template <class T, class Row, class Pass>
void sweep(const Pass& pass, const Context& context) {
  using grouped_mlp::EightLanes;
  const grouped_mlp::Extent extent = pass.extent();
  const int64_t count = extent.items * extent.channels;
  if constexpr (std::is_same_v<Row, BFloat16Bits>) {
    if (extent.channels % EightLanes::kCount == 0) {
      launch(take_step<EightLanes, EightLanes::kCount, Pass>, thread_per_item(count / EightLanes::kCount),
             context, pass);
      return;
    }
  }
  launch(take_step<grouped_mlp::OneLane<T>, 1, Pass>, thread_per_item(count), context, pass);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_GROUPED_MLP(cuda)
