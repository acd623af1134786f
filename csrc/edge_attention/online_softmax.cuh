// A softmax-weighted sum in one pass over its terms.
#pragma once

#include "core/launch.cuh"

namespace meshattn::cuda {

// `total` and `weighted_sum` are relative to `max_logit`. One exponential serves both cases: it scales either
// the new term or all earlier ones.
template <class T, class Exponential>
__device__ __forceinline__ void add_softmax_term(T logit, T value, T& max_logit, T& total, T& weighted_sum,
                                                 Exponential exponential) {
  const bool is_largest = logit > max_logit;
  const T ratio = exponential(-fabs(logit - max_logit));
  max_logit = fmax(max_logit, logit);
  total = multiply_add(ratio, is_largest ? total : T(1), is_largest ? T(1) : total);
  weighted_sum = multiply_add(ratio, is_largest ? weighted_sum : value, is_largest ? value : weighted_sum);
}

}  // namespace meshattn::cuda
