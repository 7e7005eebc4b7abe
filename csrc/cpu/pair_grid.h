// The products of a block of rows with all landmarks, and their gradients, as matrix products.
// For ‖x - y‖² that is ‖x‖² + ‖y‖² - 2<x, y>, which cancels for close points. If all points are
// close, centered.h moves the origin among them. The pairs that are still close go to
// differences.h.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/centered.h"
#include "cpu/masks.h"

namespace fmgnn::FMGNN_TARGET {

// How a tile forms ‖x - y‖².
enum class ProductForm {
  by_matrices,  // by a matrix product, wherever that keeps enough digits
  direct,       // always from x - y
};

// Writes <x_r, y_j> for the panel of landmarks that begins with `block`, to their places in `to`.
template <class S>
void multiply_panel(const Block<S>& x, const Landmarks<S>& y, int64_t block, Matrix<S> to,
                    Prefetcher& ahead) {
  const int64_t columns = smaller(kTileVectors, y.blocks - block) * kLanes<S>;
  to.data += block * kLanes<S>;
  for (int64_t start = 0; start < y.width; start += kRun) {
    const Matrix<S> left{x.row[0] + start, x.row[1] - x.row[0]};
    const Matrix<S> right{y.column(block) + start * y.kPanel, y.kPanel};
    const int64_t depth = smaller(kRun, y.width - start);
    Product<S>{left, right, to, x.count, depth, columns, start > 0}.run(ahead);
  }
}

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
        capacity_(y.count),
        stride_((y.blocks | 1) * lanes),
        numbers_(lanes * stride_),
        column_sums_(y.blocks * lanes),
        close_columns_(of_differences ? (y.blocks + 1) * lanes : 0) {}

  FMGNN_INLINE S* at(int r, int64_t block) const { return numbers_ + r * stride_ + block * lanes; }

  // Call when the landmarks have been packed.
  template <class Function>
  void pack(const Function& function, ProductForm form) {
    is_centered_ = of_differences && !is_direct(form) && Centered<S>::pays(y_);
    if (!is_centered_) return;
    if (!centered_) centered_.emplace(capacity_, y_.width);
    centered_->pack(y_, function);
  }

  // Fills the grid with the products. None depends on the other rows. Rows past x's count repeat
  // the last.
  template <class Function>
  void multiply(const Block<S>& x, const BlockTerms<S>& x_terms, const Function& function,
                ProductForm form, Prefetcher& ahead) {
    any_close_ = is_direct(form);
    if (any_close_) return square_differences(x, y_, 0, y_.blocks, {numbers_, stride_}, ahead);
    if (is_centered_) centered_->read(x, function);
    const S* const norms2 = (is_centered_ ? centered_->x_terms : x_terms).norm2;
    for (int64_t block = 0; block < y_.blocks; block += kTileVectors) {
      multiply_panel(factor_of(x), factor(), block, {numbers_, stride_}, ahead);
      const int64_t end = smaller(block + kTileVectors, y_.blocks);
      repeat_last_row(x.count, block, end);
      if (of_differences) any_close_ |= !finish_differences(norms2, block, end);
    }
    if (!any_close_) return;
    redo_close(x, norms2);
    repeat_last_row(x.count, 0, y_.blocks);
  }

  // With the grid as weights w, and with u = y_j for <x, y> or u = y_j - x_r for ‖x - y‖²:
  //   d_x_r = scale_r x_r + Σ_j w_rj u
  // Unless `d_y` is null it gets the mirror image added, but for a multiple of y_j that the caller
  // adds once for many blocks: see `add_deferred`.
  void multiply_back(const Block<S>& x, const S* scale, const Block<S>& d_x, S* d_y,
                     Prefetcher& ahead) {
    const Matrix<S> weights{numbers_, stride_};
    if (any_close_) return DifferenceSums<S>{x, d_x, y_, weights, scale, d_y}.run();

    const int64_t pitch = y_.pitch, count = y_.count;
    const Block<S>& points = factor_of(x);
    const V sums = of_differences ? sum_weights() : V{};
    const Matrix<S> landmarks{factor().rows, pitch};
    Product<S>{weights, landmarks, Matrix<S>::of(d_x), x.count, count, pitch}.run(ahead);
    for (int r = 0; r < x.count; ++r) {
      add_multiples(d_x.row[r], scale[r], x.row[r], -sums[r], points.row[r]);
    }
    if (!d_y) return;
    const Matrix<S> rows = Matrix<S>::of(points), to{d_y, pitch};
    Product<S>{weights.transposed(), rows, to, count, x.count, pitch, true}.run(ahead);
  }

  // Adds `scale` times y_j to its gradient, and what `multiply_back` has held back since the last
  // call. `d_y` may be null.
  void add_deferred(int64_t j, S scale, S* d_y) {
    const int64_t at = j * y_.pitch;
    const S sum = std::exchange(column_sums_[j], 0);
    if (d_y) add_multiples(d_y + at, scale, y_.rows + at, -sum, factor().rows + at);
  }

 private:
  bool is_direct(ProductForm form) const {
    return of_differences && (y_.width <= kNarrow || form == ProductForm::direct);
  }

  // The operands of the matrix products.
  const Landmarks<S>& factor() const { return is_centered_ ? centered_->y : y_; }
  const Block<S>& factor_of(const Block<S>& x) const { return is_centered_ ? centered_->x : x; }

  FMGNN_INLINE void add_multiples(S* to, S of_a, const S* a, S of_b, const S* b) const {
    for (int64_t c = 0, pitch = y_.pitch; c < pitch; c += lanes) {
      add_to(to + c, of_a * load<S>(a + c) + of_b * load<S>(b + c));
    }
  }

  void repeat_last_row(int count, int64_t first, int64_t end) {
    for (int r = count; r < lanes; ++r) {
      for (int64_t block = first; block < end; ++block)
        store(at(r, block), load<S>(at(r - 1, block)));
    }
  }

  // A pair is close unless this is positive and finite.
  static FMGNN_INLINE V margin(V difference2, V norms2) { return difference2 - kClose * norms2; }

  // Turns <x, y> into ‖x - y‖². Returns false if a pair is close.
  __attribute__((noinline)) bool finish_differences(const S* norms2, int64_t block, int64_t end) {
    const int64_t stride = stride_;
    const BlockTerms<S>* const terms = factor().terms;
    AllPositive<S> margins[2];
    for (; block < end; ++block) {
      const V of_y = load<S>(terms[block].norm2);
      S* pairs = at(0, block);
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r, pairs += stride) {
        const V sum = norms2[r] + of_y, difference2 = sum - 2 * load<S>(pairs);
        store(pairs, difference2);
        margins[r % 2].add(margin(difference2, sum));
      }
    }
    return all_lanes(margins[0].lanes() & margins[1].lanes());
  }

  // A listed pair costs about twice as much as one in a panel. So a row's close pairs are listed
  // unless they are most of its pairs. Both ways give the same bits, or d(x, y) and d(y, x) would
  // differ.
  __attribute__((noinline)) void redo_close(const Block<S>& x, const S* norms2) {
    unsigned crowded = 0;
    for (int r = 0; r < x.count; ++r) {
      int32_t* const end = list_close(at(r, 0), norms2[r]);
      if (2 * (end - close_columns_) > y_.blocks * lanes) {
        crowded |= 1u << r;
      } else if (end > close_columns_) {
        redo_listed(x.row[r], end, at(r, 0));
      }
    }
    if (crowded) redo_in_panels(x, norms2, crowded);
  }

  // Fills `close_columns_` for a row, and returns their end.
  FMGNN_INLINE int32_t* list_close(const S* numbers, S norm2) const {
    const BlockTerms<S>* terms = factor().terms;
    int32_t* end = close_columns_;
    for (int32_t first = 0, count = y_.count; first < count; first += lanes, ++terms) {
      const V margins = margin(load<S>(numbers + first), norm2 + load<S>(terms->norm2));
      end = append_lanes(end, ~is_positive(margins), first);
    }
    return end;
  }

  FMGNN_INLINE void redo_listed(const S* point, int32_t* end, S* numbers) const {
    const int64_t pitch = y_.pitch, last = y_.count - 1;
    std::fill_n(end, lanes - 1, end[-1]);
    for (const int32_t* columns = close_columns_; columns < end; columns += lanes) {
      const S* landmarks[lanes];
      FMGNN_UNROLL
      for (int j = 0; j < lanes; ++j) landmarks[j] = y_.rows + smaller(columns[j], last) * pitch;
      S squares[lanes];
      store(squares, row_products<Kind>(point, [&](int j) { return landmarks[j]; }, pitch));
      FMGNN_UNROLL
      for (int j = 0; j < lanes; ++j) numbers[columns[j]] = squares[j];
    }
  }

  // `rows` has a bit for each.
  __attribute__((noinline)) void redo_in_panels(const Block<S>& x, const S* norms2, unsigned rows) {
    for (int64_t block = 0; block < y_.blocks; ++block) {
      const V of_y = load<S>(factor().terms[block].norm2);
      for (unsigned left = rows; left; left &= left - 1) {
        const int r = std::countr_zero(left);
        const V rough = load<S>(at(r, block)), redone = row_differences(x.row[r], y_, block);
        store(at(r, block), select(is_positive(margin(rough, norms2[r] + of_y)), rough, redone));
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
  int64_t capacity_, stride_;
  bool any_close_ = false, is_centered_ = false;
  Buffer<S> numbers_, column_sums_;
  Buffer<int32_t> close_columns_;  // of one row
  std::optional<Centered<S>> centered_;
};

}  // namespace fmgnn::FMGNN_TARGET
