// Chooses the CUDA variant, and converts the arrays that it cannot take as they are.
#include "core/tensor_core.cuh"
#include "edge_attention/variants.cuh"
#include "edge_attention/warp_tile.cuh"

namespace meshattn::cuda {
namespace {

// The tensor-core kernels index elements, neighbor entries and key terms with 32 bits.
constexpr int64_t kMaxIndexCount = INT32_MAX - kWarpSize, kMaxGroupCount = 65535;
constexpr double kMaxKeyTermBytes = 0x1p32;

__global__ void convert_elements(const void* source, FloatFormat source_format, void* destination,
                                 FloatFormat destination_format, int64_t count) {
  const int64_t index = global_thread_id();
  if (index < count)
    store_element(destination, index, destination_format, load_element(source, index, source_format));
}

bool should_use_tensor_cores(const AttentionInputs<float>& in, const Context& context) {
  return !context.prefers("general", false) && in.first_width == kWidthStep &&
         in.second_width == kWidthStep && (in.channels <= kNarrowGroup || in.channels % 4 == 0) &&
         get_group_count(in.channels) <= kMaxGroupCount &&
         larger(row_count(in) * larger(in.channels, in.first_width), in.neighbour_count) <= kMaxIndexCount &&
         has_tensor_cores(convert_elements, context);
}

const float* promote_array(const float* data, FloatFormat format, int64_t count, const Context& context) {
  if (format == FloatFormat::full_precision) return data;
  float* promoted = context.scratch<float>(count);
  launch(convert_elements, thread_per_item(count), context, data, format, promoted,
         FloatFormat::full_precision, count);
  return promoted;
}

AttentionInputs<float> promote_inputs(AttentionInputs<float> in, const Context& context) {
  in.keys = promote_array(in.keys, in.key_format, row_count(in) * in.first_width, context);
  in.values = promote_array(in.values, in.value_format, row_count(in) * in.channels, context);
  in.key_format = in.value_format = FloatFormat::full_precision;
  return in;
}

// A float32 array that commit() converts into `destination`, or `destination` itself if that is float32.
struct PromotedOutput {
  float *destination, *data;
  FloatFormat format;
  int64_t count;

  PromotedOutput(float* destination, FloatFormat format, int64_t count, const Context& context)
      : destination(destination),
        data(format == FloatFormat::full_precision ? destination : context.scratch<float>(count)),
        format(format),
        count(count) {}

  void commit(const Context& context) const {
    if (data == destination) return;
    launch(convert_elements, thread_per_item(count), context, data, FloatFormat::full_precision, destination,
           format, count);
  }
};

void run(EdgeAttention<float> args, const Context& context) {
  if (should_use_tensor_cores(args.inputs, context)) return run_on_tensor_cores(args, context);
  args.inputs = promote_inputs(args.inputs, context);
  run_general(args, context);
}

void run(EdgeAttentionBackward<float> args, const Context& context) {
  const AttentionInputs<float> in = args.inputs;
  const int64_t key_count = row_count(in) * in.first_width, value_count = row_count(in) * in.channels;
  if (should_use_tensor_cores(in, context) && get_key_term_bytes(in) <= kMaxKeyTermBytes) {
    if (!args.statistics) {
      const EdgeAttention<float> forward{in, context.scratch<float>(value_count),
                                         context.scratch<float>(3 * value_count)};
      run_on_tensor_cores(forward, context);
      args.statistics = forward.statistics;
    }
    return run_on_tensor_cores(args, context);
  }
  const PromotedOutput grad_keys(args.grad_keys, in.key_format, key_count, context);
  const PromotedOutput grad_values(args.grad_values, in.value_format, value_count, context);
  args.inputs = promote_inputs(in, context);
  args.grad_keys = grad_keys.data, args.grad_values = grad_values.data;
  run_general(args, context);
  grad_keys.commit(context);
  grad_values.commit(context);
}

template <template <class> class Contract>
void run(const Contract<double>& args, const Context& context) {
  run_general(args, context);
}

}  // namespace
}  // namespace meshattn::cuda

MESHATTN_EXPORT_FLOATS(cuda, EdgeAttention)
MESHATTN_EXPORT_FLOATS(cuda, EdgeAttentionBackward)
