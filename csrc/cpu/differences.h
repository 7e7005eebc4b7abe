// ‖x - y‖² and its gradient with x - y formed first. That takes twice the instructions of
// PairGrid's matrix products, and close points lose no digits.
#pragma once

#include "cpu/landmarks.h"

namespace fmgnn::FMGNN_TARGET {

// Sums go over this many columns at a time. That bounds the rounding error, and gives the copy of
// a row a constant address.
inline constexpr int kRun = 64;

// ‖x_r - y_j‖² for the blocks of landmarks from `first` to `end`.
template <class S>
__attribute__((noinline)) void square_differences(const Block<S>& x, const Landmarks<S>& y,
                                                  int64_t first, int64_t end, Matrix<S> out,
                                                  Prefetcher& ahead) {
  constexpr int lanes = kLanes<S>;
  alignas(kCacheLine) S run[lanes][kRun];
  for (int64_t start = 0; start < y.width; start += kRun) {
    const int64_t width = smaller(kRun, y.width - start);
    for (int64_t c = 0; c < width; c += lanes) {
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r) store(run[r] + c, load<S>(x.row[r] + start + c));
    }
    for (int64_t block = first; block < end; ++block) {
      const S* column = y.column(block) + start * y.kPanel;
      Vec<S> sums[lanes] = {};
      const bool fetches = !ahead.done();
      for (int64_t c = 0; c < width; ++c, column += y.kPanel) {
        if (fetches) ahead.step();
        FMGNN_UNROLL
        for (int r = 0; r < lanes; ++r) {
          const Vec<S> difference = load<S>(column) - run[r][c];
          sums[r] += difference * difference;
        }
      }
      S* to = out.data + (block - first) * lanes;
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r, to += out.row_stride) {
        start ? add_to(to, sums[r]) : store(to, sums[r]);
      }
    }
  }
}

// Lane j is the product of `row` and `point(j)`, with no need for a panel.
template <PairProduct Kind, class S, class Point>
FMGNN_INLINE Vec<S> row_products(const S* row, Point point, int64_t pitch) {
  Vec<S> parts[kLanes<S>] = {};
  for (int64_t c = 0; c < pitch; c += kLanes<S>) {
    const Vec<S> a = load<S>(row + c);
    FMGNN_UNROLL
    for (int j = 0; j < kLanes<S>; ++j) {
      const Vec<S> b = load<S>(point(j) + c);
      parts[j] += Kind == PairProduct::dot ? a * b : (a - b) * (a - b);
    }
  }
  return lane_sums(parts);
}

// ‖row - y_j‖² for one block of landmarks, from their panel. It adds in the order of `row_products`
// and its `lane_sums`, so that both give the same bits.
template <class S>
FMGNN_INLINE Vec<S> row_differences(const S* row, const Landmarks<S>& y, int64_t block) {
  constexpr int lanes = kLanes<S>;
  const S* column = y.column(block);
  Vec<S> parts[lanes] = {};
  const auto add = [&](int i) __attribute__((always_inline)) {
    const Vec<S> difference = load<S>(column + i * y.kPanel) - row[i];
    parts[i] += difference * difference;
  };
  int64_t left = y.width;
  for (; left >= lanes; left -= lanes, row += lanes, column += lanes * y.kPanel) {
    FMGNN_UNROLL
    for (int i = 0; i < lanes; ++i) add(i);
  }
  FMGNN_UNROLL
  for (int i = 0; i < lanes - 1; ++i) {
    if (i < left) add(i);
  }
  FMGNN_UNROLL
  for (int count = lanes / 2; count > 0; count /= 2) {
    FMGNN_UNROLL
    for (int i = 0; i < count; ++i) parts[i] = parts[2 * i] + parts[2 * i + 1];
  }
  return parts[0];
}

// d_x_r  = scale_r x_r + Σ_j w_rj (y_j - x_r)
// d_y_j -= Σ_r w_rj (y_j - x_r), unless `d_y` is null
template <class S>
struct DifferenceSums {
  const Block<S>&x, &d_x;
  const Landmarks<S>& y;
  Matrix<S> weights;  // 0 in the rows past x's count
  const S* scale;
  S* d_y;

  void run() const {
    constexpr int tall = lanes < kRegisters / 4 ? lanes : kRegisters / 4;
    constexpr int low = lanes < kRegisters / 8 ? lanes : kRegisters / 8;
    for (int64_t c = 0; c < y.pitch;) {
      const bool wide = c + lanes < y.pitch;
      if (d_y) {
        wide ? strip<low, 2, true>(c) : strip<low, 1, true>(c);
      } else {
        wide ? strip<low, 2, false>(c) : strip<tall, 1, false>(c);
      }
      c += (1 + wide) * lanes;
    }
  }

 private:
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;

  template <int Rows, int Vectors, bool WithY>
  __attribute__((noinline)) void strip(int64_t column) const {
    const S* const points = y.rows;
    S* const d_points = d_y;
    const int64_t count = y.count, pitch = y.pitch;
    for (int first = 0; first < x.count; first += Rows) {
      V own[Rows][Vectors], sums[Rows][Vectors] = {};
      const S* of_row[Rows];
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors;
        own[r][v] = load<S>(x.row[first + r] + column + v * lanes);
        of_row[r] = weights.row(first + r);
      }
      for (int64_t j = 0, place = column; j < count; ++j, place += pitch) {
        V point[Vectors], d_point[Vectors];
        FMGNN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          point[v] = load<S>(points + place + v * lanes);
          if (WithY) d_point[v] = load<S>(d_points + place + v * lanes);
        }
        FMGNN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          const V difference = point[v] - own[r][v];
          sums[r][v] += of_row[r][j] * difference;
          if (WithY) d_point[v] -= of_row[r][j] * difference;
        }
        FMGNN_UNROLL
        for (int v = 0; v < Vectors * WithY; ++v) store(d_points + place + v * lanes, d_point[v]);
      }
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors, row = first + r;
        if (row >= x.count) continue;
        store(d_x.row[row] + column + v * lanes, sums[r][v] + scale[row] * own[r][v]);
      }
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
