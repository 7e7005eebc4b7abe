// Any row op, forward or backward: one pass over the rows, a block at a time.
#pragma once

#include "cpu/lane_block.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {

template <class Op, class S>
Params<S> params_with_lam(const RowCall& call) {
  Params<S> params = params_of<Op, S>(call);
  for (int n = 0; Op::has_lam && n < Op::k_count; ++n) {
    S row[kMaxManifolds + kLanes<S>];
    read_row(call.lam, n, 0, Op::k_count, row);
    for (int m = 0; m < Op::k_count; ++m) params.lam[n][m] = row[m];
  }
  return params;
}

template <class Op>
void write_param_gradients(const RowCall& call, const TaskSums<double>& sums) {
  constexpr int count = Op::k_count;
  if (call.grad_k) sums.total(0, count, call.grad_k);
  for (int n = 0; Op::has_lam && call.grad_lam.data && n < count; ++n) {
    double row[kMaxManifolds + kLanes<double>] = {};
    sums.total(count + n * count, count, row);
    write_row(call.grad_lam, n, 0, count, row);
  }
}

template <class Pass, class S>
void run_pass(const RowCall& call, int threads) {
  using Op = typename Pass::Op;
  constexpr bool backward = Pass::backward, has_y = Op::second != Second::none;
  constexpr bool has_bias = Op::has_bias, has_grad = backward && Op::outputs > 0;
  const int64_t width = call.width;
  const Params<S> params = params_with_lam<Op, S>(call);
  const Split split(call.rows, Pass::sources * (width + 16));
  const TaskSums<double> param_sums(split.tasks, backward ? Op::params : 0);
  const TaskSums<S> bias_sums(split.tasks, backward && has_bias ? width : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> x(call.x, Op::from_x, width), y(call.y, has_y, width);
    Stage<S> grad(call.grad, has_grad * Op::outputs, width);
    Stage<S> to_x(backward ? call.grad_x : call.out, backward ? Op::from_x : Op::outputs, width);
    Stage<S> to_y(call.grad_y, backward && has_y && !has_bias, width);
    Stage<S> z(call.z, Op::has_z, width), to_z(call.grad_z, backward && Op::has_z, width);
    RowBlock<Pass, S> block(width);

    for (int64_t task; queue.next(task);) {
      Vec<S> d_params[Op::params] = {};
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        block.x = x.read(first, count);
        if (has_y) block.y = y.read(first, count);
        if (Op::has_z) block.z = z.read(first, count);
        if (has_grad) block.grad = grad.read(first, count);
        if (backward && !has_grad) block.state.number = read_column<S>(call.grad, first, count);

        const int64_t next = first + count;
        Prefetcher ahead(x.range(next, call.rows),
                         has_grad ? grad.range(next, call.rows) : Prefetcher::Range{},
                         has_y && !has_bias ? y.range(next, call.rows) : Prefetcher::Range{});
        block.multiply(ahead);

        block.find_coefficients(params);

        if constexpr (Pass::targets == 0) {
          write_column(call.out, first, count, block.state.number);
        } else {
          const Block<S> second = has_bias ? Block<S>::strided(bias_sums.of(task), 0, count)
                                           : to_y.target(first, count);
          block.combine(to_x.target(first, count), second,
                        Op::has_z ? to_z.target(first, count) : second, ahead);
          to_x.flush(first, count);
          to_y.flush(first, count);
          if (Op::has_z) to_z.flush(first, count);
        }
        for (int i = 0; backward && i < Op::params; ++i) d_params[i] += block.d_param(i);
      });
      for (int i = 0; backward && i < Op::params; ++i) {
        param_sums.of(task)[i] = lane_sum(d_params[i]);
      }
    }
  });

  if constexpr (backward) {
    write_param_gradients<Op>(call, param_sums);
    if (has_bias && call.grad_y.data) bias_sums.write_totals(call.grad_y, 1, width);
  }
}

template <class Op>
void run_row_op(const RowCall& call, int threads) {
  with_pass<Op>(call, [&]<class Pass, class S>() { run_pass<Pass, S>(call, threads); });
}

}  // namespace fmgnn::FMGNN_TARGET
