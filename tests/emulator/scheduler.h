// Runs a CUDA launch on one CPU thread, with a fiber for each CUDA thread.
//
// A warp runs as far as it can before the next one starts, so a missing barrier gives a wrong result rather
// than a lucky one. Only one-dimensional blocks of whole warps, and collectives over all lanes, are
// supported.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Few, so that small inputs already need more blocks than fit at once.
constexpr int kMultiprocessors = 3;
// The least of any GPU from sm_80 on.
constexpr size_t kSharedBytesLimit = 99 * 1024;

enum class Scope { warp, block, grid };

// Throws std::runtime_error on a launch that CUDA would refuse, on deadlock, and after any fail().
void run(dim3 blocks, int threads, size_t shared_bytes, bool cooperative,
         const std::function<void()>& kernel);

// Waits for every running thread in the scope. They must all come from the same source line.
void synchronize(Scope scope, int line);

// Publishes this lane's value, waits for the warp, and returns all 32 values.
const uint64_t* exchange(uint64_t value, int line);

// This block's array for one declaration: a heap block of its own, which starts out poisoned.
void* static_shared(const void* declaration, size_t bytes);
void* dynamic_shared();

[[noreturn]] void fail(const char* reason);

}  // namespace emulator

// The order of blocks, warps and lanes: 0 is ascending, 1 descending, and anything else seeds a shuffle.
extern "C" __attribute__((visibility("default"))) void emulator_set_order(int order);
