// The parts of a sparse product on CSR. A node's sum stays in registers while its neighbours' rows,
// fetched a few edges ahead, stream past. A node with no edges gets zeros.
#pragma once

#include <memory>

#include "cpu/huge_pages.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {

// Elements E are summed in this type, which is also that of the edges' weights.
template <class E>
using SumOf = std::conditional_t<std::is_same_v<E, double>, double, float>;

// A block of nodes, in which node r has the edges from offsets[r] to offsets[r + 1].
template <class S>
struct Neighborhoods {
  int count;
  int64_t nodes[2 * kLanes<S>];  // those of the next block follow, for prefetching
  const int64_t* offsets;
  const int32_t* neighbors;
  const S* weights;
  int64_t last_edge;
};

// Segment i has the edges from offsets[i] to offsets[i + 1]. They are those of row i or, if there
// is an `order`, of row order[i]. A good order keeps the neighbours' rows in the cache.
struct Csr {
  int64_t rows;
  const int64_t* offsets;
  const int32_t* neighbors;
  const void* weights;
  const int32_t* order;

  template <class Call>
  static Csr incoming(const Call& call) {
    return {call.rows, call.offsets, call.neighbors, call.weights, checked(call.order, call.rows)};
  }

  // The call's order is one of the targets, so it holds here only if they are the sources too.
  template <class Call>
  static Csr outgoing(const Call& call, int64_t sources) {
    const int32_t* const order = sources == call.rows ? checked(call.order, sources) : nullptr;
    return {sources, call.out_offsets, call.out_neighbors, call.out_weights, order};
  }

  // Nodes and edges both count as work, so that tasks are equally long, hubs or not.
  Split split(int64_t width) const { return Split(rows + offsets[rows], width); }

  // Calls `run(neighborhoods)` for each block of a task.
  template <class S, class Run>
  FMGNN_INLINE void for_blocks(const Split& split, int64_t task, Run run) const {
    Neighborhoods<S> block;
    block.neighbors = neighbors, block.weights = static_cast<const S*>(weights);
    block.last_edge = offsets[rows] - 1;
    const int64_t end = segment_at((task + 1) * split.rows_per_task);
    for (int64_t first = segment_at(task * split.rows_per_task); first < end; first += kLanes<S>) {
      block.count = int(smaller(kLanes<S>, end - first)), block.offsets = offsets + first;
      for (int r = 0; r < 2 * kLanes<S>; ++r) {
        const int64_t segment = smaller(first + r, rows - 1);
        block.nodes[r] = order ? order[segment] : segment;
      }
      run(block);
    }
  }

 private:
  // The first segment at which this much work is done.
  int64_t segment_at(int64_t work) const {
    int64_t low = 0, high = rows;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      middle + offsets[middle] < work ? low = middle + 1 : high = middle;
    }
    return low;
  }

  // A row that an order left out would never be written. Its indices are known to be in range.
  static const int32_t* checked(const int32_t* order, int64_t rows) {
    const Buffer<bool> seen(order ? rows : 0);
    for (int64_t i = 0; order && i < rows; ++i) {
      if (std::exchange(seen[order[i]], true)) {
        throw std::out_of_range("order must name each row once");
      }
    }
    return order;
  }
};

// The rows of x at the far ends of a block's edges.
template <class E>
struct NeighborRows {
  static constexpr int64_t kPrefetchBytes = 6144;

  const E* x;
  int64_t stride, last_edge, lead;
  const int32_t* neighbors;
  const SumOf<E>* weights;

  FMGNN_INLINE NeighborRows(const Rows& rows, int64_t width, const Neighborhoods<SumOf<E>>& block)
      : x(static_cast<const E*>(rows.data)),
        stride(rows.stride),
        last_edge(block.last_edge),
        lead(smaller(24, ceil_div(kPrefetchBytes, width * sizeof(E)))),
        neighbors(block.neighbors),
        weights(block.weights) {}

  FMGNN_INLINE int64_t node_ahead_of(int64_t edge) const {
    return neighbors[smaller(edge + lead, last_edge)];
  }
  FMGNN_INLINE const E* row_of(int64_t edge) const { return x + neighbors[edge] * stride; }
  FMGNN_INLINE const E* row_ahead_of(int64_t edge) const {
    return x + node_ahead_of(edge) * stride;
  }

  // Vector v of a strip. Where it starts a cache line, that of the row `ahead` is requested.
  static FMGNN_INLINE Vec<SumOf<E>> read(const E* strip, const E* ahead, int v) {
    const int at = v * kLanes<SumOf<E>>;
    if (at * sizeof(E) % kCacheLine == 0) __builtin_prefetch(ahead + at);
    return load<SumOf<E>>(strip + at);
  }
};

// Calls `sum_run(first, end, to)`, which writes `size` sums, for each node of a block. A hub's runs
// of edges are summed apart, and then added in double. `results` are prefetched unless null.
template <class S, class SumRun>
FMGNN_INLINE void sum_each_node(const Neighborhoods<S>& block, const Block<S>& to, int64_t size,
                                const Stage<S>* results, SumRun sum_run) {
  constexpr int64_t kRunEdges = 256, kNodesAhead = 2;
  const auto sum_hub = [&](int64_t first, int64_t end, S* row) __attribute__((noinline)) {
    const Buffer<double> total(padded<double>(size));
    for (; first < end; first += kRunEdges) {
      sum_run(first, smaller(end, first + kRunEdges), row);
      for (int64_t c = 0; c < size; c += kLanes<double>) add_to(total + c, load<double>(row + c));
    }
    for (int64_t c = 0; c < size; c += kLanes<double>) store(row + c, load<double>(total + c));
  };
  for (int r = 0; r < block.count; ++r) {
    if (results) results->prefetch_row(block.nodes[r + kNodesAhead]);
    const int64_t first = block.offsets[r], end = block.offsets[r + 1];
    end - first > kRunEdges ? sum_hub(first, end, to.row[r]) : sum_run(first, end, to.row[r]);
  }
}

// Calls `strip.template operator()<N>(column)` for strips of N vectors, with the widest of
// `Vectors` first. Returns the column from which less than a vector is left.
template <class S, int... Vectors, class Strip>
FMGNN_INLINE int64_t for_strips(int64_t width, Strip strip) {
  int64_t column = 0;
  const auto strips = [&]<int N>() __attribute__((always_inline)) {
    for (; column + N * kLanes<S> <= width; column += N * kLanes<S>) {
      strip.template operator()<N>(column);
    }
  };
  (strips.template operator()<Vectors>(), ...);
  return column;
}

// to[r] = Σ weights[e] x[neighbors[e]] over the edges e of node r.
template <class E, class S = SumOf<E>>
__attribute__((noinline)) void sum_neighbors(const Rows& x, int64_t width,
                                             const Neighborhoods<S>& block, const Block<S>& to,
                                             const Stage<S>* results = nullptr) {
  const NeighborRows<E> rows(x, width, block);
  const auto sum_run = [=](int64_t first, int64_t end, S* row) __attribute__((always_inline)) {
    const auto strip = [&]<int Vectors>(int64_t column) __attribute__((always_inline)) {
      Vec<S> sums[Vectors] = {};
      for (int64_t edge = first; edge < end; ++edge) {
        const E *from = rows.row_of(edge) + column, *ahead = rows.row_ahead_of(edge) + column;
        const S weight = rows.weights[edge];
        FMGNN_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[v] += weight * rows.read(from, ahead, v);
      }
      FMGNN_UNROLL
      for (int v = 0; v < Vectors; ++v) store(row + column + v * kLanes<S>, sums[v]);
    };
    const int64_t column = for_strips<S, 12, 8, 4, 2, 1>(width, strip);
    if (column == width) return;
    Vec<S> rest{};
    for (int64_t edge = first; edge < end; ++edge) {
      __builtin_prefetch(rows.row_ahead_of(edge) + width - 1);
      rest += rows.weights[edge] * load<S>(rows.row_of(edge) + column, width - column);
    }
    store(row + column, rest);
  };
  sum_each_node(block, to, width, results, sum_run);
}

// out[i] = Σ weights[e] x[neighbors[e]] over the edges e of row i. With `start` it is
// (1 - self_weight) times that sum, plus self_weight start[i].
struct SparseProduct {
  Csr csr;
  int64_t width;
  Rows x, out, start;
  double self_weight = 0;

  void run(int threads) const;  // in aggregate.cpp
};

// Rows of float32 or float64 that pass between two stages. They are written before they are read.
class States {
 public:
  States(int64_t rows, int64_t width, DType dtype) : dtype_(dtype), width_(width) {
    const int64_t bytes = rows * width * element_size(dtype);
    size_t space = bytes + kCacheLine;
    memory_.reset(new char[space]);
    data_ = memory_.get();
    advise_huge_pages(std::align(kCacheLine, bytes, data_, space), bytes);
  }

  // The dtype of states that lose nothing to operands of this one.
  static DType for_operands_of(DType dtype) {
    return dtype == DType::float64 ? DType::float64 : DType::float32;
  }

  operator Rows() const { return {data_, dtype_, width_}; }

 private:
  DType dtype_;
  int64_t width_;
  std::unique_ptr<char[]> memory_;
  void* data_;
};

}  // namespace fmgnn::FMGNN_TARGET
