// fmgnn_fast._C
#include "bindings.h"
#include "cpu/kernels.h"

namespace fmgnn {
namespace {

using Context = std::tuple<std::string_view, int>;  // the instruction set and the thread count

template <auto Kernel, class Call>
void run(const Call& call, Context context) {
  (kernels_named(std::get<0>(context)).*Kernel)(call, std::get<1>(context));
}

void bind(nb::module_& module) {
  bind_row_op(module, run<&CpuKernels::row_op, RowCall>);
  bind_call<Method, int64_t, int64_t, Rows, Rows, Rows, double*, bool, bool, Rows, Rows, Rows, Rows,
            Rows, double*>(module, "method", run<&CpuKernels::method, MethodCall>);
  bind_cdist(module, run<&CpuKernels::cdist, CdistCall>);
  bind_call<int64_t, int64_t, int64_t, Rows, int64_t*, double*, Rows, Rows, Rows, double*>(
      module, "pair_sqdist", run<&CpuKernels::pair_sqdist, PairCall>);
  bind_call<int64_t, int64_t, int64_t, int, Attention, Rows, Rows, double*, Rows, Rows, Rows, Rows,
            double*>(module, "coreset_readout", run<&CpuKernels::coreset_readout, ReadoutCall>);
  bind_call<int64_t, int64_t, int64_t*, int32_t*, void*, Rows, Rows, Rows>(
      module, "aggregate", run<&CpuKernels::aggregate, AggregateCall>);
  bind_call<int64_t, int64_t, int64_t, bool, Rows, Rows, Rows, Rows, Rows, Rows>(
      module, "linear", run<&CpuKernels::linear, LinearCall>);

  module.def("instruction_sets", [] {
    nb::list names;
    for (const CpuKernels& kernels : supported_kernels()) names.append(kernels.name);
    return names;
  });
  module.def("advise_huge_pages", [](uintptr_t address, int64_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}

}  // namespace
}  // namespace fmgnn

NB_MODULE(_C, module) { fmgnn::bind(module); }
