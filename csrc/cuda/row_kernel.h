// The row ops. A block is one warp, which takes tile after tile and never waits for another warp.
#pragma once

#include "cuda/partials.h"
#include "cuda/warp_tile.h"

namespace fmgnn::gpu {

// Shared memory allows no more blocks than these, so to spill registers for more would gain
// nothing.
template <class Pass, class S>
__global__ void __launch_bounds__(kWarp, Pass::backward ? 8 : 16)
    row_kernel(const __grid_constant__ RowPlan plan) {
  using Op = typename Pass::Op;
  const RowCall& call = plan.call;
  const int lane = threadIdx.x;

  Params<S>& params = *shared_memory<Params<S>>();
  if (lane == 0) params = params_of<S>(call, Op::k_count);
  __syncwarp();
  if (Op::has_lam && lane < Op::k_count * Op::k_count) {
    const int n = lane / Op::k_count, m = lane % Op::k_count;
    params.lam[n][m] = read_one<S>(call.lam, n, m);
  }

  double* sums = nullptr;
  if (Pass::backward && plan.partials) {
    sums = plan.partials + blockIdx.x * plan.sum_count;
    for (int64_t i = lane; i < plan.sum_count; i += kWarp) sums[i] = 0;
  }

  const int64_t step = int64_t{gridDim.x} * plan.tile_rows;
  for (int64_t row = int64_t{blockIdx.x} * plan.tile_rows; row < call.rows; row += step) {
    WarpTile<Pass, S>(plan, row).run(params, sums);
  }
}

// Where the gradient of k or of the scalar goes, if it is a sum over the rows.
inline double* summed(double* gradient, int64_t rows) { return rows > 1 ? nullptr : gradient; }

// From the blocks' sums, which hold the gradients of the op's params and then the bias's.
template <class Op>
void sum_param_gradients(const RowPlan& plan, int blocks, const Context& context) {
  const auto sum = [&](int start, int64_t rows, int64_t width, const Rows& total) {
    if (!total.data) return;
    sum_partials({.data = plan.partials + start,
                  .count = blocks,
                  .rows = rows,
                  .width = width,
                  .total = total,
                  .pitch = plan.sum_count},
                 context);
  };
  const RowCall& call = plan.call;
  sum(0, 1, Op::k_count, {summed(call.grad_k, call.rows_of_k), DType::float64});
  sum(Op::k_count, 1, 1, {summed(call.grad_scalar, call.rows_of_scalar), DType::float64});
  if (Op::has_lam) sum(Op::k_count, Op::k_count, Op::k_count, call.grad_lam);
  if (Op::has_bias) sum(Op::params, 1, call.width, call.grad_y);
}

template <class Op>
void run_row_op(const RowCall& call, const Context& context) {
  static_assert(!Op::has_z && !Op::has_time && Op::second != Second::vector,
                "WarpTile has no shelf for z or for a y without x ± y, and no time axis: "
                "take \"cuda\" out of this op's back ends in the op table");
  static_assert(Op::params <= kWarp, "WarpTile sums one parameter's gradient in each lane");
  const bool wants_sums = summed(call.grad_k, call.rows_of_k) ||
                          summed(call.grad_scalar, call.rows_of_scalar) || call.grad_lam.data ||
                          (Op::has_bias && call.grad_y.data);
  with_pass<Op>(call, [&]<class Pass, class S>() {
    RowPlan plan = plan_rows<Pass, S>(call);
    const Launcher<RowPlan> launch(context, row_kernel<Pass, S>, kWarp, plan.shared_bytes);
    const int64_t tiles = ceil_div<int64_t>(call.rows, plan.tile_rows);
    const int blocks = std::min<int64_t>(tiles, launch.resident_blocks());
    if (wants_sums) plan.partials = context.workspace<double>(blocks * plan.sum_count);
    launch(blocks, plan);
    if (wants_sums) sum_param_gradients<Op>(plan, blocks, context);
  });
}

}  // namespace fmgnn::gpu
