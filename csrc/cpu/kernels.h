// The CPU kernels, compiled once for each instruction set.
#pragma once

#include <string_view>
#include <vector>

#include "calls.h"

namespace fmgnn {

struct CpuKernels {
  const char* name;
  void (*row_op)(const RowCall&, int threads);
  void (*method)(const MethodCall&, int threads);
  void (*pair_sqdist)(const PairCall&, int threads);
  void (*cdist)(const CdistCall&, int threads);
  void (*coreset_readout)(const ReadoutCall&, int threads);
  void (*aggregate)(const AggregateCall&, int threads);
  void (*linear)(const LinearCall&, int threads);
};

// Those that this processor runs, best first.
const std::vector<CpuKernels>& supported_kernels();

// Throws if this processor does not run that instruction set.
const CpuKernels& kernels_named(std::string_view name);

// Asks for huge pages under a fresh buffer: faulting in small ones costs more than most kernels.
void advise_huge_pages(void* start, int64_t bytes);

}  // namespace fmgnn

#define FMGNN_DECLARE_KERNELS(target)                    \
  namespace fmgnn::target {                              \
  void row_op(const RowCall&, int threads);              \
  void method(const MethodCall&, int threads);           \
  void pair_sqdist(const PairCall&, int threads);        \
  void cdist(const CdistCall&, int threads);             \
  void coreset_readout(const ReadoutCall&, int threads); \
  void linear(const LinearCall&, int threads);           \
  void aggregate(const AggregateCall&, int threads);     \
  }
