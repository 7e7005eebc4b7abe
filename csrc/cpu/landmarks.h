// The points y that every row is paired with, laid out for PairTile.
#pragma once

#include "cpu/product.h"
#include "math/pair_function.h"

namespace fmgnn::FMGNN_TARGET {

// ‖x‖² and the PointTerms of each point in a block, in the type of the tile. They are worked out in
// double, since 1 + k‖x‖² cancels near the boundary.
template <class S>
struct BlockTerms {
  double exact_norm2[kLanes<S>];
  S norm2[kLanes<S>], term[kLanes<S>], by_norm2[kLanes<S>], by_k[kLanes<S>];

  template <class Function>
  void measure(const Block<S>& points, int64_t width, const Function& function) {
    using W = Vec<double>;
    for (int first = 0; first < kLanes<S>; first += kLanes<double>) {
      W parts[kLanes<double>] = {};
      for (int64_t c = 0; c < width; c += kLanes<double>) {
        FMGNN_UNROLL
        for (int r = 0; r < kLanes<double>; ++r) {
          const W some = load<double>(points.row[first + r] + c);
          parts[r] += some * some;
        }
      }
      const W squares = lane_sums(parts);
      const PointTerms<W> terms = function.terms(squares);
      store(exact_norm2 + first, squares);
      store(norm2 + first, squares);
      store(term + first, terms.term);
      store(by_norm2 + first, terms.by_norm2);
      store(by_k + first, terms.by_k);
    }
  }
};

// The points come in blocks, each with as many points as a vector has lanes.
template <class S>
struct Landmarks {
  static constexpr int64_t kPanel = kTileVectors * kLanes<S>;

  int64_t count, width, pitch, blocks;
  Buffer<S> own_rows;
  S* rows;                      // [count][pitch]: `own_rows`, or the operand where it lies
  Buffer<S> panels;             // [count / kPanel][width][kPanel], for forward
  Buffer<BlockTerms<S>> terms;  // [blocks]

  Landmarks(int64_t count, int64_t width)
      : count(count),
        width(width),
        pitch(padded<S>(width)),
        blocks(ceil_div(count, kLanes<S>)),
        own_rows(count * pitch),
        rows(own_rows),
        panels(ceil_div(count, kPanel) * width * kPanel),
        terms(blocks) {}

  // To no more points than at first.
  void resize(int64_t points) { count = points, blocks = ceil_div(points, kLanes<S>); }

  Block<S> block(int64_t index) const {
    const int64_t first = index * kLanes<S>;
    return Block<S>::strided(rows + first * pitch, pitch, int(smaller(kLanes<S>, count - first)));
  }

  // A block's first coordinates in its panel. The next ones follow at a stride of kPanel.
  FMGNN_INLINE S* column(int64_t index) const {
    return panels + index / kTileVectors * width * kPanel + index % kTileVectors * kLanes<S>;
  }

  // Fills `terms` and `panels` from `rows`. The last block is filled up with the last point.
  template <class Function>
  void pack(const Function& function) {
    for (int64_t index = 0; index < blocks; ++index) {
      const Block<S> points = block(index);
      terms[index].measure(points, width, function);
      S* const panel = column(index);
      for (int64_t c = 0; c < width; c += kLanes<S>) {
        write_transposed(points.shifted(c), smaller(kLanes<S>, width - c), panel + c * kPanel);
      }
    }
  }

 private:
  __attribute__((noinline)) static void write_transposed(const Block<S>& points,
                                                         int64_t coordinates, S* panel) {
    Vec<S> square[kLanes<S>];
    for (int r = 0; r < kLanes<S>; ++r) square[r] = load<S>(points.row[r]);
    transpose(square);
    for (int64_t c = 0; c < coordinates; ++c) store(panel + c * kPanel, square[c]);
  }
};

}  // namespace fmgnn::FMGNN_TARGET
