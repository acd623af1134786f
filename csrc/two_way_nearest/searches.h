// `searches` runs knn each way, which is quicker where there is little to share.
#pragma once

#include "knn/knn.h"
#include "two_way_nearest/two_way_nearest.h"

namespace meshattn {

template <Target target, class T>
void search_each_way(const TwoWayNearest<T>& args, Context context) {
  context.variant = "";
  T* const distances = context.scratch<T>(args.batch * (args.x_count + args.y_count));
  run_on<target>(Knn<T>{args.y, args.x, nullptr, nullptr, distances, args.x_to_y, args.batch, args.y_count,
                        args.x_count, args.dimensions, 1},
                 context);
  run_on<target>(Knn<T>{args.x, args.y, nullptr, nullptr, distances + args.batch * args.x_count, args.y_to_x,
                        args.batch, args.x_count, args.y_count, args.dimensions, 1},
                 context);
}

}  // namespace meshattn
