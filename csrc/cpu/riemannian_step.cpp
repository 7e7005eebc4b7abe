// An optimiser's step, in place, on all rows or on the distinct ones that `indices` names.
#include "math/riemannian_step.h"

#include "cpu/lane_block.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<double>;
constexpr int kRows = kLanes<double>;

// Replaces one number of each row by `update(numbers)`, and returns the new ones.
template <class Update>
V update_column(const Rows& column, const int64_t* rows, int count, Update update) {
  V numbers{};
  with_element(column.dtype, [&]<class E>() {
    E *const data = static_cast<E*>(column.data), gathered[kRows] = {};
    for (int r = 0; r < count; ++r) gathered[r] = data[rows[r] * column.stride];
    numbers = update(load<double>(gathered));
    store(gathered, numbers);
    for (int r = 0; r < count; ++r) data[rows[r] * column.stride] = gathered[r];
  });
  return numbers;
}

template <class Steps>
void run(const RiemannianStepCall& call, int threads) {
  using Pass = RiemannianStep<Steps>;
  Params<V> params = make_params<V>(call.k, 1, call.x.dtype);
  params.options = {.project = true, .to_tangent = true};
  const StepRates rates = *call.rates;
  const int64_t width = call.width, pitch = padded<double>(width);
  const auto row_of = [&](int64_t i) { return call.indices ? call.indices[i] : i; };

  const Split split(call.count, 8 * width);
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<double> x(call.x, 1, width), momentum(call.momentum, 1, width);
    Stage<double> gradient(call.gradient, 1, width);
    Buffer<double> results(2 * kRows * pitch);
    const Block<double> new_x = Block<double>::strided(results, pitch, kRows);
    const Block<double> new_momentum = new_x.shifted(kRows * pitch);
    RowBlock<Pass, double> block(width);

    const auto run_block = [&](int64_t first, int count) {
      int64_t rows[kRows];
      for (int r = 0; r < count; ++r) {
        rows[r] = row_of(first + r);
        if (const int64_t ahead = first + r + 2 * kRows; call.indices && ahead < call.count) {
          x.prefetch_row(row_of(ahead));
          if (call.momentum.data) momentum.prefetch_row(row_of(ahead));
        }
      }
      block.x = x.gather(rows, count);
      block.z = gradient.read(first, count);
      // With no momentum its decay is 0, so any vector of the row can stand in for it.
      block.y = call.momentum.data ? momentum.gather(rows, count) : block.z;
      Prefetcher ahead(gradient.range(first + kRows, call.count));
      if (!call.indices) {
        ahead = {gradient.range(first + kRows, call.count), x.range(first + kRows, call.count),
                 momentum.range(first + kRows, call.count)};
      }
      block.multiply(ahead);

      const auto step_size = [&](V square) {
        if (!call.mean_square.data) return splat<V>(rates.step_size);
        V mean = update_column(call.mean_square, rows, count, [&](V old) {
          return rates.square_decay * old + (1 - rates.square_decay) * square;
        });
        if (call.max_square.data) {
          mean = update_column(call.max_square, rows, count,
                               [&](V old) { return select(mean < old, old, mean); });
        }
        return rates.step_size / (root(mean * rates.square_correction) + rates.eps);
      };
      Pass::coefficients(params, rates, call.nesterov, step_size, block.state);

      block.combine(new_x, new_momentum, new_momentum, ahead);
      for (int r = 0; r < count; ++r) {
        write_row(call.x, rows[r], 0, width, new_x.row[r]);
        if (call.momentum.data) write_row(call.momentum, rows[r], 0, width, new_momentum.row[r]);
      }
    };
    for (int64_t task; queue.next(task);) split.for_blocks<double>(task, run_block);
  });
}

}  // namespace

void riemannian_step(const RiemannianStepCall& call, int threads) {
  if (call.manifold == Manifold::lorentz) return run<LorentzSteps>(call, threads);
  run<StereographicSteps>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
