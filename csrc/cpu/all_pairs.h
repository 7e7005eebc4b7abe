// A pair function of all pairs of a row of x and a row of y, batch by batch, forward and backward.
// A task is a run of rows of x.
#pragma once

#include "cpu/pair_tile.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {

template <template <class> class Function, class S, class Call>
void all_pairs_in(const Call& call, int threads) {
  const int64_t width = call.width, columns = call.columns, pitch = padded<S>(width);
  const bool backward = call.grad.data;
  const int64_t y_size = call.grad_y.data ? columns * pitch : 0;
  const int64_t max_tasks = ceil_div(max_tasks_keeping(y_size * sizeof(S)), call.batches);
  const Split split(call.rows, columns * (width + 16) / 64, max_tasks);
  const int64_t tasks = call.batches * split.tasks;
  const TaskSums<S> y_sums(tasks, y_size);
  const TaskSums<double> k_sums(tasks, call.grad_k ? 1 : 0);

  in_parallel(threads, tasks, [&](TaskQueue& queue) {
    Stage<S> x(call.x, 1, width), grad_x(call.grad_x, backward, width);
    Stage<S> values(backward ? call.grad : call.out, 1, columns);
    PairTile<Function, S> tile(columns, width, call.k);
    int64_t packed_batch = -1;

    for (int64_t task; queue.next(task);) {
      const int64_t batch = task / split.tasks;
      if (batch != packed_batch) {
        for (int64_t j = 0; j < columns; ++j) {
          read_row<S>(call.y, batch * columns + j, 0, width, tile.y.rows + j * pitch);
        }
        tile.pack();
        packed_batch = batch;
      }
      S* const d_y = y_size ? y_sums.of(task) : nullptr;
      double* const d_k = call.grad_k ? k_sums.of(task) : nullptr;
      split.for_blocks<S>(task % split.tasks, [&](int64_t first, int count) {
        first += batch * call.rows;
        const int64_t total = call.batches * call.rows;
        Prefetcher ahead(x.range(first + count, total), values.range(first, total),
                         grad_x.range(first, total));
        tile.multiply(x.read(first, count), ahead);
        if (backward) {
          tile.backward(values.read(first, count), grad_x.target(first, count), d_y, d_k, ahead);
          grad_x.flush(first, count);
        } else {
          tile.write_values(values.target(first, count));
          values.flush(first, count);
        }
      });
      if (backward) tile.finish_task(d_y, d_k);
    }
  });

  if (call.grad_k) k_sums.total(0, 1, call.grad_k);
  if (!y_size) return;
  const Split rows_of_y(call.batches * columns, split.tasks * width);
  in_parallel(threads, rows_of_y.tasks, [&](TaskQueue& queue) {
    Buffer<double> total(pitch);
    for (int64_t task; queue.next(task);) {
      rows_of_y.for_blocks<S>(task, [&](int64_t first, int count) {
        for (int64_t row = first; row < first + count; ++row) {
          y_sums.total(row % columns * pitch, width, total, row / columns * split.tasks,
                       split.tasks);
          write_row<double>(call.grad_y, row, 0, width, total);
        }
      });
    }
  });
}

// `call` has the fields of a CdistCall.
template <template <class> class Function, class Call>
void all_pairs(const Call& call, int threads) {
  if (call.x.dtype == DType::float64) return all_pairs_in<Function, double>(call, threads);
  all_pairs_in<Function, float>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
