// One thread adds up a cloud, in the order of its queries, so the number of threads never changes a bit.
#include "cloud/points.h"
#include "core/threads.h"
#include "knn/knn.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

template <int fixed_dimensions, class T>
void add_pulls(const KnnBackward<T> args, int64_t cloud) {
  const int64_t dimensions = fixed_dimensions ? fixed_dimensions : args.dimensions;
  const T* const points = args.points + cloud * args.size * dimensions;
  T* const points_grad = args.points_grad + cloud * args.size * dimensions;
  memset(points_grad, 0, args.size * dimensions * sizeof(T));
  for (int64_t row = cloud * args.query_count; row < (cloud + 1) * args.query_count; ++row) {
    const T* const query = args.queries + row * dimensions;
    T held[fixed_dimensions + 1];  // in registers
    T* const sums = fixed_dimensions ? held : args.queries_grad + row * dimensions;
    for (int64_t axis = 0; axis < dimensions; ++axis) sums[axis] = 0;
    for (int64_t pair = row * args.count; pair < (row + 1) * args.count; ++pair) {
      const int64_t index = args.indices[pair];
      if (!args.is_point(index)) continue;
      const T distance_grad = args.distances_grad[pair];
      for (int64_t axis = 0; axis < dimensions; ++axis) {
        const T pull = args.pull(distance_grad, query[axis], points[index * dimensions + axis]);
        sums[axis] += pull, points_grad[index * dimensions + axis] -= pull;
      }
    }
    for (int axis = 0; axis < fixed_dimensions; ++axis)
      args.queries_grad[row * dimensions + axis] = held[axis];
  }
}

template <class T>
void run(const KnnBackward<T>& args, const Context& context) {
  const bool is_small = double(args.batch) * args.query_count * args.count * args.dimensions < 30000;
  parallel_for(args.batch, is_small ? 1 : context.threads, [&](int64_t cloud, int) {
    args.dimensions == 3 ? add_pulls<3>(args, cloud) : add_pulls<kAnyDimensions>(args, cloud);
  });
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, KnnBackward)
