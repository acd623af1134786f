// Several arrays from one scratch allocation.
#pragma once

#include "core/numerics.h"

namespace meshattn {

// Carves one allocation into aligned arrays. Carving from address 0 measures it.
struct Arena {
  uintptr_t next = 0;
  bool is_measuring = next == 0;

  template <class T>
  MESHATTN_INLINE T* take(int64_t count) {
    T* array = reinterpret_cast<T*>(next);
    next += round_up(count * sizeof(T), 64);
    return array;
  }
};

// Returns lay_out(arena) over scratch memory, after calling it once from address 0 to learn the size.
template <class LayOut>
auto in_scratch(const Context& context, const LayOut& lay_out) {
  Arena measured;
  lay_out(measured);
  Arena arena{reinterpret_cast<uintptr_t>(context.scratch<char>(measured.next))};
  return lay_out(arena);
}

}  // namespace meshattn
