// The products of a block of rows with all landmarks, and their gradients, as matrix products.
// For ‖x - y‖² that is ‖x‖² + ‖y‖² - 2<x, y>, which cancels for close points. Where there are
// such points, differences.h takes over.
#pragma once

#include <limits>

#include "cpu/differences.h"

namespace fmgnn::FMGNN_TARGET {

// How a grid's products are formed. A rough one suits only `nearest_product`.
enum class ProductForm {
  fine,           // by a matrix product, and from x - y where that would lose over three bits
  direct,         // ‖x - y‖² always from x - y
  rough,          // by the matrix product alone
  rough_by_rows,  // from y's rows, which spares a few rows of x the packing of its panels
};

// A number for each pair of a row and a landmark: its product and later, in backward, its weight.
template <class S, PairProduct Kind>
class PairGrid {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr bool of_differences = Kind == PairProduct::difference2;
  // Above this share of ‖x‖² + ‖y‖², ‖x - y‖² loses three bits at most.
  static constexpr S kClose = 1.0 / 8;
  static constexpr int64_t kNarrow = 16;  // up to this width, most blocks hold a close pair

 public:
  // A pair's weight is this multiple of its product's gradient.
  static constexpr S kWeightFactor = of_differences ? -2 : 1;

  // An odd number of vectors to a row keeps the rows in different sets of the cache.
  explicit PairGrid(const Landmarks<S>& y)
      : y_(y),
        stride_((y.blocks | 1) * lanes),
        numbers_(lanes * stride_),
        rounding_((smaller(y.width, kRun) + y.width / lanes + 16) *
                  std::numeric_limits<S>::epsilon()),
        column_sums_(y.blocks * lanes) {}

  FMGNN_INLINE S* at(int r, int64_t block) const { return numbers_ + r * stride_ + block * lanes; }

  // Fills the grid with the products. None depends on the other pairs. Rows past x's count repeat
  // the last.
  void multiply(const Block<S>& x, const S* norms2, ProductForm form, Prefetcher& ahead) {
    any_close_ = of_differences && (y_.width <= kNarrow || form == ProductForm::direct);
    is_rough_ = !any_close_ && form == ProductForm::rough;
    if (form == ProductForm::rough_by_rows) return multiply_by_rows(x, ahead);
    if (any_close_) return square_differences(x, y_, 0, y_.blocks, {numbers_, stride_}, ahead);
    for (int64_t block = 0; block < y_.blocks; block += kTileVectors) {
      const int64_t end = smaller(block + kTileVectors, y_.blocks);
      for (int64_t start = 0; start < y_.width; start += kRun) {
        const Matrix<S> left = Matrix<S>::of(x.shifted(start)), to{at(0, block), stride_};
        const Matrix<S> right{y_.column(block) + start * y_.kPanel, y_.kPanel};
        const int64_t depth = smaller(kRun, y_.width - start);
        Product<S>{left, right, to, x.count, depth, (end - block) * lanes, start > 0}.run(ahead);
      }
      if (is_rough_) continue;
      if (!finish_products(x.count, norms2, block, end)) redo_close(x, norms2, block, end);
    }
  }

  // The nearest that a pair can be, whatever the rounding of its number in the grid, is the product
  // `of_number · number + of_norms · (‖x‖² + ‖y‖²)`.
  struct Bound {
    S of_number, of_norms;
  };
  Bound nearest_product() const {
    if (!of_differences) return {1, rounding_};
    return is_rough_ ? Bound{-2, 1 - rounding_} : Bound{1 - 8 * rounding_, 0};
  }

  // With the grid as weights w, and with u = y_j for <x, y> or u = y_j - x_r for ‖x - y‖²:
  //   d_x_r = scale_r x_r + Σ_j w_rj u
  // Unless `d_y` is null it gets the mirror image added, but for a multiple of y_j that the caller
  // adds once for many blocks: see `take_deferred_scale`.
  void multiply_back(const Block<S>& x, const S* scale, const Block<S>& d_x, S* d_y,
                     Prefetcher& ahead) {
    const Matrix<S> weights{numbers_, stride_};
    if (any_close_) return DifferenceSums<S>{x, d_x, y_, weights, scale, d_y}.run();

    const int64_t pitch = y_.pitch, count = y_.count;
    const V own = load<S>(scale) - (of_differences ? sum_weights() : V{});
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

  // The multiple of y_j that `multiply_back` has held back since the last call.
  S take_deferred_scale(int64_t j) { return -std::exchange(column_sums_[j], 0); }

 private:
  // False too where a square has overflowed, and for a NaN.
  static FMGNN_INLINE Bits<V> is_far(V difference2, V norms2) {
    return difference2 > kClose * norms2;
  }

  __attribute__((noinline)) void multiply_by_rows(const Block<S>& x, Prefetcher& ahead) {
    Prefetcher fetched = ahead;  // in registers
    const int64_t pitch = y_.pitch;
    for (int64_t block = 0; block < y_.blocks; ++block) {
      const S* const points = y_.rows + block * lanes * pitch;
      const int64_t last = smaller(lanes, y_.count - block * lanes) - 1;  // spare lanes repeat it
      for (int r = 0; r < x.count; ++r) {
        V parts[lanes] = {};
        for (int64_t c = 0; c < pitch; c += lanes) {
          const V a = load<S>(x.row[r] + c);
          const S* point = points + c;
          FMGNN_UNROLL
          for (int j = 0; j < lanes; ++j) {
            if (j * kVectorBytes % kCacheLine == 0) fetched.step();
            const V b = load<S>(point);
            parts[j] += of_differences ? (a - b) * (a - b) : a * b;
            point += j < last ? pitch : 0;
          }
        }
        store(at(r, block), lane_sums(parts));
      }
    }
  }

  // Turns <x, y> into ‖x - y‖² if that is the product. Returns false if a pair is close.
  __attribute__((noinline)) bool finish_products(int count, const S* norms2, int64_t block,
                                                 int64_t end) {
    const int64_t stride = stride_;
    Bits<V> all_far = ~Bits<V>{};
    for (; block < end; ++block) {
      for (int r = count; r < lanes; ++r) store(at(r, block), load<S>(at(r - 1, block)));
      if (!of_differences) continue;
      const V of_y = load<S>(y_.terms[block].norm2);
      S* pairs = at(0, block);
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r, pairs += stride) {
        const V sum = norms2[r] + of_y, difference2 = sum - 2 * load<S>(pairs);
        store(pairs, difference2);
        all_far = select(is_far(difference2, sum), all_far, Bits<V>{});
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
      const V of_y = load<S>(y_.terms[block].norm2);
      S* pairs = at(0, block);
      for (int r = 0; r < lanes; ++r, pairs += stride) {
        const V difference2 = load<S>(pairs),
                redone = load<S>(exact + r * y_.kPanel + (block - first) * lanes);
        store(pairs, select(is_far(difference2, norms2[r] + of_y), difference2, redone));
      }
    }
  }

  // Returns the weights' sums by row, and adds those by column to `column_sums_`.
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
  bool any_close_ = false, is_rough_ = false;
  Buffer<S> numbers_;
  S rounding_;  // twice the most that a sum over the width loses, relative to its terms
  Buffer<S> column_sums_;
};

}  // namespace fmgnn::FMGNN_TARGET
