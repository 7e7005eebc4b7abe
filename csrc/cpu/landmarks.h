// The points y that every row is measured against, laid out for DistanceTile.
#pragma once

#include "cpu/product.h"
#include "math/row_op.h"

namespace fmgnn::FMGNN_TARGET {

// ‖x‖² in double, since 1 + k‖x‖² cancels near the boundary.
template <class S>
FMGNN_INLINE Vec<double> norm_parts(const S* x, int64_t pitch) {
  Vec<double> sum{};
  for (int64_t c = 0; c < pitch; c += kLanes<double>) {
    const Vec<double> part = load<double>(x + c);
    sum += part * part;
  }
  return sum;
}

// What the distances need of each point in a block, in the type of the tile.
template <class S>
struct PointFactors {
  S norm2[kLanes<S>];
  S inverse[kLanes<S>];  // tile_inverse
  S by_norm[kLanes<S>];  // ∂ log(1 + k‖x‖²) / ∂‖x‖²
  S by_k[kLanes<S>];     // ∂ log(1 + k‖x‖²) / ∂k

  void measure(const Block<S>& points, int64_t pitch, double k) {
    using W = Vec<double>;
    for (int first = 0; first < kLanes<S>; first += kLanes<double>) {
      W parts[kLanes<double>];
      for (int r = 0; r < kLanes<double>; ++r) parts[r] = norm_parts(points.row[first + r], pitch);
      const W squares = lane_sums(parts), z = k * squares, log_slope = Conformal<W>(z).log_slope;
      store(norm2 + first, squares);
      store(inverse + first, tile_inverse<W>(z));
      store(by_norm + first, k * log_slope);
      store(by_k + first, squares * log_slope);
    }
  }
};

template <class S>
struct Landmarks {
  static constexpr int64_t kPanel = kTileVectors * kLanes<S>;

  int64_t count, width, pitch, blocks;
  Buffer<S> rows;    // [count][pitch], for backward
  Buffer<S> panels;  // [count / kPanel][width][kPanel], for forward
  Buffer<PointFactors<S>> factors;

  Landmarks(int64_t count, int64_t width)
      : count(count),
        width(width),
        pitch(padded<S>(width)),
        blocks(ceil_div(count, kLanes<S>)),
        rows(count * pitch),
        panels(ceil_div(count, kPanel) * width * kPanel),
        factors(blocks) {}

  Block<S> block(int64_t index) const {
    const int64_t first = index * kLanes<S>;
    return Block<S>::strided(rows + first * pitch, pitch, int(smaller(kLanes<S>, count - first)));
  }

  // A block's first coordinates in its panel. The next ones follow at a stride of kPanel.
  FMGNN_INLINE S* column(int64_t index) const {
    return panels + index / kTileVectors * width * kPanel + index % kTileVectors * kLanes<S>;
  }

  // Completes the rest from `rows`. The last block is filled up with the last point.
  void pack(double k) {
    for (int64_t index = 0; index < blocks; ++index) {
      const Block<S> points = block(index);
      factors[index].measure(points, pitch, k);
      S* const panel = column(index);
      for (int r = 0; r < kLanes<S>; ++r) {
        for (int64_t c = 0; c < width; ++c) panel[c * kPanel + r] = points.row[r][c];
      }
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
