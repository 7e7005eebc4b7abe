// The distances from one block of rows to all landmarks, and their gradients.
//
// Differences are formed before they are squared or weighted. That takes as many multiplications
// as the matmul form ‖x‖² - 2<x, y> + ‖y‖², and close points lose nothing.
#pragma once

#include "cpu/landmarks.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
class DistanceTile {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int64_t kRunWidth = 64;  // summed apart, which bounds the rounding error

 public:
  Landmarks<S> y;

  // A null `k` asks for Euclidean distances.
  DistanceTile(int64_t landmarks, int64_t width, const double* k)
      : y(landmarks, width),
        exact_(k ? *k + (*k - *k) : 0, !k),
        metric_(exact_.k, !k),
        columns_(y.blocks * lanes),
        gap2_(lanes * columns_),
        column_logs_(columns_) {}

  // Call when `y.rows` has changed.
  void pack() { y.pack(exact_.k); }

  // Call first for each block.
  void measure(const Block<S>& x) {
    constexpr int rows = lanes < kRegisters / 4 ? lanes : kRegisters / 4;
    x_ = x;
    factors_.measure(x, y.pitch, exact_.k);
    for (int64_t block = 0; block < y.blocks; block += 2) {
      for (int r = 0; r < x.count; r += rows) {
        block + 1 < y.blocks ? square_gaps<rows, 2>(r, block) : square_gaps<rows, 1>(r, block);
      }
    }
  }

  // The padding of each row repeats its last distance.
  void write_distances(const Block<S>& out) const {
    if (metric_.flat) return write_distances_if<true, false>(out);
    metric_.k < 0 ? write_distances_if<false, true>(out) : write_distances_if<false, false>(out);
  }

  // Writes the rows' gradients, and adds to those of the landmarks ([count][pitch]) and of k unless
  // they are null. The padding of `grad` must be 0. Call it once after `measure`.
  void backward(const Block<S>& grad, const Block<S>& d_x, S* d_y, double* d_k) {
    constexpr int rows = lanes < kRegisters / 8 ? lanes : kRegisters / 8;
    S row_logs[lanes] = {};
    const uint32_t unfit_rows =
        d_k ? weigh_gaps<true>(grad, row_logs, d_k) : weigh_gaps<false>(grad, row_logs, d_k);
    for (int r = 0; r < x_.count; r += rows) {
      for (int64_t c = 0; c < y.pitch; c += 2 * lanes) {
        const auto pull = [&]<int Vectors>() {
          d_y ? pull_gaps<rows, Vectors, true>(r, c, row_logs, d_x, d_y)
              : pull_gaps<rows, Vectors, false>(r, c, row_logs, d_x, d_y);
        };
        c + lanes < y.pitch ? pull.template operator()<2>() : pull.template operator()<1>();
      }
    }
    for (int r = 0; r < x_.count; ++r) {
      if (unfit_rows >> r & 1) redo_gradients(r, grad.row[r], d_x.row[r], d_y, d_k);
    }
  }

  // Adds what `backward` has held back for the landmarks' norms. Call it at the end of a task.
  void settle(S* d_y, double* d_k) {
    for (int64_t j = 0; j < y.count; ++j) {
      const PointFactors<S>& factors = y.factors[j / lanes];
      const S scale = 2 * column_logs_[j] * factors.by_norm[j % lanes];
      for (int64_t c = j * y.pitch; d_y && c < (j + 1) * y.pitch; c += lanes) {
        add_to(d_y + c, scale * load<S>(y.rows + c));
      }
      if (d_k) *d_k += column_logs_[j] * factors.by_k[j % lanes];
    }
    column_logs_.clear();
  }

 private:
  struct Pairs {
    V inverse, sin2, cos2;
    FMGNN_INLINE auto fit() const { return fits_tile(sin2, cos2); }
  };

  FMGNN_INLINE S* gaps_at(int r, int64_t block) const {
    return gap2_ + r * columns_ + block * lanes;
  }

  FMGNN_INLINE Pairs pairs_at(int r, int64_t block, S k) const {
    const V inverse = factors_.inverse[r] * load<S>(y.factors[block].inverse);
    const V sin2 = load<S>(gaps_at(r, block)) * inverse;
    return {inverse, sin2, 1 - k * sin2};
  }

  template <int Rows, int Blocks>
  void square_gaps(int first_row, int64_t block) {
    const int64_t width = y.width;
    const S* panel = y.panels + block * width * lanes;
    const S* x[Rows];
    for (int r = 0; r < Rows; ++r) x[r] = x_.row[first_row + r];
    for (int64_t start = 0; start < width; start += kRunWidth) {
      V sums[Rows][Blocks] = {};
      for (int64_t c = start, end = smaller(width, start + kRunWidth); c < end; ++c) {
        FMGNN_UNROLL
        for (int i = 0; i < Rows * Blocks; ++i) {
          const int r = i / Blocks, b = i % Blocks;
          const V gap = x[r][c] - load<S>(panel + (b * width + c) * lanes);
          sums[r][b] += gap * gap;
        }
      }
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Blocks; ++i) {
        S* to = gaps_at(first_row + i / Blocks, block + i % Blocks);
        const V sum = sums[i / Blocks][i % Blocks];
        store(to, start ? sum + load<S>(to) : sum);
      }
    }
  }

  template <bool Flat, bool Ball>
  void write_distances_if(const Block<S>& out) const {
    const Metric<S> metric = metric_;
    if (metric.flat != Flat || (!Flat && (metric.k < 0) != Ball)) __builtin_unreachable();
    for (int r = 0; r < x_.count; ++r) {
      Bits<V> fit = ~Bits<V>{};
      S* const to = out.row[r];
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(r, block, metric.k);
        store(to + block * lanes, Arc<V>(pairs.sin2, pairs.cos2).value(metric));
        fit &= pairs.fit();
      }
      if (all_lanes(fit)) continue;
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Bits<V> fits = pairs_at(r, block, metric.k).fit();
        for (int lane = 0; lane < lanes; ++lane) {
          const int64_t j = block * lanes + lane;
          if (!fits[lane]) to[j] = S(exact_pair(r, smaller(j, y.count - 1)).value());
        }
      }
    }
  }

  // Replaces each squared gap by twice its gradient, or by -0 where the pair does not fit the tile,
  // and sums the gradients of log(1 + k‖x‖²) by row and by column. Returns the rows with such
  // pairs.
  template <bool WithK>
  uint32_t weigh_gaps(const Block<S>& grad, S* row_logs, double* d_k) {
    const Metric<S> metric = metric_;
    uint32_t unfit_rows = 0;
    V by_k{}, logs[lanes] = {};
    for (int r = 0; r < x_.count; ++r) {
      Bits<V> all_fit = ~Bits<V>{};
      V row_log{};
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(r, block, metric.k);
        const Bits<V> fit = pairs.fit();
        const Arc<V> arc(pairs.sin2, pairs.cos2);
        const V g = load<S>(grad.row[r] + block * lanes), d_sin2 = g * arc.by_sin2(metric);
        const V d_log = select(fit, d_sin2 * pairs.sin2, V{});
        store(gaps_at(r, block), select(fit, 2 * d_sin2 * pairs.inverse + S(0), splat<V>(-0.0)));
        add_to(column_logs_ + block * lanes, -d_log);
        if (WithK) by_k += select(fit, g * arc.by_k(metric), V{});
        row_log -= d_log;
        all_fit &= fit;
      }
      logs[r] = row_log;
      unfit_rows |= uint32_t(!all_lanes(all_fit)) << r;
    }
    memset(gaps_at(x_.count, 0), 0, (lanes - x_.count) * columns_ * sizeof(S));
    const V sums = lane_sums(logs);
    store(row_logs, sums);
    if (WithK) *d_k += lane_sum(by_k + sums * load<S>(factors_.by_k));
    return unfit_rows;
  }

  template <int Rows, int Vectors, bool WithY>
  void pull_gaps(int first_row, int64_t column, const S* row_logs, const Block<S>& d_x, S* d_y) {
    V x[Rows][Vectors], sums[Rows][Vectors] = {};
    FMGNN_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      x[i / Vectors][i % Vectors] =
          load<S>(x_.row[first_row + i / Vectors] + column + i % Vectors * lanes);
    }
    const S *const weights = gaps_at(first_row, 0), *const points = y.rows;
    const int64_t count = y.count, pitch = y.pitch, columns = columns_;
    for (int64_t j = 0, at = column; j < count; ++j, at += pitch) {
      V point[Vectors], d_point[Vectors];
      FMGNN_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        point[v] = load<S>(points + at + v * lanes);
        if (WithY) d_point[v] = load<S>(d_y + at + v * lanes);
      }
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors;
        const V gap = x[r][v] - point[v], weight = splat<V>(weights[r * columns + j]);
        sums[r][v] += weight * gap;
        if (WithY) d_point[v] -= weight * gap;
      }
      FMGNN_UNROLL
      for (int v = 0; v < Vectors * WithY; ++v) store(d_y + at + v * lanes, d_point[v]);
    }
    FMGNN_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int r = i / Vectors, v = i % Vectors, row = first_row + r;
      const S scale = 2 * row_logs[row] * factors_.by_norm[row];
      if (row < x_.count) store(d_x.row[row] + column + v * lanes, sums[r][v] + scale * x[r][v]);
    }
  }

  Distance<double> exact_pair(int r, int64_t j) const {
    Vec<double> xx{}, xy{}, yy{}, gap2{};
    for (int64_t c = 0; c < y.pitch; c += kLanes<double>) {
      const Vec<double> a = load<double>(x_.row[r] + c), b = load<double>(y.rows + j * y.pitch + c);
      xx += a * a, xy += a * b, yy += b * b, gap2 += (a - b) * (a - b);
    }
    return {{lane_sum(xx), lane_sum(xy), lane_sum(yy), lane_sum(gap2)}, exact_};
  }

  void redo_gradients(int r, const S* grad, S* d_x, S* d_y, double* d_k) const {
    for (int64_t j = 0; j < y.count; ++j) {
      const S weight = gaps_at(r, 0)[j];
      if (weight != 0 || !std::signbit(weight)) continue;
      const auto by = exact_pair(r, j).back(grad[j]);
      for (int64_t c = 0, at = j * y.pitch; c < y.pitch; c += kLanes<double>) {
        const Vec<double> a = load<double>(x_.row[r] + c), b = load<double>(y.rows + at + c);
        const Vec<double> pull = by.gap2 * (a - b);
        store(d_x + c, load<double>(d_x + c) + 2 * (by.xx * a + pull));
        if (d_y) store(d_y + at + c, load<double>(d_y + at + c) + 2 * (by.yy * b - pull));
      }
      if (d_k) *d_k += by.k;
    }
  }

  Metric<double> exact_;
  Metric<S> metric_;
  int64_t columns_;  // the landmarks, padded
  Block<S> x_;
  PointFactors<S> factors_;
  Buffer<S> gap2_;  // [lanes][columns_]
  Buffer<S> column_logs_;
};

}  // namespace fmgnn::FMGNN_TARGET
