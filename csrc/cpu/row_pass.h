// Any row op, forward or backward: one pass over the rows, a block at a time.
#pragma once

#include "cpu/parallel.h"
#include "cpu/row_block.h"

namespace fmgnn::FMGNN_TARGET {

// `call` is a RowCall or a MethodCall.
template <class Pass, class Call, class S>
void run_pass(const Call& call, const Params<S>& params, int threads) {
  using Op = typename Pass::Op;
  constexpr bool backward = Pass::backward, has_y = Op::second != Second::none;
  constexpr bool has_bias = Op::second == Second::bias, has_grad = backward && Op::outputs > 0;
  const int64_t width = call.width;
  Rows third, grad_third;
  if constexpr (Op::third) third = call.z, grad_third = call.grad_z;
  const Split split(call.rows, Pass::sources * (width + 16));
  const TaskSums<double> param_sums(split.tasks, backward ? Op::params : 0);
  const TaskSums<S> bias_sums(split.tasks, backward && has_bias ? width : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> x(call.x, Op::from_x, width), y(call.y, has_y, width);
    Stage<S> grad(call.grad, has_grad * Op::outputs, width);
    Stage<S> to_x(backward ? call.grad_x : call.out, backward ? Op::from_x : Op::outputs, width);
    Stage<S> to_y(call.grad_y, backward && has_y && !has_bias, width);
    Stage<S> z(third, Op::third, width), to_z(grad_third, backward && Op::third, width);
    RowBlock<Pass, S> block(width);

    for (int64_t task; queue.next(task);) {
      Vec<S> d_params[Op::params] = {};
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        block.x = x.read(first, count);
        if (has_y) block.y = y.read(first, count);
        if (Op::third) block.z = z.read(first, count);
        if (has_grad) block.grad = grad.read(first, count);
        if (backward && !has_grad) block.state.number = read_column<S>(call.grad, first, count);

        const int64_t next = first + count;
        Prefetcher ahead(x.range(next, call.rows),
                         has_grad ? grad.range(next, call.rows) : Prefetcher::Range{},
                         has_y && !has_bias ? y.range(next, call.rows) : Prefetcher::Range{});
        block.multiply(ahead);

        block.weigh(params);

        if constexpr (Pass::targets == 0) {
          write_column(call.out, first, count, block.state.number);
        } else {
          const Block<S> second = has_bias ? Block<S>::strided(bias_sums.of(task), 0, count)
                                           : to_y.target(first, count);
          block.combine(to_x.target(first, count), second,
                        Op::third ? to_z.target(first, count) : second, ahead);
          to_x.flush(first, count);
          to_y.flush(first, count);
          if (Op::third) to_z.flush(first, count);
        }
        for (int i = 0; backward && i < Op::params; ++i) d_params[i] += block.d_param(i);
      });
      for (int i = 0; backward && i < Op::params; ++i) {
        param_sums.of(task)[i] = lane_sum(d_params[i]);
      }
    }
  });

  if (!call.sums) return;
  param_sums.total(0, Op::params, call.sums);
  if (has_bias) bias_sums.total(0, width, call.sums + Op::params);
}

}  // namespace fmgnn::FMGNN_TARGET
