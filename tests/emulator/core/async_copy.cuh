// Replaces csrc/core/async_copy.cuh. A destination holds NaN from the moment that its copy is enqueued until
// the copy is waited for, which exposes both a missing wait and a buffer that is reused too early.
#pragma once

#include <deque>

#include "core/launch.cuh"

namespace meshattn::cuda {

class AsyncCopyQueue {
 public:
  void enqueue_copy(float4* shared_destination, const float4* global_source) {
    *shared_destination = {NAN, NAN, NAN, NAN};
    copies_.push_back({shared_destination, global_source, batch_count_});
  }

  void commit_batch() { ++batch_count_; }

  template <int kPendingCount>
  void wait_for_batches() {
    for (; !copies_.empty() && copies_.front().batch < batch_count_ - kPendingCount; copies_.pop_front())
      *copies_.front().destination = *copies_.front().source;
  }

 private:
  struct Copy {
    float4* destination;
    const float4* source;
    int batch;
  };

  std::deque<Copy> copies_;
  int batch_count_ = 0;
};

}  // namespace meshattn::cuda
