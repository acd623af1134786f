// A thread per coordinate of a query, which adds its own pulls in order. Those on a point come from many
// threads, so they are added as integers, whose sum does not depend on the order of the atomics. A first pass
// finds each coordinate's largest pull and each point's number of them, which set its own scale.
#include "core/arena.h"
#include "core/warp.cuh"
#include "knn/knn.h"

namespace meshattn::cuda {
namespace {

using Wide = unsigned long long;

template <class T>
using Magnitude = std::conditional_t<sizeof(T) == 4, unsigned, Wide>;

template <class T>
struct Totals {
  Wide* sums;             // (batch, size, dimensions), in two's complement
  Magnitude<T>* largest;  // (batch, size, dimensions): the bits of the largest finite pull
  Wide* counts;           // (batch, size)

  // The power of two that brings the largest possible sum just under 2^62.
  __device__ int scale(int64_t point, int64_t element) const {
    int pull_bits, count_bits;
    frexp(bit_cast<T>(largest[element]), &pull_bits);
    frexp(T(counts[point]), &count_bits);
    return 62 - pull_bits - count_bits;
  }
};

template <class T, bool is_first_pass>
__global__ void visit_pulls(KnnBackward<T> args, Totals<T> totals) {
  const int64_t item = global_thread_id(), row = item / args.dimensions, axis = item % args.dimensions;
  const int64_t cloud = row / args.query_count;
  if (cloud >= args.batch) return;
  const T query = args.queries[item];
  T sum = 0;
  for (int64_t pair = row * args.count; pair < (row + 1) * args.count; ++pair) {
    if (!args.is_point(args.indices[pair])) continue;
    const int64_t point = cloud * args.size + args.indices[pair], element = point * args.dimensions + axis;
    const T pull = args.pull(args.distances_grad[pair], query, args.points[element]);
    const bool is_finite = fabs(pull) < kInfinity<T>;
    if constexpr (is_first_pass) {
      sum += pull;
      if (axis == 0) atomicAdd(totals.counts + point, Wide(1));
      if (is_finite) atomicMax(totals.largest + element, bit_cast<Magnitude<T>>(T(fabs(pull))));
    } else if (is_finite) {
      atomicAdd(totals.sums + element, Wide(llrint(ldexp(-pull, totals.scale(point, element)))));
    } else {
      atomicAdd(args.points_grad + element, -pull);  // infinities and NaN add up alike in any order
    }
  }
  if (is_first_pass) args.queries_grad[item] = sum;
}

template <class T>
__global__ void write_sums(KnnBackward<T> args, Totals<T> totals) {
  const int64_t element = global_thread_id(), point = element / args.dimensions;
  if (point >= args.batch * args.size) return;
  T& grad = args.points_grad[element];
  if (grad == 0) grad = ldexp(T(int64_t(totals.sums[element])), -totals.scale(point, element));
  if (grad != grad) grad = T(NAN);  // which NaN survives does depend on the order
}

template <class T>
void run(const KnnBackward<T>& args, const Context& context) {
  const int64_t points = args.batch * args.size, elements = points * args.dimensions;
  size_t bytes = 0;
  const Totals<T> totals = in_scratch(context, [&](Arena& arena) {
    const uintptr_t begin = arena.next;
    const Totals<T> arrays{arena.take<Wide>(elements), arena.take<Magnitude<T>>(elements),
                           arena.take<Wide>(points)};
    bytes = arena.next - begin;
    return arrays;
  });
  fill_bytes(totals.sums, 0, bytes, context);
  fill_bytes(args.points_grad, 0, elements * sizeof(T), context);
  const LaunchShape over_queries = thread_per_item(args.batch * args.query_count * args.dimensions);
  launch(visit_pulls<T, true>, over_queries, context, args, totals);
  launch(visit_pulls<T, false>, over_queries, context, args, totals);
  launch(write_sums<T>, thread_per_item(elements), context, args, totals);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, KnnBackward)
