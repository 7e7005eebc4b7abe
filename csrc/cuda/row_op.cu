// The row ops. A block is one warp, which takes tile after tile and never waits for another warp.
#include "cuda/partials.h"
#include "cuda/row_tile.h"
#include "math/row_ops.h"

namespace fmgnn::gpu {
namespace {

// Shared memory allows no more blocks than these, so to spill registers for more would gain
// nothing.
template <class Pass, class S>
__global__ void __launch_bounds__(kWarp, Pass::backward ? 8 : 16)
    row_kernel(const __grid_constant__ RowPlan plan) {
  const RowCall& call = plan.call;
  const int lane = threadIdx.x;

  Params<S>& params = *shared_memory<Params<S>>();
  if (lane == 0) params = make_params<S>(call.k, call.manifolds, call.x.dtype);
  __syncwarp();
  if (call.lam.data && lane < call.manifolds * call.manifolds) {
    const int n = lane / call.manifolds, m = lane % call.manifolds;
    params.lam[n][m] = read_one<S>(call.lam, n, m);
  }

  double* sums = nullptr;
  if (Pass::backward && plan.partials) {
    sums = plan.partials + blockIdx.x * plan.sum_count;
    for (int64_t i = lane; i < plan.sum_count; i += kWarp) sums[i] = 0;
  }

  const int64_t step = int64_t{gridDim.x} * plan.tile_rows;
  for (int64_t row = int64_t{blockIdx.x} * plan.tile_rows; row < call.rows; row += step) {
    RowTile<Pass, S>(plan, row).run(params, sums);
  }
}

// Results take their operands' places in shared memory.
void check_dtypes(const RowCall& call) {
  const auto differs = [](const Rows& a, const Rows& b) { return a.data && a.dtype != b.dtype; };
  if (differs(call.out, call.x) || differs(call.grad, call.x) || differs(call.grad_x, call.x) ||
      differs(call.grad_y, call.y)) {
    throw std::invalid_argument("results and gradients must have the dtypes of their operands");
  }
}

}  // namespace

void row_op(const RowCall& call, const Context& context) {
  check_dtypes(call);
  with_row_pass(call, [&]<class Pass, class S>() {
    RowPlan plan = plan_rows<Pass, S>(call);
    const Launcher<RowPlan> launch(context, row_kernel<Pass, S>, kWarp, plan.shared_bytes);
    const int64_t tiles = ceil_div<int64_t>(call.rows, plan.tile_rows);
    const int blocks = std::min<int64_t>(tiles, launch.resident_blocks());
    if (call.sums) plan.partials = context.workspace<double>(blocks * plan.sum_count);
    launch(blocks, plan);
    if (call.sums) {
      sum_partials({plan.partials, blocks, 1, plan.sum_count, {call.sums, DType::float64}},
                   context);
    }
  });
}

}  // namespace fmgnn::gpu
