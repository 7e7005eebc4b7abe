// The sparse product on CSR. A node's sum stays in registers while its neighbours' rows, fetched a
// few edges ahead, stream past. A node with no edges gets zeros.
#include <memory>

#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

constexpr int64_t kRunEdges = 256;  // a hub's runs are summed apart, and then added in double
constexpr int64_t kPrefetchBytes = 4096;

// With `out`: out[i] = Σ weights[e] x[neighbors[e]] over offsets[i] <= e < offsets[i + 1].
// With `start` too, it is (1 - self_weight) times that sum, plus self_weight start[i].
// With `grad`: grad_weights[e] = <grad[i], x[neighbors[e]]>.
struct SparseProduct {
  int64_t rows, width;
  const int64_t* offsets;
  const int32_t* neighbors;
  const void* weights;
  void* grad_weights;
  Rows x, out, grad, start;
  double self_weight;
};

template <class E>
struct Gather {
  using S = std::conditional_t<std::is_same_v<E, double>, double, float>;
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;

  const E* x;
  int64_t stride, width, last_edge, lead;
  const int32_t* neighbors;
  const S* weights;
  S* grad_weights;

  explicit Gather(const SparseProduct& call)
      : x(static_cast<const E*>(call.x.data)),
        stride(call.x.stride),
        width(call.width),
        last_edge(call.offsets[call.rows] - 1),
        lead(smaller(16, ceil_div(kPrefetchBytes, width * sizeof(E)))),
        neighbors(call.neighbors),
        weights(static_cast<const S*>(call.weights)),
        grad_weights(static_cast<S*>(call.grad_weights)) {}

  FMGNN_INLINE const E* row_of(int64_t edge) const { return x + neighbors[edge] * stride; }
  FMGNN_INLINE const E* row_ahead_of(int64_t edge) const {
    return row_of(smaller(edge + lead, last_edge));
  }

  // `Vectors` vectors of the result from `column`.
  template <int Vectors>
  FMGNN_INLINE void sum_strip(int64_t first, int64_t end, int64_t column, S* to) const {
    V sums[Vectors] = {};
    for (int64_t edge = first; edge < end; ++edge) {
      const E *from = row_of(edge) + column, *ahead = row_ahead_of(edge) + column;
      const S weight = weights[edge];
      FMGNN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        if (v * lanes * sizeof(E) % kCacheLine == 0) __builtin_prefetch(ahead + v * lanes);
        sums[v] += weight * load<S>(from + v * lanes);
      }
    }
    FMGNN_UNROLL
    for (int v = 0; v < Vectors; ++v) store(to + column + v * lanes, sums[v]);
  }

  template <int... Vectors>
  FMGNN_INLINE void sum_run(int64_t first, int64_t end, S* to) const {
    int64_t column = 0;
    const auto strips = [&]<int N>() __attribute__((always_inline)) {
      for (; column + N * lanes <= width; column += N * lanes) {
        sum_strip<N>(first, end, column, to);
      }
    };
    (strips.template operator()<Vectors>(), ...);
    if (column == width) return;
    V rest{};
    for (int64_t edge = first; edge < end; ++edge) {
      __builtin_prefetch(row_ahead_of(edge) + width - 1);
      rest += weights[edge] * load<S>(row_of(edge) + column, width - column);
    }
    store(to + column, rest);
  }

  void sum(int64_t first, int64_t end, S* to) const {
    if (end - first > kRunEdges) return sum_hub(first, end, to);
    sum_run<12, 8, 4, 2, 1>(first, end, to);
  }

  __attribute__((noinline)) void sum_hub(int64_t first, int64_t end, S* to) const {
    const Buffer<double> total(padded<double>(width));
    for (; first < end; first += kRunEdges) {
      sum(first, smaller(end, first + kRunEdges), to);
      for (int64_t c = 0; c < width; c += kLanes<double>) add_to(total + c, load<double>(to + c));
    }
    for (int64_t c = 0; c < width; c += kLanes<double>) store(to + c, load<double>(total + c));
  }

  void differentiate(int64_t first, int64_t end, const S* grad) const {
    for (int64_t edge = first; edge < end; ++edge) {
      prefetch(row_ahead_of(edge), width * sizeof(E));
      const E* from = row_of(edge);
      V dot{};
      int64_t c = 0;
      for (; c + lanes <= width; c += lanes) dot += load<S>(grad + c) * load<S>(from + c);
      if (c < width) dot += load<S>(grad + c) * load<S>(from + c, width - c);
      grad_weights[edge] = S(lane_sum(dot));
    }
  }
};

// The first node at which nodes + edges reach `work`: tasks are then equally long, hubs or not.
int64_t node_at(const SparseProduct& call, int64_t work) {
  int64_t low = 0, high = call.rows;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    middle + call.offsets[middle] < work ? low = middle + 1 : high = middle;
  }
  return low;
}

template <class S>
void blend(S* sum, const S* start, int64_t width, double self_weight) {
  const S of_sum = S(1 - self_weight), of_start = S(self_weight);
  for (int64_t c = 0; c < width; c += kLanes<S>) {
    store(sum + c, of_sum * load<S>(sum + c) + of_start * load<S>(start + c));
  }
}

template <class E>
void run(const SparseProduct& call, int threads) {
  using S = typename Gather<E>::S;
  const bool backward = call.grad.data;
  const Split split(call.rows + call.offsets[call.rows], call.width);
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    const Gather<E> gather(call);
    Stage<S> stage(backward ? call.grad : call.out, 1, call.width);
    Stage<S> start(call.start, call.start.data ? 1 : 0, call.width);
    for (int64_t task; queue.next(task);) {
      const int64_t end = node_at(call, (task + 1) * split.rows_per_task);
      for (int64_t first = node_at(call, task * split.rows_per_task); first < end;) {
        const int count = int(smaller(kLanes<S>, end - first));
        const Block<S> block = backward ? stage.read(first, count) : stage.target(first, count);
        const Block<S> own = call.start.data ? start.read(first, count) : block;
        const int64_t* offsets = call.offsets + first;
        for (int r = 0; r < count; ++r) {
          if (backward) {
            gather.differentiate(offsets[r], offsets[r + 1], block.row[r]);
          } else {
            gather.sum(offsets[r], offsets[r + 1], block.row[r]);
            if (call.start.data) blend(block.row[r], own.row[r], call.width, call.self_weight);
          }
        }
        if (!backward) stage.flush(first, count);
        first += count;
      }
    }
  });
}

void multiply(const SparseProduct& product, int threads) {
  with_element(product.x.dtype, [&]<class E>() { run<E>(product, threads); });
}

// Rows of float32 or float64 between two hops. They are written before they are read.
class States {
 public:
  States(int64_t rows, int64_t width, DType dtype) : dtype_(dtype), width_(width) {
    const int64_t bytes = rows * width * element_size(dtype);
    size_t space = bytes + kCacheLine;
    memory_.reset(new char[space]);
    data_ = memory_.get();
    advise_huge_pages(std::align(kCacheLine, bytes, data_, space), bytes);
  }

  operator Rows() const { return {data_, dtype_, width_}; }

 private:
  DType dtype_;
  int64_t width_;
  std::unique_ptr<char[]> memory_;
  void* data_;
};

}  // namespace

// The result is a polynomial in the graph's matrix, applied to x. So backward is the same on the
// reversed graph, and needs none of the states.
void diffuse(const DiffuseCall& call, int threads) {
  const bool backward = call.grad.data;
  const Rows &start = backward ? call.grad : call.x, &last = backward ? call.grad_x : call.out;
  if (!last.data) return;
  SparseProduct hop{.rows = call.rows,
                    .width = call.features,
                    .offsets = backward ? call.out_offsets : call.offsets,
                    .neighbors = backward ? call.out_neighbors : call.neighbors,
                    .weights = backward ? call.out_weights : call.weights,
                    .x = start,
                    .start = call.self_weight ? start : Rows{},
                    .self_weight = call.self_weight};
  // The states alternate between two places. The result is one of them, unless it would round them.
  const bool rounds = element_size(start.dtype) == 2;
  const DType working = rounds ? DType::float32 : start.dtype;
  const States odd(call.hops > 1 ? call.rows : 0, call.features, working);
  const States even(call.hops > 2 && rounds ? call.rows : 0, call.features, working);
  for (int64_t left = call.hops - 1; left >= 0; --left, hop.x = hop.out) {
    hop.out = left % 2 ? Rows(odd) : left && rounds ? Rows(even) : last;
    multiply(hop, threads);
  }
}

void aggregate(const AggregateCall& call, int threads) {
  if (call.out.data || call.grad_weights) {
    multiply({.rows = call.rows,
              .width = call.features,
              .offsets = call.offsets,
              .neighbors = call.neighbors,
              .weights = call.weights,
              .grad_weights = call.grad_weights,
              .x = call.x,
              .out = call.out,
              .grad = call.grad},
             threads);
  }
  if (call.grad_x.data) {  // the forward pass, on the reversed graph
    multiply({.rows = call.sources,
              .width = call.features,
              .offsets = call.out_offsets,
              .neighbors = call.out_neighbors,
              .weights = call.out_weights,
              .x = call.grad,
              .out = call.grad_x},
             threads);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
