#include <algorithm>

#include "cuda/elements.h"
#include "cuda/partials.h"

namespace fmgnn::gpu {
namespace {

constexpr int kWarps = 16;

// A block takes 32 adjacent totals, and each of its warps every 16th of their partial sums.
__global__ void __launch_bounds__(kWarps* kWarp) partials_kernel(const Partials p) {
  double* of_warps = shared_memory<double>();
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t size = p.rows * p.width;
  for (int64_t first = int64_t{blockIdx.x} * kWarp; first < size; first += gridDim.x * kWarp) {
    const int64_t at = first + lane;
    double sum = 0;
    for (int64_t i = warp; at < size && i < p.count; i += kWarps) sum += p.data[i * p.pitch + at];
    of_warps[threadIdx.x] = sum;
    __syncthreads();
    if (warp == 0 && at < size) {
      for (int other = 1; other < kWarps; ++other) sum += of_warps[other * kWarp + lane];
      write_one(p.total, at / p.width, at % p.width, sum);
    }
    __syncthreads();
  }
}

}  // namespace

void sum_partials(const Partials& partials, const Context& context) {
  const Launcher launch(context, partials_kernel, kWarps * kWarp, kWarps * kWarp * sizeof(double));
  const int64_t groups = ceil_div<int64_t>(partials.rows * partials.width, kWarp);
  launch(std::min<int64_t>(groups, launch.resident_blocks()), partials);
}

}  // namespace fmgnn::gpu
