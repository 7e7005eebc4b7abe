// Row ops on chosen pairs of rows, in gathered blocks. Backward finds each pair's three
// coefficients, then lets every node collect its own pairs, so that nothing is scattered.
#include "generated/calls/pair_sqdist.h"

#include <memory>

#include "cpu/huge_pages.h"
#include "cpu/lane_block.h"
#include "cpu/parallel.h"
#include "generated/calls/pair_logmap.h"
#include "math/point_ops.h"
#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<double>;
using Gram = Dist::Gram<V>;  // of x[u], x[v] and their difference
using Gradient = Distance<V, V>::Gradient;
constexpr int kAhead = 12;  // ends, whose partners' rows are being fetched

// One end of a pair. It adds `of_difference` (x - x_partner) + `of_self` x to its node's gradient.
struct End {
  int64_t partner;
  double of_difference, of_self;
};

// The pairs' ends, grouped by node with a counting sort, so that a node reads its own in order.
class EndsByNode {
 public:
  EndsByNode(const int64_t* nodes, int64_t count, int64_t rows)
      : offsets_(rows + 2), places_(new int64_t[count]), ends_(new End[count]) {
    advise_huge_pages(places_.get(), count * sizeof(int64_t));
    advise_huge_pages(ends_.get(), count * sizeof(End));
    for (int64_t end = 0; end < count; ++end) ++offsets_[nodes[end] + 2];
    for (int64_t node = 2; node < rows + 2; ++node) offsets_[node] += offsets_[node - 1];
    for (int64_t end = 0; end < count; ++end) places_[end] = offsets_[nodes[end] + 1]++;
  }

  End& at(int64_t position_in_pairs) const { return ends_[places_[position_in_pairs]]; }
  const End* of(int64_t node) const { return ends_.get() + offsets_[node]; }

 private:
  Buffer<int64_t> offsets_;
  std::unique_ptr<int64_t[]> places_;
  std::unique_ptr<End[]> ends_;
};

// The pairs of a block in one row of a result, or of its gradient.
struct Slice {
  int64_t first;
  int count;

  static Rows row_of(const Rows& rows, int64_t row) {
    return {static_cast<char*>(rows.data) + row * rows.stride * element_size(rows.dtype),
            rows.dtype, 1};
  }
  V read(const Rows& rows) const { return read_column<double>(rows, first, count); }
  void write(const Rows& rows, V values) const { write_column(rows, first, count, values); }
};

struct SquaredDistance {
  static void forward(const Gram& gram, const Params<V>& params, const Rows& out, Slice at) {
    const V d = Dist::of(gram, params).value();
    at.write(out, d * d);
  }

  static Gradient backward(const Gram& gram, const Params<V>& params, const Rows& grad, Slice at) {
    const Distance<V, V> distance = Dist::of(gram, params);
    return distance.back(2 * distance.value() * at.read(grad));
  }
};

// The factors of x[u] and x[v] in the logarithm of x[v] at x[u].
struct LogFactors {
  using Op = RowOpOf<stereographic::Logmap>;

  static void forward(const Gram& gram, const Params<V>& params, const Rows& out, Slice at) {
    Op::Out<V> of;
    Op::forward(gram, params, of);
    at.write(at.row_of(out, 0), of[0][0] + of[0][2]);
    at.write(at.row_of(out, 1), of[0][1] - of[0][2]);
  }

  static Gradient backward(const Gram& gram, const Params<V>& params, const Rows& grad, Slice at) {
    const V of_u = at.read(at.row_of(grad, 0)), of_v = at.read(at.row_of(grad, 1));
    const Op::Out<V> d_out = {{of_u, of_v, of_u - of_v}};
    Op::Out<V> unused;
    Gram d = {};
    V d_k{};
    Op::backward(gram, params, d_out, unused, d, &d_k);
    const V half = 0.5 * (d[0][1] + d[1][0]);  // 2 <x, y> = ‖x‖² + ‖y‖² - ‖x - y‖²
    return {d[0][0] + half, d[1][1] + half, d[2][2] - half, d_k};
  }
};

// Writes the result or, in backward, any `ends`. The gradient in k is summed here, since it belongs
// to no node.
template <class Function, class Call>
void measure_pairs(const Call& call, int threads, const EndsByNode* ends) {
  const Params<V> params = make_params<V>(call.k, 1, call.x.dtype);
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
          if (ends)
            __builtin_prefetch(&ends->at(i), 1), __builtin_prefetch(&ends->at(call.count + i), 1);
        }
        Prefetcher nothing;
        block.multiply(nothing);
        const Gram& gram = block.state.dots;
        if (!call.grad.data) return Function::forward(gram, params, call.out, {first, count});
        const Gradient by = Function::backward(gram, params, call.grad, {first, count});
        for (int r = 0; r < count; ++r) {
          *d_k.of(task) += by.k[r];
          if (!ends) continue;
          const int64_t i = first + r;
          ends->at(i) = {vs[i], 2 * by.difference2[r], 2 * by.xx[r]};
          ends->at(call.count + i) = {us[i], 2 * by.difference2[r], 2 * by.yy[r]};
        }
      });
    }
  });
  if (call.grad_k) d_k.total(0, 1, call.grad_k);
}

// `E` is the type of x's elements. A vector of a node's sum stays in a register.
template <class E, class Call>
void collect_gradients(const Call& call, int threads, const EndsByNode& ends) {
  constexpr int lanes = kLanes<double>;
  const Split split(call.rows, call.width * (1 + 2 * call.count / call.rows));
  const int64_t width = call.width;
  const End* const past_all = ends.of(call.rows);
  const auto row = [x = static_cast<const E*>(call.x.data), stride = call.x.stride](int64_t node) {
    return x + node * stride;
  };
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Buffer<double> sums(padded<double>(width));
    const auto collect = [&](int64_t node) {
      const End *const first = ends.of(node), *const last = ends.of(node + 1);
      for (const End* end = first; end < last && past_all - end > kAhead; ++end) {
        prefetch(row(end[kAhead].partner), width * sizeof(E));
      }
      for (int64_t c = 0; c < width; c += lanes) {
        const int count = int(smaller(lanes, width - c));
        const V own = load<double>(row(node) + c, count);
        V sum{};
        for (const End* end = first; end < last; ++end) {
          const V other = load<double>(row(end->partner) + c, count);
          sum += end->of_difference * (own - other) + end->of_self * own;
        }
        store(sums + c, sum);
      }
      write_row<double>(call.grad_x, node, 0, width, sums);
    };
    for (int64_t task; queue.next(task);) {
      split.for_blocks<double>(task, [&](int64_t first, int count) {
        for (int r = 0; r < count; ++r) collect(first + r);
      });
    }
  });
}

template <class Function, class Call>
void of_pairs(const Call& call, int threads) {
  if (!call.grad_x.data) return measure_pairs<Function>(call, threads, nullptr);
  const EndsByNode ends(call.pairs, 2 * call.count, call.rows);
  measure_pairs<Function>(call, threads, &ends);
  with_element(call.x.dtype, [&]<class E>() { collect_gradients<E>(call, threads, ends); });
}

}  // namespace

void pair_sqdist(const PairSqdistCall& call, int threads) {
  of_pairs<SquaredDistance>(call, threads);
}

void pair_logmap(const PairLogmapCall& call, int threads) { of_pairs<LogFactors>(call, threads); }

}  // namespace fmgnn::FMGNN_TARGET
