// A task owns whole instances of the graph, so it can scatter to neighbours without atomics. A few large
// instances are cut into parts, each of which scatters into its own copy of the gradients. The split depends
// on the sizes alone, which makes the sums the same for any number of threads.
#include "edge_attention/tile_gradients.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

constexpr int64_t kMostGroups = 64, kFewestRowsPerTask = 128;
// Each further part costs as much memory as the gradients themselves.
constexpr int64_t kMostParts = 4;
// Weight gradients move to double precision this often, so that their error does not grow with the mesh.
constexpr int kTilesPerFlush = 8;

template <class T>
void clear_rows(const AttentionInputs<T>& in, Span instances, const Gradients<T>& gradients) {
  while (instances.begin < instances.end) {
    const int64_t sites = smaller(instances.end - instances.begin, in.sites - instances.begin % in.sites);
    // The rows of neighbouring sites adjoin, and with all the sites so do those of the nodes.
    const int64_t nodes = sites == in.sites ? in.nodes : 1;
    for (int64_t node = 0; node < in.nodes; node += nodes) {
      const int64_t row = first_row(in, instances.begin) + node * in.sites;
      memset(gradients.keys + row * in.first_width, 0, nodes * sites * in.first_width * sizeof(T));
      memset(gradients.values + row * in.channels, 0, nodes * sites * in.channels * sizeof(T));
    }
    instances.begin += sites;
  }
}

template <class T>
void backpropagate(const EdgeAttentionBackward<T>& args, const BackwardWeights<T>& weights,
                   GradientTile<T> tile, Span positions, const Gradients<T> gradients) {
  [[maybe_unused]] const FlushSubnormals flush;
  const int64_t parameters = ParameterLayout(args.inputs).size;
  memset(gradients.parameters, 0, parameters * sizeof(double));
  while (positions.begin < positions.end) {
    memset(tile.sums, 0, parameters * sizeof(T));
    for (int count = 0; count < kTilesPerFlush && positions.begin < positions.end; ++count) {
      positions.begin = tile.fill(args.inputs, positions.begin, positions.end);
      backpropagate_tile(args, weights, tile, gradients);
    }
    const T* sums = tile.sums;
    for (int64_t index = 0; index < parameters; ++index) gradients.parameters[index] += sums[index];
  }
}

// Adds `count` arrays, which follow one another, to `sums`.
template <class T>
void add_copies(const T* copies, int64_t count, int64_t size, T* sums, int threads) {
  constexpr int64_t kRun = 4096;
  parallel_for(count ? ceil_divide(size, kRun) : 0, threads, [=](int64_t run, int) {
    const int64_t begin = run * kRun, end = smaller(begin + kRun, size);
    for (const T* copy = copies; copy != copies + count * size; copy += size) {
      for (int64_t index = begin; index < end; ++index) sums[index] += copy[index];
    }
  });
}

template <class T>
void run(const EdgeAttentionBackward<T>& args, const Context& context) {
  const AttentionInputs<T>& in = args.inputs;
  const int64_t rows = row_count(in), instances = in.batch * in.sites, degree = highest_degree(in);
  const int64_t most_tasks = ceil_divide(rows, kFewestRowsPerTask);
  const int64_t groups = smaller(smaller(instances, kMostGroups), most_tasks);
  const int64_t parts = larger<int64_t>(smaller(kMostParts, most_tasks) / groups, 1), tasks = groups * parts;
  const int64_t keys = rows * in.first_width, values = rows * in.channels,
                parameters = ParameterLayout(in).size;
  struct Scratch {
    PerThread<GradientTile<T>, T> tiles;
    BackwardWeights<T> weights;
    T *key_copies, *value_copies;
    double* totals;
  };
  const Scratch scratch = in_scratch(context, [&](Arena& arena) {
    return Scratch{{in, degree, context.threads, arena},
                   {in, arena},
                   arena.take<T>((parts - 1) * keys),
                   arena.take<T>((parts - 1) * values),
                   arena.take<double>(tasks * parameters)};
  });
  scratch.weights.fill(in);

  parallel_for(tasks, context.threads, [&](int64_t task, int worker) {
    const int64_t group = task / parts, part = task % parts;
    const Span owned{instances * group / groups, instances * (group + 1) / groups};
    const Gradients<T> gradients{part ? scratch.key_copies + (part - 1) * keys : args.grad_keys,
                                 part ? scratch.value_copies + (part - 1) * values : args.grad_values,
                                 scratch.totals + task * parameters};
    clear_rows(in, owned, gradients);
    const int64_t first = owned.begin * in.nodes, count = (owned.end - owned.begin) * in.nodes;
    backpropagate(args, scratch.weights, scratch.tiles[worker],
                  {first + count * part / parts, first + count * (part + 1) / parts}, gradients);
  });

  add_copies(scratch.key_copies, parts - 1, keys, args.grad_keys, context.threads);
  add_copies(scratch.value_copies, parts - 1, values, args.grad_values, context.threads);
  add_copies(scratch.totals + parameters, tasks - 1, parameters, scratch.totals, context.threads);
  for (int64_t index = 0; index < parameters; ++index) {
    parameter_gradient(args, index) = T(scratch.totals[index]);
  }
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, EdgeAttentionBackward)
