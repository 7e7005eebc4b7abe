#include <stdexcept>
#include <string>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "cpu/kernels.h"

namespace fmgnn {

namespace avx512 {
extern const CpuKernels kKernels;
}
namespace avx2 {
extern const CpuKernels kKernels;
}
namespace baseline {
extern const CpuKernels kKernels;
}

const std::vector<CpuKernels>& supported_kernels() {
  static const std::vector<CpuKernels> supported = [] {
    std::vector<CpuKernels> found;
#ifdef FMGNN_X86_LEVELS
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        found.push_back(avx512::kKernels);
      }
      found.push_back(avx2::kKernels);
    }
#endif
    found.push_back(baseline::kKernels);
    return found;
  }();
  return supported;
}

const CpuKernels& kernels_named(std::string_view name) {
  for (const CpuKernels& kernels : supported_kernels()) {
    if (name == kernels.name) return kernels;
  }
  throw std::invalid_argument("this processor has no instruction set named " + std::string(name));
}

void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fmgnn
