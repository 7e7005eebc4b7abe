// The CPU kernels, compiled once for each instruction set.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/huge_pages.h"
#include "cpu/index.h"
#include "generated/kernels.h"

namespace fmgnn {

struct CpuKernels {
  const char* name;
  const IndexKernelTable* index;
#define FMGNN_POINTER(kernel, Call) void (*kernel)(const Call&, int threads);
  FMGNN_CPU_KERNELS(FMGNN_POINTER)
#undef FMGNN_POINTER
};

// Those that this processor runs, best first.
const std::vector<CpuKernels>& supported_kernels();

// Throws if this processor does not run that instruction set.
const CpuKernels& kernels_named(std::string_view name);

}  // namespace fmgnn

#define FMGNN_DECLARE_CPU_KERNEL(kernel, Call) void kernel(const Call&, int threads);
