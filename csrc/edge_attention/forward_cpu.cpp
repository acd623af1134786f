#include "edge_attention/tile_softmax.h"

namespace meshattn::MESHATTN_TARGET {
namespace {

// Long tasks let the hardware prefetch, and short ones share out a small input.
constexpr int64_t kFewestRowsPerTask = 64, kMostRowsPerTask = 2048, kTasksPerThread = 8;

template <class T, class Panel>
__attribute__((noinline)) void write_outputs(const AttentionInputs<T>& inputs, const EdgeTile<T>& filled,
                                             const Panel panel, T* output) {
  // Copies, which the stores below cannot alias.
  const AttentionInputs<T> in = inputs;
  const EdgeTile<T> tile = filled;
  for (int64_t index = 0; index < tile.centre_count; ++index) {
    const Centre centre = tile.centres[index];
    const Softmax<T, Panel> softmax(in, tile, centre, panel);
    MESHATTN_UNROLL
    for (int v = 0; v < Panel::vectors; ++v)
      panel.write(output + centre.row * in.channels, v, softmax.output(v));
  }
}

template <class T>
void run(const EdgeAttention<T>& args, const Context& context) {
  const AttentionInputs<T>& in = args.inputs;
  const int64_t rows = row_count(in), degree = highest_degree(in);
  struct Scratch {
    PerThread<EdgeTile<T>, T> tiles;
    PaddedLastLayer<T> w3;
  };
  const Scratch scratch = in_scratch(
      context, [&](Arena& arena) { return Scratch{{in, degree, context.threads, arena}, {in, arena}}; });
  scratch.w3.fill(in);

  const int64_t task_rows =
      smaller(larger(rows / (kTasksPerThread * context.threads), kFewestRowsPerTask), kMostRowsPerTask);
  parallel_for(ceil_divide(rows, task_rows), context.threads, [&](int64_t task, int worker) {
    [[maybe_unused]] const FlushSubnormals flush;
    EdgeTile<T> tile = scratch.tiles[worker];
    const int64_t end = smaller((task + 1) * task_rows, rows);
    for (int64_t position = task * task_rows; position < end;) {
      position = tile.fill(in, position, end);
      for_each_panel<T>(in.channels, [&](auto panel) {
        exponentiate_logits(in, scratch.w3, tile, panel.first, panel.channels, args.output);
        write_outputs(in, tile, panel, args.output);
      });
    }
  });
}

}  // namespace
}  // namespace meshattn::MESHATTN_TARGET

MESHATTN_EXPORT_FLOATS(MESHATTN_TARGET, EdgeAttention)
