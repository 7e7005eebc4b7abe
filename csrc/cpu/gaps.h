// The two products of DistanceTile: squared gaps between a block and the landmarks, and the gaps'
// weighted sums. Both are matrix products, through ‖x - y‖² = ‖x‖² + ‖y‖² - 2<x, y>. That form
// cancels for close points, which take the way of differences.h.
#pragma once

#include "cpu/differences.h"

namespace fmgnn::FMGNN_TARGET {

// A number for each pair of a row and a landmark.
template <class S>
class PairGrid {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr S kClose = 1.0 / 8;    // of ‖x‖² + ‖y‖²: larger gaps lose three bits at most
  static constexpr int64_t kNarrow = 16;  // up to this width, most blocks hold a close pair

 public:
  // An odd number of vectors to a row keeps the rows in different sets of the cache.
  explicit PairGrid(const Landmarks<S>& y)
      : y_(y),
        stride_((y.blocks | 1) * lanes),
        numbers_(lanes * stride_),
        column_sums_(y.blocks * lanes) {}

  FMGNN_INLINE S* at(int r, int64_t block) const { return numbers_ + r * stride_ + block * lanes; }

  // Fills the grid with ‖x_r - y_j‖². A pair's value does not depend on the other pairs.
  void square_gaps(const Block<S>& x, const S* norms2, Prefetcher& ahead) {
    any_close_ = y_.width <= kNarrow;
    if (any_close_) return square_differences(x, y_, 0, y_.blocks, {numbers_, stride_}, ahead);
    for (int64_t block = 0; block < y_.blocks; block += kTileVectors) {
      const int64_t end = smaller(block + kTileVectors, y_.blocks);
      for (int64_t start = 0; start < y_.width; start += kRun) {
        const Matrix<S> left = Matrix<S>::of(x.shifted(start)), to{at(0, block), stride_};
        const Matrix<S> right{y_.column(block) + start * y_.kPanel, y_.kPanel};
        const int64_t depth = smaller(kRun, y_.width - start);
        Product<S>{left, right, to, x.count, depth, (end - block) * lanes, start > 0}.run(ahead);
      }
      if (!dots_to_gaps(x.count, norms2, block, end)) redo_close(x, norms2, block, end);
    }
  }

  // With the grid as weights w: d_x_r = scale_r x_r + Σ_j w_rj (y_j - x_r), and unless `d_y` is
  // null, d_y_j -= Σ_r w_rj (y_j - x_r), but for the multiple of y_j that `take_scale` gives.
  void pull_gaps(const Block<S>& x, const S* scale, const Block<S>& d_x, S* d_y,
                 Prefetcher& ahead) {
    const Matrix<S> weights{numbers_, stride_};
    if (any_close_) return DifferencePull<S>{x, d_x, y_, weights, scale, d_y}.run();

    const int64_t pitch = y_.pitch, count = y_.count;
    const V own = load<S>(scale) - sum_weights();
    Product<S>{weights, {y_.rows, pitch}, Matrix<S>::of(d_x), x.count, count, pitch}.run(ahead);
    for (int r = 0; r < x.count; ++r) {
      const S *const point = x.row[r], factor = own[r];
      S* const to = d_x.row[r];
      for (int64_t c = 0; c < pitch; c += lanes) add_to(to + c, factor * load<S>(point + c));
    }
    if (!d_y) return;
    const Matrix<S> points = Matrix<S>::of(x), to{d_y, pitch};
    Product<S>{weights.transposed(), points, to, count, x.count, pitch, true}.run(ahead);
  }

  // The multiple of y_j that `pull_gaps` has held back since the last call.
  S take_scale(int64_t j) { return -std::exchange(column_sums_[j], 0); }

 private:
  // False too where a square has overflowed, and for a NaN.
  static FMGNN_INLINE Bits<V> is_far(V gaps, V norms2) { return gaps > kClose * norms2; }

  // Returns whether all pairs are far. Rows past `count` repeat the last.
  __attribute__((noinline)) bool dots_to_gaps(int count, const S* norms2, int64_t block,
                                              int64_t end) {
    const int64_t stride = stride_;
    Bits<V> all_far = ~Bits<V>{};
    for (; block < end; ++block) {
      for (int r = count; r < lanes; ++r) store(at(r, block), load<S>(at(r - 1, block)));
      const V of_y = load<S>(y_.factors[block].norm2);
      S* pairs = at(0, block);
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r, pairs += stride) {
        const V sum = norms2[r] + of_y, gaps = sum - 2 * load<S>(pairs);
        store(pairs, gaps);
        all_far = select(is_far(gaps, sum), all_far, Bits<V>{});
      }
    }
    return all_lanes(all_far);
  }

  void redo_close(const Block<S>& x, const S* norms2, int64_t first, int64_t end) {
    any_close_ = true;
    alignas(kCacheLine) S exact[lanes * Landmarks<S>::kPanel];
    Prefetcher nothing;
    square_differences(x, y_, first, end, {exact, y_.kPanel}, nothing);
    for (int64_t block = first, stride = stride_; block < end; ++block) {
      const V of_y = load<S>(y_.factors[block].norm2);
      S* pairs = at(0, block);
      for (int r = 0; r < lanes; ++r, pairs += stride) {
        const V gaps = load<S>(pairs),
                redone = load<S>(exact + r * y_.kPanel + (block - first) * lanes);
        store(pairs, select(is_far(gaps, norms2[r] + of_y), gaps, redone));
      }
    }
  }

  // Returns the sums by row, and adds up those by column.
  V sum_weights() {
    V row_sums[lanes] = {};
    for (int64_t block = 0; block < y_.blocks; ++block) {
      V column_sum{};
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r) {
        const V weights = load<S>(at(r, block));
        row_sums[r] += weights, column_sum += weights;
      }
      add_to(column_sums_ + block * lanes, column_sum);
    }
    return lane_sums(row_sums);
  }

  const Landmarks<S>& y_;
  int64_t stride_;
  bool any_close_ = false;
  Buffer<S> numbers_, column_sums_;
};

}  // namespace fmgnn::FMGNN_TARGET
