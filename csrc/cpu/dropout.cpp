// x times the mask, which the copies in a row share. Backward does the same to the gradient.
// Tasks are runs of the mask's positions, so one long row is shared among the threads too.
#include "cpu/dropout.h"

#include "cpu/parallel.h"
#include "generated/calls/dropout.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class E>
void run(const DropoutCall& call, const Rows& from, const Rows& to, int threads) {
  using S = std::conditional_t<std::is_same_v<E, double>, double, float>;
  const int64_t entries = call.entries, copies = call.copies;
  const Split split(call.rows * entries, copies);
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    const DropoutMask<S> mask(call.seed, call.rate);
    const auto apply = [&](int64_t row, int64_t column,
                           int64_t count) __attribute__((always_inline)) {
      const Vec<S> factors = mask.factors(row * entries + column);
      const E* x = static_cast<const E*>(from.data) + row * from.stride + column;
      E* out = static_cast<E*>(to.data) + row * to.stride + column;
      for (int64_t at = 0; at < copies * entries; at += entries) {
        store(out + at, factors * load<S>(x + at, count), count);
      }
    };
    for (int64_t task; queue.next(task);) {
      const int64_t first = task * split.rows_per_task;
      const int64_t end = smaller(split.rows, first + split.rows_per_task);
      for (int64_t row = first / entries; row * entries < end; ++row) {
        const int64_t stop = smaller(entries, end - row * entries);
        int64_t column = larger(0, first - row * entries);
        for (; column + kLanes<S> <= stop; column += kLanes<S>) apply(row, column, kLanes<S>);
        if (column < stop) apply(row, column, stop - column);
      }
    }
  });
}

}  // namespace

void dropout(const DropoutCall& call, int threads) {
  const Rows& from = call.grad.data ? call.grad : call.x;
  const Rows& to = call.grad.data ? call.grad_x : call.out;
  if (to.data) with_element(from.dtype, [&]<class E>() { run<E>(call, from, to, threads); });
}

}  // namespace fmgnn::FMGNN_TARGET
