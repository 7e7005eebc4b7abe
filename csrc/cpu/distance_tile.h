// The distances from one block of rows to all landmarks, and their gradients.
#pragma once

#include "cpu/bundle.h"
#include "cpu/gaps.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
class DistanceTile {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int group = kRegisters == 32 && lanes >= 4 ? 4 : 2;  // rows side by side
  using Group = Bundle<V, group>;

 public:
  Landmarks<S> y;

  // A null `k` asks for Euclidean distances.
  DistanceTile(int64_t landmarks, int64_t width, const double* k)
      : y(landmarks, width),
        exact_(make_params<double>(k, 1, DType::float64).metric),
        metric_(exact_.k, !k),
        grid_(y),
        column_logs_(y.blocks * lanes) {}

  // Call when `y.rows` has changed.
  void pack() { y.pack(exact_.k); }

  // Call first for each block. The arithmetic hides the wait for what `ahead` fetches.
  void measure(const Block<S>& x, Prefetcher& ahead) {
    x_ = x;
    factors_.measure(x, y.pitch, exact_.k);
    grid_.square_gaps(x, factors_.norm2, ahead);
  }

  // The padding of each row repeats its last distance.
  void write_distances(const Block<S>& out) const {
    const bool all_fit = metric_.flat    ? write_fitting<true, false>(out)
                         : metric_.k < 0 ? write_fitting<false, true>(out)
                                         : write_fitting<false, false>(out);
    if (all_fit) return;
    for_unfit([&](int r, int64_t j) { out.row[r][j] = S(exact_pair(r, j).value()); });
  }

  // Writes the rows' gradients, and adds to those of the landmarks ([count][pitch]) and of k unless
  // they are null. The padding of `grad` must be 0. Call it once after `measure`.
  void backward(const Block<S>& grad, const Block<S>& d_x, S* d_y, double* d_k, Prefetcher& ahead) {
    S scale[lanes];
    const bool all_fit =
        d_k ? weigh_gaps<true>(grad, scale, d_k) : weigh_gaps<false>(grad, scale, d_k);
    grid_.pull_gaps(x_, scale, d_x, d_y, ahead);
    if (all_fit) return;
    Prefetcher nothing;
    grid_.square_gaps(x_, factors_.norm2, nothing);  // the weights have replaced them
    for_unfit([&](int r, int64_t j) {
      if (j < y.count) add_exact_gradient(r, j, grad.row[r][j], d_x.row[r], d_y, d_k);
    });
  }

  // Adds what `backward` has held back for the landmarks. Call it at the end of a task.
  void settle(S* d_y, double* d_k) {
    for (int64_t j = 0; j < y.count; ++j) {
      const PointFactors<S>& factors = y.factors[j / lanes];
      const S scale = 2 * column_logs_[j] * factors.by_norm[j % lanes] + grid_.take_scale(j);
      for (int64_t c = j * y.pitch; d_y && c < (j + 1) * y.pitch; c += lanes) {
        add_to(d_y + c, scale * load<S>(y.rows + c));
      }
      if (d_k) *d_k += column_logs_[j] * factors.by_k[j % lanes];
    }
    column_logs_.clear();
  }

 private:
  // A group of rows against a block of landmarks.
  struct Pairs {
    Group inverse, sin2, cos2;
    FMGNN_INLINE Bits<V> fit(int i) const { return fits_tile(sin2.part[i], cos2.part[i]); }
  };

  FMGNN_INLINE Pairs pairs_at(int first, int64_t block, S k) const {
    constexpr int N = group;
    const V of_y = load<S>(y.factors[block].inverse);
    const Group inverse = FMGNN_EACH(factors_.inverse[first + i] * of_y);
    const Group sin2 = FMGNN_EACH(load<S>(grid_.at(first + i, block))) * inverse;
    return {inverse, sin2, 1 - k * sin2};
  }

  // One loop for each kind of manifold. Returns whether all pairs fit the tile.
  template <bool Flat, bool Ball>
  __attribute__((noinline)) bool write_fitting(const Block<S>& out) const {
    const Metric<S> metric = metric_;
    if (metric.flat != Flat || (!Flat && (metric.k < 0) != Ball)) __builtin_unreachable();
    Bits<V> fit = ~Bits<V>{};
    for (int first = 0; first < x_.count; first += group) {
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(first, block, metric.k);
        const Group distances = Arc<Group>(pairs.sin2, pairs.cos2).value(metric);
        FMGNN_UNROLL
        for (int i = 0; i < group; ++i) {
          store(out.row[first + i] + block * lanes, distances.part[i]);
          fit = select(pairs.fit(i), fit, Bits<V>{});
        }
      }
    }
    return all_lanes(fit);
  }

  // Replaces each squared gap by -2 times its gradient (0 where the pair does not fit), and sums
  // the gradients of log(1 + k‖x‖²) by row and by column. Returns whether all pairs fit.
  template <bool WithK>
  __attribute__((noinline)) bool weigh_gaps(const Block<S>& grad, S* scale, double* d_k) {
    constexpr int N = group;
    const Metric<S> metric = metric_;
    Bits<V> all_fit = ~Bits<V>{};
    V by_k{}, row_logs[lanes];
    for (int first = 0; first < lanes; first += group) {
      const Group present = FMGNN_EACH(splat<V>(first + i < x_.count));
      Group logs{};
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(first, block, metric.k);
        const Arc<Group> arc(pairs.sin2, pairs.cos2);
        const Group g = present * FMGNN_EACH(load<S>(grad.row[first + i] + block * lanes));
        const Group d_sin2 = g * arc.by_sin2(metric), d_log = d_sin2 * pairs.sin2;
        const Group weight = -2 * d_sin2 * pairs.inverse;
        const Group d_curvature = WithK ? g * arc.by_k(metric) : Group{};
        V column_log = load<S>(column_logs_ + block * lanes);
        FMGNN_UNROLL
        for (int i = 0; i < group; ++i) {
          const Bits<V> fit = pairs.fit(i);
          store(grid_.at(first + i, block), select(fit, weight.part[i], V{}));
          logs.part[i] -= select(fit, d_log.part[i], V{});
          column_log -= select(fit, d_log.part[i], V{});
          if (WithK) by_k += select(fit, d_curvature.part[i], V{});
          all_fit = select(fit, all_fit, Bits<V>{});
        }
        store(column_logs_ + block * lanes, column_log);
      }
      FMGNN_UNROLL
      for (int i = 0; i < group; ++i) row_logs[first + i] = logs.part[i];
    }
    const V sums = lane_sums(row_logs);
    store(scale, 2 * sums * load<S>(factors_.by_norm));
    if (WithK) *d_k += lane_sum(by_k + sums * load<S>(factors_.by_k));
    return all_lanes(all_fit);
  }

  // Calls `run(row, landmark)` for the pairs that do not fit, those in the padding too.
  template <class Run>
  void for_unfit(Run run) const {
    for (int first = 0; first < x_.count; first += group) {
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(first, block, metric_.k);
        for (int i = 0; i < smaller(group, x_.count - first); ++i) {
          const Bits<V> fit = pairs.fit(i);
          if (all_lanes(fit)) continue;
          for (int lane = 0; lane < lanes; ++lane) {
            if (!fit[lane]) run(first + i, block * lanes + lane);
          }
        }
      }
    }
  }

  Distance<double> exact_pair(int r, int64_t j) const {
    const S* const point = y.rows + smaller(j, y.count - 1) * y.pitch;
    Vec<double> xx{}, xy{}, yy{}, gap2{};
    for (int64_t c = 0; c < y.pitch; c += kLanes<double>) {
      const Vec<double> a = load<double>(x_.row[r] + c), b = load<double>(point + c);
      xx += a * a, xy += a * b, yy += b * b, gap2 += (a - b) * (a - b);
    }
    return {{lane_sum(xx), lane_sum(xy), lane_sum(yy), lane_sum(gap2)}, exact_};
  }

  void add_exact_gradient(int r, int64_t j, S grad, S* d_x, S* d_y, double* d_k) const {
    const auto by = exact_pair(r, j).back(grad);
    for (int64_t c = 0, at = j * y.pitch; c < y.pitch; c += kLanes<double>) {
      const Vec<double> a = load<double>(x_.row[r] + c), b = load<double>(y.rows + at + c);
      const Vec<double> pull = by.gap2 * (a - b);
      store(d_x + c, load<double>(d_x + c) + 2 * (by.xx * a + pull));
      if (d_y) store(d_y + at + c, load<double>(d_y + at + c) + 2 * (by.yy * b - pull));
    }
    if (d_k) *d_k += by.k;
  }

  Metric<double> exact_;
  Metric<S> metric_;
  Block<S> x_;
  PointFactors<S> factors_;
  PairGrid<S> grid_;
  Buffer<S> column_logs_;
};

}  // namespace fmgnn::FMGNN_TARGET
