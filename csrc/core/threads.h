// CPU threading. OpenMP is optional, and the count always comes from torch through the Context.
#pragma once

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#include "core/numerics.h"

namespace meshattn::MESHATTN_TARGET {

// Calls body(task, worker) for each task in [0, tasks), with worker in [0, threads) naming the calling
// thread. Tasks are handed out one at a time, so each should take microseconds at least. `body` must not
// throw.
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
#ifdef _OPENMP
  if (threads > 1 && tasks > 1) {
    // A team of another size than torch's would make the runtime stop and start its threads.
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < tasks; ++task) body(task, omp_get_thread_num());
    return;
  }
#endif
  for (int64_t task = 0; task < tasks; ++task) body(task, 0);
}

// Treats subnormal numbers as zero on this thread while it lives. Softmax tails produce them, and x86
// takes a hundred cycles over each. Index ops must not use it: it would change their ties.
class FlushSubnormals {
#ifdef __SSE2__
  static constexpr unsigned kFlushInputsAndResults = 0x8040;
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushSubnormals() { _mm_setcsr(saved_ | kFlushInputsAndResults); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }
#endif
};

}  // namespace meshattn::MESHATTN_TARGET
