// A function of the distances of chosen pairs of rows: Dist on gathered blocks. Backward finds each
// pair's three coefficients, then lets every node collect its own pairs, so nothing is scattered.
#include "cpu/lane_block.h"
#include "cpu/parallel.h"
#include "math/homogeneous.h"
#include "math/point_ops.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<double>;
using D = Dual<V, 2>;  // with slopes in the distance and in k

// A pair (u, v) adds `of_difference` (x_u - x_v) + `of_self[0]` x_u to the gradient of x_u, and the
// mirror image to that of x_v.
struct Coefficients {
  double of_difference, of_self[2];
};

// Writes `function(distance, k)` or, in backward, the `coefficients`. The gradient in k is summed
// here, since it belongs to no node.
template <class Call, class Function>
void measure_pairs(const Call& call, int threads, Function function, Coefficients* coefficients) {
  const Params<double> params = make_params<double>(call.k, 1, call.x.dtype);
  const Split split(call.count, 3 * (call.width + 16));
  const TaskSums<double> d_k(split.tasks, 1);
  const int64_t *const us = call.pairs, *const vs = call.pairs + call.count;

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<double> u(call.x, 1, call.width), v(call.x, 1, call.width);
    RowBlock<Forward<Dist>, double> block(call.width);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<double>(task, [&](int64_t first, int count) {
        block.x = u.gather(us + first, count);
        block.y = v.gather(vs + first, count);
        for (int64_t i = first + count; i < smaller(first + 2 * count, call.count); ++i) {
          u.prefetch_row(us[i]);
          v.prefetch_row(vs[i]);
        }
        Prefetcher nothing;
        block.multiply(nothing);
        const Distance<V> distance = Dist::of(block.state.dots, params);
        const D f =
            function(D::variable(distance.value(), 0), D::variable(splat<V>(params.k[0]), 1));
        if (!coefficients) return write_column(call.out, first, count, f.value);
        const V grad = read_column<double>(call.grad, first, count);
        const auto by = distance.back(grad * f.slopes[0]);
        for (int r = 0; r < count; ++r) {
          coefficients[first + r] = {2 * by.difference2[r], {2 * by.xx[r], 2 * by.yy[r]}};
          *d_k.of(task) += by.k[r] + grad[r] * f.slopes[1][r];
        }
      });
    }
  });
  if (call.grad_k) d_k.total(0, 1, call.grad_k);
}

template <class Call>
void collect_gradients(const Call& call, int threads, const Coefficients* coefficients) {
  // A counting sort of the pairs' ends, which are the positions in `pairs`, by node.
  const int64_t ends = 2 * call.count, pitch = padded<double>(call.width);
  Buffer<int64_t> offsets(call.rows + 2), sorted(ends);
  for (int64_t end = 0; end < ends; ++end) ++offsets[call.pairs[end] + 2];
  for (int64_t node = 2; node < call.rows + 2; ++node) offsets[node] += offsets[node - 1];
  for (int64_t end = 0; end < ends; ++end) sorted[offsets[call.pairs[end] + 1]++] = end;
  const auto partner = [&](int64_t end) {
    return call.pairs[end < call.count ? end + call.count : end - call.count];
  };

  const Split split(call.rows, call.width * (1 + ends / call.rows));
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Buffer<double> self(pitch), other(pitch), sum(pitch);
    const Stage<double> x(call.x, 1, call.width);
    const auto collect = [&](int64_t node) {
      read_row<double>(call.x, node, 0, call.width, self);
      sum.clear();
      for (int64_t i = offsets[node]; i < offsets[node + 1]; ++i) {
        x.prefetch_row(partner(sorted[smaller(i + 8, ends - 1)]));
        const bool second = sorted[i] >= call.count;
        const Coefficients& pair = coefficients[sorted[i] - second * call.count];
        const double of_difference = pair.of_difference, of_self = pair.of_self[second];
        read_row<double>(call.x, partner(sorted[i]), 0, call.width, other);
        for (int64_t c = 0; c < pitch; c += kLanes<double>) {
          const V own = load<double>(self + c);
          add_to(sum + c, of_difference * (own - load<double>(other + c)) + of_self * own);
        }
      }
      write_row<double>(call.grad_x, node, 0, call.width, sum);
    };
    for (int64_t task; queue.next(task);) {
      split.for_blocks<double>(task, [&](int64_t first, int count) {
        for (int r = 0; r < count; ++r) collect(first + r);
      });
    }
  });
}

template <class Call, class Function>
void of_pairs(const Call& call, int threads, Function function) {
  if (!call.grad.data) return measure_pairs(call, threads, function, nullptr);
  Buffer<Coefficients> coefficients(call.count);
  measure_pairs(call, threads, function, coefficients);
  if (call.grad_x.data) collect_gradients(call, threads, coefficients);
}

}  // namespace

void pair_sqdist(const PairSqdistCall& call, int threads) {
  of_pairs(call, threads, [](const D& distance, const D&) { return distance * distance; });
}

void pair_arc_ratio(const PairArcRatioCall& call, int threads) {
  of_pairs(call, threads, [ball = *call.k < 0](const D& distance, const D& k) {
    return homogeneous::arc_ratio(distance, k, ball);
  });
}

}  // namespace fmgnn::FMGNN_TARGET
