// fmgnn_fast._cuda. Its context is a tuple of the fields of gpu::Context.
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>

#include "bindings.h"
#include "cuda/context.h"

namespace fmgnn {
namespace {

using Fields = std::tuple<int, uintptr_t, std::function<uintptr_t(int64_t)>>;

template <auto Kernel, class Call>
void run(const Call& call, const Fields& fields) {
  const auto& [device, stream, allocate] = fields;
  // By reference, since a copy of a Python function would have to wait for the GIL.
  Kernel(call, {device, stream, std::cref(allocate)});
}

}  // namespace
}  // namespace fmgnn

NB_MODULE(_cuda, module) {
  using namespace fmgnn;
#define FMGNN_BIND(kernel, Call) bind_call(module, #kernel, run<gpu::kernel, Call>);
  FMGNN_CUDA_KERNELS(FMGNN_BIND)
  module.def("unavailable_reason", gpu::unavailable_reason);
}
