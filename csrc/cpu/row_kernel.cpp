// One pass over the rows, a block at a time, for every row op.
#include "cpu/row_kernel.h"

#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class S>
Params<S> read_params(const AnyPass<S>& pass, const RowCall& call) {
  Params<S> params = params_of<S>(call, pass.k_count);
  for (int n = 0; pass.has_lam && n < pass.k_count; ++n) {
    S row[kMaxManifolds + kLanes<S>];
    read_row(call.lam, n, 0, pass.k_count, row);
    for (int m = 0; m < pass.k_count; ++m) params.lam[n][m] = row[m];
  }
  return params;
}

void write_param_gradients(const RowCall& call, int k_count, const TaskSums<double>& sums) {
  if (call.grad_k) sums.total(0, k_count, call.grad_k);
  for (int n = 0; call.grad_lam.data && n < k_count; ++n) {
    double row[kMaxManifolds + kLanes<double>] = {};
    sums.total(k_count + n * k_count, k_count, row);
    write_row(call.grad_lam, n, 0, k_count, row);
  }
}

}  // namespace

template <class S>
void run_pass(const AnyPass<S>& pass, const RowCall& call, int threads) {
  const bool backward = call.grad.data, gives_numbers = pass.outputs == 0;
  const bool has_grad = backward && !gives_numbers, sums_bias = backward && pass.has_bias;
  const bool y_has_rows = pass.has_y && !pass.has_bias;
  const int64_t width = call.width;
  const int param_count = backward ? pass.params : 0;
  const Params<S> params = read_params(pass, call);
  const Split split(call.rows, pass.sources * (width + 16));
  const TaskSums<double> param_sums(split.tasks, param_count);
  const TaskSums<S> bias_sums(split.tasks, sums_bias ? width : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> x(call.x, pass.from_x, width), y(call.y, pass.has_y, width),
        z(call.z, pass.has_z, width);
    Stage<S> grad(call.grad, has_grad * pass.outputs, width);
    Stage<S> to_x(backward ? call.grad_x : call.out, backward ? pass.from_x : pass.outputs, width);
    Stage<S> to_y(call.grad_y, backward && y_has_rows, width);
    Stage<S> to_z(call.grad_z, backward && pass.has_z, width);
    BlockWork<S> work{.width = width, .params = params};

    for (int64_t task; queue.next(task);) {
      for (int i = 0; i < param_count; ++i) work.d_params[i] = Vec<S>{};
      // Flattened, since a call for each row would cost more than a narrow row's arithmetic.
      split.for_blocks<S>(task, [&](int64_t first, int count) __attribute__((flatten)) {
        work.x = x.read(first, count);
        if (pass.has_y) work.y = y.read(first, count);
        if (pass.has_z) work.z = z.read(first, count);
        if (has_grad) work.grad = grad.read(first, count);
        if (backward && gives_numbers) work.number = read_column<S>(call.grad, first, count);

        const int64_t next = first + count;
        work.next_x = x.range(next, call.rows);
        if (y_has_rows) work.next_y = y.range(next, call.rows);
        if (has_grad) work.next_grad = grad.range(next, call.rows);
        if (!backward && gives_numbers) {
          pass.run_block(work);
          return write_column(call.out, first, count, work.number);
        }
        work.to_x = to_x.target(first, count);
        if (sums_bias) work.to_y = Block<S>::strided(bias_sums.of(task), 0, count);
        if (backward && y_has_rows) work.to_y = to_y.target(first, count);
        if (backward && pass.has_z) work.to_z = to_z.target(first, count);
        pass.run_block(work);
        to_x.flush(first, count);
        if (backward && y_has_rows) to_y.flush(first, count);
        if (backward && pass.has_z) to_z.flush(first, count);
      });
      for (int i = 0; i < param_count; ++i) param_sums.of(task)[i] = lane_sum(work.d_params[i]);
    }
  });

  if (backward) write_param_gradients(call, pass.k_count, param_sums);
  if (sums_bias && call.grad_y.data) bias_sums.write_totals(call.grad_y, 1, width);
}

template void run_pass(const AnyPass<float>&, const RowCall&, int);
template void run_pass(const AnyPass<double>&, const RowCall&, int);

}  // namespace fmgnn::FMGNN_TARGET
