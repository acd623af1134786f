// What every kernel shares: where it runs, what it is given, and how the binding finds it.
//
// A kernel's contract is a struct of pointers and sizes in csrc/<op>/<op>.h, with its `name` and the names
// of its `cpu_variants` and `cuda_variants`. Python passes the fields in order. All arrays are contiguous.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// Always inlined, so that the linker can never hand AVX-512 code to another target.
#ifdef __CUDACC__
#define MESHATTN_INLINE __host__ __device__ __forceinline__
#else
#define MESHATTN_INLINE inline __attribute__((always_inline))
#endif

// Unrolls a short loop of fixed length, so that the arrays it indexes stay in registers.
#if defined(__CUDA_ARCH__)
#define MESHATTN_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define MESHATTN_UNROLL
#else
#define MESHATTN_UNROLL _Pragma("GCC unroll 16")
#endif

namespace meshattn {

enum class Target { baseline, avx2, avx512, cuda };

struct Context {
  const char* variant;  // forced by a test or benchmark; empty leaves the choice to the kernel
  int threads;          // CPU only
  int device;           // CUDA only
  uintptr_t stream;     // CUDA only
  void* (*allocate)(void* owner, size_t bytes);
  void* owner;

  // Whether to take the named path, given what the kernel would choose by itself.
  MESHATTN_INLINE bool prefers(const char* name, bool by_default) const {
    if (!*variant) return by_default;
    const char* forced = variant;
    while (*name && *name == *forced) ++name, ++forced;
    return *name == *forced;
  }

  // Uninitialised, 64-byte-aligned memory from torch's allocator on the kernel's device, valid for this
  // call. It takes the GIL for a few microseconds, so ask before a parallel region and never inside one.
  template <class T>
  inline __attribute__((always_inline)) T* scratch(int64_t count) const {
    return static_cast<T*>(allocate(owner, sizeof(T) * count));
  }
};

template <Target target, class Contract>
void run_on(const Contract& args, const Context& context);

}  // namespace meshattn

// Publishes `meshattn::<target>::run` for one contract. Each CPU source is compiled once per target.
#define MESHATTN_EXPORT(target, Contract)                                     \
  namespace meshattn {                                                        \
  template <>                                                                 \
  void run_on<Target::target>(const Contract& args, const Context& context) { \
    target::run(args, context);                                               \
  }                                                                           \
  }

#define MESHATTN_EXPORT_FLOATS(target, Contract) \
  MESHATTN_EXPORT(target, Contract<float>)       \
  MESHATTN_EXPORT(target, Contract<double>)
