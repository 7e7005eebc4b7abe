// The tile of a search. It drops the pairs that are surely farther than their row's limit, from a
// bare matrix product and a bound on its rounding, and measures the rest in double.
//
// For each block of rows, call `multiply` and then `screen`.
#pragma once

#include <limits>

#include "cpu/exact_pairs.h"
#include "cpu/masks.h"
#include "cpu/pair_grid.h"

namespace fmgnn::FMGNN_TARGET {

template <template <class> class FunctionIn, class S>
class PairScreen {
  using Function = FunctionIn<S>;
  using V = Vec<S>;
  using W = Vec<double>;
  static constexpr int lanes = kLanes<S>;
  static constexpr bool of_differences = Function::product == PairProduct::difference2;

 public:
  // Of its terms, only `norm2` and a lower bound of `term` are set.
  Landmarks<S> y;

  PairScreen(int64_t landmarks, int64_t width, const double* k)
      : y(landmarks, width),
        function_(k),
        stride_((y.blocks | 1) * lanes),
        products_(lanes * stride_),
        rounding_((smaller(width, kRun) + width / lanes + 16) * std::numeric_limits<S>::epsilon()),
        to_least_term_(k && *k > 0 ? 1 + rounding_ : 1 - rounding_) {}

  // Call when `y.rows` has changed. The work waits for `multiply`, which knows how many rows share
  // it, and fetches the next landmarks meanwhile.
  void pack(ProductForm) { has_panels_ = false; }

  void multiply(const Block<S>& x, Prefetcher& ahead, ProductForm form) {
    x_ = x;
    x_terms_.measure(x, y.width, function_);
    is_dot_ = !of_differences;
    if (!has_panels_ && x.count <= kFewRows) return multiply_by_rows(ahead);
    if (!std::exchange(has_panels_, true)) write_panels(ahead);
    const Matrix<S> to{products_, stride_};
    if (of_differences && form == ProductForm::direct) {
      return square_differences(x, y, 0, y.blocks, to, ahead);
    }
    is_dot_ = true;
    for (int64_t block = 0; block < y.blocks; block += kTileVectors) {
      multiply_panel(x, y, block, to, ahead);
    }
  }

  // Calls `run(batch, values)`, with the values in double, on at least the pairs whose value is not
  // above their row's limit. `run` may lower the limits. Those come from `limit_of`. With a `bias`
  // for each landmark, a value includes it.
  template <class Run>
  void screen(const S* limits, const S* bias, Run run) const {
    const auto measure = [&](const PairBatch& pairs) {
      W values = exact_values(pairs);
      for (int i = 0; bias && i < pairs.count; ++i) values[i] += bias[pairs.column[i]];
      run(pairs, values);
    };
    // A key that has overflowed says nothing, so it passes, as a NaN does.
    const auto is_near = [=, this](int r, int64_t block) {
      return ~is_positive(least_keys(r)(block) - limits[r]);
    };
    const auto is_near_with_bias = [=, this](int r, int64_t block) {
      const V least = least_keys(r)(block);
      const V key = at_most(at_least(least + 0 * least, 0), S(1e15)) * (1 - kMargin);
      return ~((1 - kMargin) * function_.value_at(key) + load<S>(bias + block * lanes) > limits[r]);
    };
    if (bias) return for_chosen(first_rows(x_.count), y.count, lanes, is_near_with_bias, measure);
    for_chosen(rows_with_near_pairs(limits), y.count, lanes, is_near, measure);
  }

  // What `screen` compares with. Without a bias it is a key, so that no pair takes a logarithm.
  S limit_of(double value, bool has_bias) const {
    const double limit = has_bias ? value : function_.key_at(value);
    if (!(limit < 1e30)) return INFINITY;
    return S(at_least(limit, -1e30) + kMargin * magnitude(at_least(limit, -1e30)) + 1e-30);
  }

 private:
  static constexpr S kMargin = 0x1p-16;  // relative, and far above the rounding of a pair function
  static constexpr int kFewRows = 3;     // for more, transposing the landmarks pays

  // The least that a row's keys can be, whatever the rounding, as a function of a block. The
  // product is then `of_number · number + of_norms · (‖x‖² + ‖y‖²)`.
  FMGNN_INLINE auto least_keys(int r) const {
    const S of_number = !of_differences ? 1 : is_dot_ ? -2 : 1 - 8 * rounding_;
    const S of_norms = !of_differences ? rounding_ : is_dot_ ? 1 - rounding_ : 0;
    return [=, function = function_, numbers = products_ + r * stride_, terms = &y.terms[0],
            own = of_norms * x_terms_.norm2[r], of_x = splat<V>(x_terms_.term[r])](int64_t block) {
      const V norms = own + of_norms * load<S>(terms[block].norm2);
      const V product = norms + of_number * load<S>(numbers + block * lanes);
      return function.key(product, of_x, load<S>(terms[block].term));
    };
  }

  // A bit for each. Most rows have none, and take five instructions for a vector and no branch.
  __attribute__((noinline)) unsigned rows_with_near_pairs(const S* limits) const {
    unsigned rows = 0;
    for (int r = 0; r < x_.count; ++r) {
      const auto keys = least_keys(r);
      const S limit = limits[r];
      AllPositive<S> margins;
      for (int64_t block = 0; block < y.blocks; ++block) margins.add(keys(block) - limit);
      rows |= unsigned(!all_lanes(margins.lanes())) << r;
    }
    return rows;
  }

  // The term rises with ‖y‖², but for that of a sphere.
  FMGNN_INLINE void write_terms(int64_t block, V norms2) {
    BlockTerms<S>& terms = y.terms[block];
    store(terms.norm2, norms2);
    FMGNN_UNROLL
    for (int first = 0; first < lanes; first += kLanes<double>) {
      const W norm2 = to_least_term_ * load<double>(terms.norm2 + first);
      store(terms.term + first, function_.terms(norm2).term);
    }
  }

  __attribute__((noinline)) void write_panels(Prefetcher& ahead) {
    Prefetcher fetched = ahead;  // in registers
    for (int64_t block = 0; block < y.blocks; ++block) {
      const Block<S> points = y.block(block);
      S* const panel = y.column(block);
      V norms2{};
      for (int64_t start = 0, width = y.width; start < width; start += lanes) {
        V square[lanes], sum{};
        FMGNN_UNROLL
        for (int j = 0; j < lanes; ++j) {
          if (j * kVectorBytes % kCacheLine == 0) fetched.step();
          square[j] = load<S>(points.row[j] + start);
        }
        transpose(square);
        FMGNN_UNROLL
        for (int c = 0; c < lanes; ++c) {
          if (start + c < width) store(panel + (start + c) * y.kPanel, square[c]);
          sum += square[c] * square[c];
        }
        norms2 += sum;
      }
      write_terms(block, norms2);
    }
    ahead = fetched;
  }

  // Reads the landmarks where they lie, once, which is all that a single row then costs.
  __attribute__((noinline)) void multiply_by_rows(Prefetcher& ahead) {
    Prefetcher fetched = ahead;  // in registers
    const int64_t pitch = y.pitch;
    for (int64_t block = 0; block < y.blocks; ++block) {
      const Block<S> points = y.block(block);
      V parts[lanes] = {};
      for (int64_t c = 0; c < pitch; c += lanes) {
        FMGNN_UNROLL
        for (int j = 0; j < lanes; ++j) {
          if (j * kVectorBytes % kCacheLine == 0) fetched.step();
          const V some = load<S>(points.row[j] + c);
          parts[j] += some * some;
        }
      }
      write_terms(block, lane_sums(parts));
      for (int r = 0; r < x_.count; ++r) {
        const auto point = [&](int j) { return points.row[j]; };
        store(products_ + r * stride_ + block * lanes,
              row_products<Function::product>(x_.row[r], point, pitch));
      }
    }
  }

  __attribute__((noinline)) W exact_values(const PairBatch& pairs) const {
    return function_.exact_value(batch_products<false>(pairs, x_, x_terms_, y));
  }

  Function function_;
  Block<S> x_;
  BlockTerms<S> x_terms_;
  int64_t stride_;
  Buffer<S> products_;
  S rounding_;  // twice the most that a sum over the width loses, relative to its terms
  double to_least_term_;
  bool has_panels_ = false;
  bool is_dot_ = false;  // whether `products_` holds <x, y>, and not ‖x - y‖²
};

}  // namespace fmgnn::FMGNN_TARGET
