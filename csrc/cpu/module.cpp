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
#define FMGNN_BIND(kernel, Call) bind_call(module, #kernel, run<&CpuKernels::kernel, Call>);
  FMGNN_CPU_KERNELS(FMGNN_BIND)

  module.def("instruction_sets", [] {
    nb::list names;
    for (const CpuKernels& kernels : supported_kernels()) names.append(kernels.name);
    return names;
  });
  module.def("index_metric", [](std::string_view instruction_set, bool is_product, bool is_double) {
    const IndexMetrics& metrics = *kernels_named(instruction_set).index_metrics;
    return reinterpret_cast<uintptr_t>(metrics.of[is_product][is_double]);
  });
  module.def("advise_huge_pages", [](uintptr_t address, int64_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}

}  // namespace
}  // namespace fmgnn

NB_MODULE(_C, module) { fmgnn::bind(module); }
