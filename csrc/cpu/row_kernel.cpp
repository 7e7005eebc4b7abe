// One pass over the rows, a block at a time, for every row op.
#include "cpu/row_kernel.h"

#include "cpu/fusion_weights.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class S>
Params<S> read_params(const PassShape& pass, const RowCall& call) {
  Params<S> params = params_of<S>(call, pass.k_count);
  if (pass.has_lam) read_fusion_weights(call.lam, pass.k_count, params);
  return params;
}

// Sets the numbers of all the groups that a block can have, so that none is left from another.
void read_row_params(const RowCall& call, int64_t first, int count, int groups,
                     Params<Vec<double>>* params) {
  const int64_t end = first + count;
  for (int g = 0; g < groups; ++g, first += kLanes<double>) {
    if (call.rows_of_k > 1) set_curvature(params[g], numbers_of_rows(call.k, first, end));
    if (call.rows_of_scalar > 1) {
      params[g].scalar = finite_or_nan(numbers_of_rows(call.scalar, first, end));
    }
  }
}

void write_row_gradients(const RowCall& call, int64_t first, int count,
                         const Vec<double> (*of_groups)[2]) {
  for (int top = 0; top < count; top += kLanes<double>, ++of_groups) {
    const auto& [d_k, d_scalar] = *of_groups;
    const int rows = smaller(kLanes<double>, count - top);
    if (call.grad_k && call.rows_of_k > 1) store(call.grad_k + first + top, d_k, rows);
    if (call.grad_scalar && call.rows_of_scalar > 1) {
      store(call.grad_scalar + first + top, d_scalar, rows);
    }
  }
}

// Those that all rows share.
void write_param_gradients(const RowCall& call, int k_count, const TaskSums<double>& sums) {
  if (call.grad_k && call.rows_of_k <= 1) sums.total(0, k_count, call.grad_k);
  if (call.grad_scalar && call.rows_of_scalar <= 1) sums.total(k_count, 1, call.grad_scalar);
  write_fusion_weight_gradients(call.grad_lam, k_count, sums);
}

}  // namespace

template <template <class> class Staging, class S, class E>
void run_pass(const PassShape& pass, RunBlock<S, E> run_block, const RowCall& call, int threads) {
  constexpr bool in_columns = std::is_same_v<Staging<E>, ColumnStage<E>>;
  const bool backward = call.grad.data, gives_numbers = pass.outputs == 0;
  const bool has_grad = backward && !gives_numbers, sums_bias = backward && pass.has_bias;
  const bool writes_y = backward && pass.has_y, writes_z = backward && pass.has_z;
  const int64_t width = call.width;
  const int param_count = backward ? pass.params : 0;
  const Params<S> params = read_params<S>(pass, call);
  const Split split(call.rows, pass.sources * (width + 16));
  const TaskSums<double> param_sums(split.tasks, param_count);
  const bool sums_z = sums_bias && pass.has_z;
  const TaskSums<E> y_sums(split.tasks, sums_bias * width), z_sums(split.tasks, sums_z * width);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Staging<E> x(call.x, pass.from_x * width), y(call.y, pass.has_y * width);
    Staging<E> z(call.z, pass.has_z * width), grad(call.grad, has_grad * pass.outputs * width);
    Staging<E> to_x(backward ? call.grad_x : call.out,
                    (backward ? pass.from_x : pass.outputs) * width);
    Staging<E> to_y(call.grad_y, writes_y * width), to_z(call.grad_z, writes_z * width);
    BlockWork<S, E> work;
    work.width = width, work.params = params;
    work.rows_differ = call.rows_of_k > 1 || call.rows_of_scalar > 1;
    const int groups = work.rows_differ ? Staging<E>::kRows / kLanes<S> : 1;
    for (int g = 0; pass.numbers_by_row && g < groups; ++g) {
      work.row_params[g] = params_of<Vec<double>>(call, 1);
    }

    for (int64_t task; queue.next(task);) {
      for (int i = 0; i < param_count; ++i) work.d_params[i] = Vec<S>{};
      split.for_blocks<E, Staging<E>::kRows>(task, [&](int64_t first, int count) {
        const auto for_numbers = [&](auto run) {
          for (int top = 0; top < count; top += kLanes<S>) {
            run(work.numbers[top / kLanes<S>], first + top, smaller(kLanes<S>, count - top));
          }
        };
        work.count = count;
        if (work.rows_differ) read_row_params(call, first, count, groups, work.row_params);
        work.x = x.read(first, count);
        if (pass.has_y) work.y = y.read(first, count);
        if (pass.has_z) work.z = z.read(first, count);
        if (has_grad) work.grad = grad.read(first, count);
        if (backward && gives_numbers) {
          for_numbers([&](auto& v, int64_t row, int n) { v = read_column<S>(call.grad, row, n); });
        }
        if (!backward && gives_numbers) {
          run_block(work);
          return for_numbers(
              [&](auto v, int64_t row, int n) { write_column(call.out, row, n, v); });
        }
        work.to_x = to_x.target(first, count);
        if (writes_y) work.to_y = to_y.target(first, count);
        if (sums_bias && !in_columns) work.to_y = {y_sums.of(task), 0};
        if (writes_z) work.to_z = to_z.target(first, count);
        if (sums_z && !in_columns) work.to_z = {z_sums.of(task), 0};
        run_block(work);
        if (backward && work.rows_differ) {
          write_row_gradients(call, first, count, work.d_row_params);
        }
        to_x.flush(first, count);
        if (writes_y && !sums_bias) to_y.flush(first, count);
        if (writes_z && !sums_z) to_z.flush(first, count);
      });
      if constexpr (in_columns) {
        if (sums_bias) to_y.move_sums_to(y_sums.of(task));
        if (sums_z) to_z.move_sums_to(z_sums.of(task));
      }
      for (int i = 0; i < param_count; ++i) param_sums.of(task)[i] = lane_sum(work.d_params[i]);
    }
  });

  if (backward) write_param_gradients(call, pass.k_count, param_sums);
  if (sums_bias && call.grad_y.data) y_sums.write_totals(call.grad_y, 1, width);
  if (sums_z && call.grad_z.data) z_sums.write_totals(call.grad_z, 1, width);
}

#define FMGNN_RUN_PASS(Staging, S, E) \
  template void run_pass<Staging, S, E>(const PassShape&, RunBlock<S, E>, const RowCall&, int);
FMGNN_RUN_PASS(RowStage, float, float)
FMGNN_RUN_PASS(RowStage, double, double)
FMGNN_RUN_PASS(RowStage, double, float)
FMGNN_RUN_PASS(ColumnStage, float, float)
FMGNN_RUN_PASS(ColumnStage, double, double)

}  // namespace fmgnn::FMGNN_TARGET
