// The general forward pass.
#include "edge_attention/general_forward.cuh"
#include "edge_attention/variants.cuh"

namespace meshattn::cuda {
namespace {

template <class T>
struct WriteOutput {
  T* output;

  __device__ void operator()(int64_t element, const OnlineSoftmax<T>& softmax) const {
    output[element] = softmax.output();
  }
};

}  // namespace

template <class T>
void run_general(const EdgeAttention<T>& args, const Context& context) {
  launch_attend(args.inputs, WriteOutput<T>{args.output}, context);
}

template void run_general(const EdgeAttention<float>&, const Context&);
template void run_general(const EdgeAttention<double>&, const Context&);

}  // namespace meshattn::cuda
