// Stands in for csrc/core/launch.cuh, by coming first on the include path.
#pragma once

#include <stdexcept>

#include "core/numerics.h"
#include "intrinsics.h"

#define MESHATTN_SHARED(T, name, count) \
  static char name##_declaration;       \
  T* const name = static_cast<T*>(emulator::static_shared(&name##_declaration, sizeof(T) * (count)))
#define MESHATTN_DYNAMIC_SHARED(T, name) T* const name = static_cast<T*>(emulator::dynamic_shared())

namespace meshattn::cuda {

inline int multiprocessor_count(const Context&) { return emulator::kMultiprocessors; }

inline size_t shared_bytes_limit(const Context&) { return emulator::kSharedBytesLimit; }

struct LaunchShape {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  bool cooperative = false;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), LaunchShape shape, const Context&, Arguments... arguments) {
  emulator::run(shape.blocks, shape.threads, shape.shared_bytes, shape.cooperative,
                [&] { kernel(arguments...); });
}

inline void fill_bytes(void* destination, int value, size_t bytes, const Context&) {
  if (bytes > 0) memset(destination, value, bytes);
}

inline void sync_grid(CALLER_LINE) { emulator::synchronize(emulator::Scope::grid, line); }

}  // namespace meshattn::cuda
