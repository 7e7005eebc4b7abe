// The reduction that keeps everything: a pair function of all pairs of a row of x and a row of y,
// batch by batch, forward and backward. A task is a run of rows of x, and all of y is one chunk.
#pragma once

#include "cpu/pair_sweep.h"

namespace fmgnn::FMGNN_TARGET {

// The shares of this many rows in y's gradient are summed apart, which bounds the rounding error.
inline constexpr int64_t kRunRows = 256;

template <class S>
class Store : public Reduction {
 public:
  template <class Call>
  explicit Store(const Call& call) : out_(call.out, 1, call.columns) {}

  Prefetcher::Range reads_or_writes(Span rows) const { return out_.range(rows.first, rows.end); }

  template <class Sweep>
  void take(Sweep& sweep, Span rows, Span, Prefetcher&) {
    sweep.write_values(out_.target(rows.first, rows.size()));
    out_.flush(rows.first, rows.size());
  }

 private:
  Stage<S> out_;
};

template <class S>
class StoreBack : public Reduction {
 public:
  S* d_y = nullptr;  // the run's own sums, if they are wanted
  double* d_k = nullptr;

  template <class Call>
  explicit StoreBack(const Call& call)
      : grad_(call.grad, 1, call.columns), grad_x_(call.grad_x, 1, call.width) {}

  Prefetcher::Range reads_or_writes(Span rows) const { return grad_.range(rows.first, rows.end); }
  Prefetcher::Range also_writes(Span rows) const { return grad_x_.range(rows.first, rows.end); }

  template <class Sweep>
  void take(Sweep& sweep, Span rows, Span, Prefetcher& ahead) {
    const int count = rows.size();
    sweep.tile().backward(grad_.read(rows.first, count), grad_x_.target(rows.first, count), d_y,
                          d_k, ahead);
    grad_x_.flush(rows.first, count);
  }

  template <class Sweep>
  void finish_chunk(Sweep& sweep, Span) {
    sweep.tile().finish_task(d_y, d_k);
  }

 private:
  Stage<S> grad_, grad_x_;
};

template <template <class> class Function, class S, class Call>
void all_pairs_in(const Call& call, const PairInputs& inputs, int threads) {
  const int64_t width = call.width, columns = call.columns, pitch = padded<S>(width);
  const int64_t y_size = call.grad_y.data ? columns * pitch : 0;
  int64_t max_tasks = max_tasks_keeping(y_size * sizeof(S));
  // Fresh memory for a task's sums costs as much as a hundred of its rows.
  if (y_size) max_tasks = smaller(max_tasks, 8 + call.batches * call.rows / 512);
  const Split split(call.rows, columns * (width + 16) / 64, ceil_div(max_tasks, call.batches));
  const int64_t tasks = call.batches * split.tasks;
  const TaskSums<S> y_sums(tasks, y_size);
  const TaskSums<double> k_sums(tasks, call.grad_k ? 1 : 0);

  in_parallel(threads, tasks, [&](TaskQueue& queue) {
    PairSweep<Function, S> sweep(inputs, columns);
    const auto rows_of = [&](int64_t task) {
      const int64_t start = task / split.tasks * call.rows;
      return Span{start, start + call.rows}.part(task % split.tasks, split.rows_per_task);
    };
    const auto columns_of = [&](int64_t task) {
      return Span{0, call.batches * columns}.part(task / split.tasks, columns);
    };
    if (!call.grad.data) {
      Store<S> store(call);
      for (int64_t task; queue.next(task);) sweep.run(rows_of(task), columns_of(task), store);
      return;
    }
    StoreBack<S> back(call);
    Buffer<S> of_run(split.rows_per_task > kRunRows ? y_size : 0);
    for (int64_t task; queue.next(task);) {
      S* const d_y = y_size ? y_sums.of(task) : nullptr;
      back.d_k = call.grad_k ? k_sums.of(task) : nullptr;
      const Span rows = rows_of(task);
      for (int64_t run = 0; run * kRunRows < rows.size(); ++run) {
        back.d_y = run ? of_run : d_y;
        sweep.run(rows.part(run, kRunRows), columns_of(task), back);
        if (!run) continue;
        for (int64_t c = 0; c < y_size; c += kLanes<S>) add_to(d_y + c, load<S>(of_run + c));
        of_run.clear();
      }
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
void all_pairs(const Call& call, int threads, const Rows& bias = {}) {
  const PairInputs inputs{call.x, call.y, bias, call.k, call.width};
  if (needs_double<Function>(inputs, call.rows, call.columns)) {
    return all_pairs_in<Function, double>(call, inputs, threads);
  }
  all_pairs_in<Function, float>(call, inputs, threads);
}

// The same with a second form of the function, for tiles in float. It is taken if it spares them
// most of the pairs that they would redo.
template <template <class> class Function, template <class> class ForCrowds, class Call>
void all_pairs(const Call& call, int threads) {
  const PairInputs inputs{call.x, call.y, {}, call.k, call.width};
  if (call.x.dtype == DType::float64) return all_pairs_in<Function, double>(call, inputs, threads);
  const double unfit = unfit_share<Function>(inputs, call.rows, call.columns);
  if (unfit > kMostUnfit / 8 &&
      unfit_share<ForCrowds>(inputs, call.rows, call.columns) < std::min(unfit / 4, kMostUnfit)) {
    return all_pairs_in<ForCrowds, float>(call, inputs, threads);
  }
  if (unfit > kMostUnfit) return all_pairs_in<Function, double>(call, inputs, threads);
  all_pairs_in<Function, float>(call, inputs, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
