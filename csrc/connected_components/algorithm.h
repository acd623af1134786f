// Lock-free union-find. A parent index only decreases, so the roots do not depend on thread order.
#pragma once

#include "connected_components/connected_components.h"
#include "core/portable_launch.h"

namespace meshattn::MESHATTN_PORTABLE_TARGET {

MESHATTN_DEVICE int32_t find_root(int32_t* parents, int32_t node) {
  const volatile int32_t* current = parents;
  const int32_t parent = current[node];
  int32_t root = parent;
  for (int32_t next; (next = current[root]) != root;) root = next;
  if (root != parent) atomic_min(parents + node, root);
  return root;
}

MESHATTN_DEVICE void initialize_parent(int64_t graph, int32_t node, ConnectedComponents args,
                                       int32_t* parents) {
  parents[graph * args.size + node] = node;
}

MESHATTN_DEVICE void unite_neighbors(int64_t graph, int32_t node, ConnectedComponents args,
                                     int32_t* all_parents) {
  int32_t* parents = all_parents + graph * args.size;
  for (int64_t edge = 0; edge < args.degree; ++edge) {
    const int64_t neighbor = args.neighbors[(graph * args.size + node) * args.degree + edge];
    if (uint64_t(neighbor) >= uint64_t(args.size)) continue;
    for (int32_t first = node, second = int32_t(neighbor); first != second;) {
      const int32_t first_root = find_root(parents, first), second_root = find_root(parents, second);
      if (first_root == second_root) break;
      const int32_t upper = larger(first_root, second_root);
      second = smaller(first_root, second_root);
      // If another thread gave `upper` a parent meanwhile, that parent remains to be united.
      first = atomic_min(parents + upper, second);
      if (first == upper) break;
    }
  }
}

MESHATTN_DEVICE void write_label(int64_t graph, int32_t node, ConnectedComponents args, int32_t* parents) {
  args.labels[graph * args.size + node] = find_root(parents + graph * args.size, node);
}

static void run(const ConnectedComponents& args, const Context& context) {
  int32_t* parents = context.scratch<int32_t>(args.batch * args.size);
  launch_elements<initialize_parent>(args.batch, args.size, context, args, parents);
  launch_elements<unite_neighbors>(args.batch, args.size, context, args, parents);
  launch_elements<write_label>(args.batch, args.size, context, args, parents);
}

}  // namespace meshattn::MESHATTN_PORTABLE_TARGET
