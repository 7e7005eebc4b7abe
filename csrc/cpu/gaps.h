// The two products of DistanceTile: squared gaps between a block and the landmarks, and the gaps'
// weighted sums. Differences are formed before they are squared or weighted. That takes as many
// multiplications as the matmul form ‖x‖² - 2<x, y> + ‖y‖², and close points lose nothing.
#pragma once

#include "cpu/landmarks.h"

namespace fmgnn::FMGNN_TARGET {

// A number for each pair of a row and a landmark: [block of landmarks][row][lane].
template <class S>
class PairGrid {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  // Columns summed apart. This bounds the rounding error, and gives a row a constant address.
  static constexpr int kRun = 64;

 public:
  explicit PairGrid(const Landmarks<S>& y) : y_(y), numbers_(y.blocks * lanes * lanes) {}

  FMGNN_INLINE S* at(int r, int64_t block) const { return numbers_ + (block * lanes + r) * lanes; }

  // Fills the grid with ‖x_r - y_j‖².
  void square_gaps(const Block<S>& x, Prefetcher& ahead) {
    // AVX-512 subtracts a broadcast straight from memory; elsewhere two panels share one.
    constexpr int panels = kVectorBytes == 64 ? 1 : 2;
    alignas(kCacheLine) S run[lanes][kRun];
    for (int64_t start = 0; start < y_.width; start += kRun) {
      const int64_t width = smaller(kRun, y_.width - start);
      for (int r = 0; r < lanes; ++r) {
        FMGNN_UNROLL
        for (int c = 0; c < kRun; c += lanes) {
          if (c < width) store(run[r] + c, load<S>(x.row[r] + start + c));
        }
      }
      for (int64_t block = 0; block < y_.blocks; block += panels) {
        block + panels <= y_.blocks ? square_run<panels>(run, start, width, block, ahead)
                                    : square_run<1>(run, start, width, block, ahead);
      }
    }
  }

  // With the grid as weights w: d_x_r = scale_r x_r + Σ_j w_rj (x_r - y_j), and unless `d_y` is
  // null, d_y_j -= Σ_r w_rj (x_r - y_j).
  void pull_gaps(const Block<S>& x, const S* scale, const Block<S>& d_x, S* d_y) const {
    constexpr int tall = lanes < kRegisters / 4 ? lanes : kRegisters / 4;
    constexpr int low = lanes < kRegisters / 8 ? lanes : kRegisters / 8;
    for (int64_t c = 0; c < y_.pitch;) {
      const bool wide = c + lanes < y_.pitch && (d_y || tall == low);
      if (d_y) {
        wide ? pull_strip<low, 2, true>(x, scale, c, d_x, d_y)
             : pull_strip<low, 1, true>(x, scale, c, d_x, d_y);
      } else {
        wide ? pull_strip<low, 2, false>(x, scale, c, d_x, d_y)
             : pull_strip<tall, 1, false>(x, scale, c, d_x, d_y);
      }
      c += (1 + wide) * lanes;
    }
  }

 private:
  template <int Panels>
  __attribute__((noinline)) void square_run(const S (&run)[lanes][kRun], int64_t start,
                                            int64_t width, int64_t block, Prefetcher& ahead) {
    Prefetcher requests = ahead;  // a copy stays in registers
    constexpr int rows = lanes * Panels <= kRegisters / 2 ? lanes : kRegisters / 2 / Panels;
    const int64_t panel_size = y_.width * lanes;
    const S* const panel = y_.panels + block * panel_size + start * lanes;
    for (int first = 0; first < lanes; first += rows) {
      V sums[rows][Panels] = {};
      for (int64_t c = 0; c < width; ++c) {
        requests.step();
        FMGNN_UNROLL
        for (int i = 0; i < rows * Panels; ++i) {
          const int r = i / Panels, p = i % Panels;
          const V gap = load<S>(panel + p * panel_size + c * lanes) - run[first + r][c];
          sums[r][p] += gap * gap;
        }
      }
      S* const to = at(first, block);
      FMGNN_UNROLL
      for (int i = 0; i < rows * Panels; ++i) {
        S* const pair = to + (i % Panels * lanes + i / Panels) * lanes;
        const V sum = sums[i / Panels][i % Panels];
        store(pair, start ? sum + load<S>(pair) : sum);
      }
    }
    ahead = requests;
  }

  template <int Rows, int Vectors, bool WithY>
  __attribute__((noinline)) void pull_strip(const Block<S>& rows, const S* scale, int64_t column,
                                            const Block<S>& d_x, S* d_y) const {
    const S* const points = y_.rows;
    const int64_t count = y_.count, pitch = y_.pitch;
    for (int first = 0; first < rows.count; first += Rows) {
      V x[Rows][Vectors], sums[Rows][Vectors] = {};
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors;
        x[r][v] = load<S>(rows.row[first + r] + column + v * lanes);
      }
      const S* const grid = at(first, 0);
      for (int64_t j = 0, place = column; j < count; ++j, place += pitch) {
        const S* const weights = grid + (j & -lanes) * lanes + (j & (lanes - 1));
        V point[Vectors], d_point[Vectors];
        FMGNN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          point[v] = load<S>(points + place + v * lanes);
          if (WithY) d_point[v] = load<S>(d_y + place + v * lanes);
        }
        FMGNN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          const V gap = x[r][v] - point[v];
          sums[r][v] += weights[r * lanes] * gap;
          if (WithY) d_point[v] -= weights[r * lanes] * gap;
        }
        FMGNN_UNROLL
        for (int v = 0; v < Vectors * WithY; ++v) store(d_y + place + v * lanes, d_point[v]);
      }
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors, row = first + r;
        if (row >= rows.count) continue;
        store(d_x.row[row] + column + v * lanes, sums[r][v] + scale[row] * x[r][v]);
      }
    }
  }

  const Landmarks<S>& y_;
  Buffer<S> numbers_;
};

}  // namespace fmgnn::FMGNN_TARGET
