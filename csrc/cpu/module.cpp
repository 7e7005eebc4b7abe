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

void bind_index(nb::module_& module) {
  nb::class_<IndexKernels>(module, "IndexKernels")
      .def("__init__",
           [](IndexKernels* self, std::string_view instruction_set, bool is_product,
              bool in_float64) {
             *self = kernels_named(instruction_set).index->of[is_product][in_float64];
           })
      .def_prop_ro(
          "metric",
          [](const IndexKernels& self) { return reinterpret_cast<uintptr_t>(self.metric); })
      .def("scan", [](const IndexKernels& self, uintptr_t queries, uintptr_t cells, int64_t rows,
                      int64_t words, int64_t probes, int64_t count, uintptr_t out, int threads) {
        const nb::gil_scoped_release released;
        self.scan({reinterpret_cast<const char*>(queries), reinterpret_cast<const Cell*>(cells),
                   rows, words, probes, count, reinterpret_cast<int64_t*>(out)},
                  threads);
      });
}

void bind(nb::module_& module) {
#define FMGNN_BIND(kernel, Call) bind_call(module, #kernel, run<&CpuKernels::kernel, Call>);
  FMGNN_CPU_KERNELS(FMGNN_BIND)

  module.def("instruction_sets", [] {
    nb::list names;
    for (const CpuKernels& kernels : supported_kernels()) names.append(kernels.name);
    return names;
  });
  bind_index(module);
  module.def("advise_huge_pages", [](uintptr_t address, int64_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);
  });
}

}  // namespace
}  // namespace fmgnn

NB_MODULE(_C, module) { fmgnn::bind(module); }
