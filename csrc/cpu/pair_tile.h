// A pair function (see math/pair_function.h) of one block of rows and all landmarks.
//
// For each block, call `multiply` and then `write_values`, `backward` or both, or `screen`.
#pragma once

#include <algorithm>

#include "cpu/bundle.h"
#include "cpu/exact_pairs.h"
#include "cpu/pair_grid.h"

namespace fmgnn::FMGNN_TARGET {

template <class Function>
concept HasSpareDigits = requires(Function function) { function.use_spare_digits(); };

template <template <class> class FunctionIn, class S>
class PairTile {
  using Function = FunctionIn<S>;
  using Grid = PairGrid<S, Function::product>;
  using V = Vec<S>;
  using W = Vec<double>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int group = kRegisters == 32 && lanes >= 4 ? 4 : 2;  // rows side by side
  using Group = Bundle<V, group>;

 public:
  Landmarks<S> y;

  PairTile(int64_t landmarks, int64_t width, const double* k)
      : y(landmarks, width), function_(k), grid_(y), d_y_terms_(y.blocks * lanes) {}

  // For a tile in double whose results are rounded to float.
  void use_spare_digits() {
    if constexpr (HasSpareDigits<Function>) function_.use_spare_digits();
  }

  // Call when `y.rows` has changed.
  void pack(ProductForm form = ProductForm::fine) {
    y.pack(function_, form != ProductForm::rough_by_rows);
  }

  // The arithmetic hides the wait for the memory that `ahead` fetches.
  void multiply(const Block<S>& x, Prefetcher& ahead, ProductForm form = ProductForm::fine) {
    x_ = x;
    x_terms_.measure(x, y.width, function_);
    grid_.multiply(x, x_terms_.norm2, form, ahead);
  }

  // The padding of each row repeats its last value.
  void write_values(const Block<S>& out) const {
    if (write_for_variant<0>(out)) return;
    const auto is_unfit = [&](int r, int64_t block) { return ~fit_at(r, block); };
    for_chosen(x_.count, y.count, lanes, is_unfit, [&](const PairBatch& pairs) {
      const W values = exact_values(pairs);
      for (int i = 0; i < pairs.count; ++i) out.row[pairs.row[i]][pairs.column[i]] = S(values[i]);
    });
    for (int r = 0; r < x_.count; ++r) {
      std::fill(out.row[r] + y.count, out.row[r] + y.blocks * lanes, out.row[r][y.count - 1]);
    }
  }

  // The keys of a row, as a function of a block of landmarks. Unlike `write_values` it redoes no
  // pair, so it suits only keys that keep their digits.
  FMGNN_INLINE auto keys_of(int r) const {
    return [function = function_, products = grid_.at(r, 0), of_x = splat<V>(x_terms_.term[r]),
            terms = &y.terms[0]](int64_t block) {
      return function.key(load<S>(products + block * lanes), of_x, load<S>(terms[block].term));
    };
  }

  FMGNN_INLINE Bits<V> fit_at(int r, int64_t block) const {
    const V of_x = splat<V>(x_terms_.term[r]), of_y = load<S>(y.terms[block].term);
    return function_.fits(load<S>(grid_.at(r, block)), of_x, of_y);
  }

  // Calls `run(batch, values)`, with the values in double, on at least the pairs whose value is not
  // above their row's limit. `run` may lower the limits. Those come from `limit_of`. With a `bias`
  // for each landmark, a value includes it.
  template <class Run>
  void screen(const S* limits, const S* bias, Run run) const {
    const Function function = function_;
    const auto bound = grid_.nearest_product();
    const auto least_key = [=, this](int r, int64_t block) __attribute__((always_inline)) {
      const BlockTerms<S>& terms = y.terms[block];
      const V product = bound.of_number * load<S>(grid_.at(r, block)) +
                        bound.of_norms * (x_terms_.norm2[r] + load<S>(terms.norm2));
      const V key = function.key(product, splat<V>(x_terms_.term[r]), load<S>(terms.term));
      return key + 0 * key;  // an overflow says nothing, and a NaN passes
    };
    const auto is_near = [=](int r, int64_t block) { return ~(least_key(r, block) > limits[r]); };
    const auto is_near_with_bias = [=](int r, int64_t block) {
      const V key = at_most(at_least(least_key(r, block), 0), S(1e15)) * (1 - kMargin);
      return ~((1 - kMargin) * function.value_at(key) + load<S>(bias + block * lanes) > limits[r]);
    };
    const auto measure = [&](const PairBatch& pairs) {
      W values = exact_values(pairs);
      for (int i = 0; bias && i < pairs.count; ++i) values[i] += bias[pairs.column[i]];
      run(pairs, values);
    };
    if (bias) return for_chosen(x_.count, y.count, lanes, is_near_with_bias, measure);
    for_chosen(x_.count, y.count, lanes, is_near, measure);
  }

  // What `screen` compares with. Without a bias it is a key, so that no pair takes a logarithm.
  S limit_of(double value, bool has_bias) const {
    const double limit = has_bias ? value : function_.key_at(value);
    if (!(limit < 1e30)) return INFINITY;
    return S(at_least(limit, -1e30) + kMargin * magnitude(at_least(limit, -1e30)) + 1e-30);
  }

  // Writes the rows' gradients, and adds to those of the landmarks ([count][pitch]) and of k unless
  // they are null. The padding of `grad` must be 0. It uses up the products.
  void backward(const Block<S>& grad, const Block<S>& d_x, S* d_y, double* d_k, Prefetcher& ahead) {
    S scale[lanes];
    const bool all_fit =
        d_k ? write_weights<true>(grad, scale, d_k) : write_weights<false>(grad, scale, d_k);
    grid_.multiply_back(x_, scale, d_x, d_y, ahead);
    if (all_fit) return;
    const auto is_unfit = [&](int r, int64_t block) {
      return bit_cast<Bits<V>>(load<S>(grid_.at(r, block))) == bit_cast<Bits<V>>(-V{});
    };
    for_chosen(x_.count, y.count, lanes, is_unfit,
               [&](const PairBatch& pairs) { add_exact_gradients(pairs, grad, d_x, d_y, d_k); });
  }

  // Adds the part of the landmarks' gradients that `backward` only sums up: a multiple of each
  // landmark itself. Call it after a task's last block.
  void finish_task(S* d_y, double* d_k) {
    for (int64_t j = 0; j < y.count; ++j) {
      const BlockTerms<S>& terms = y.terms[j / lanes];
      const S scale = 2 * d_y_terms_[j] * terms.by_norm2[j % lanes] + grid_.take_deferred_scale(j);
      for (int64_t c = j * y.pitch; d_y && c < (j + 1) * y.pitch; c += lanes) {
        add_to(d_y + c, scale * load<S>(y.rows + c));
      }
      if (d_k) *d_k += d_y_terms_[j] * terms.by_k[j % lanes];
    }
    d_y_terms_.clear();
  }

 private:
  static constexpr S kMargin = 0x1p-16;  // relative, and far above the rounding of a pair function

  // The pair function's arguments for a group of rows and a block of landmarks.
  struct Pairs {
    Group product, x, y;

    FMGNN_INLINE Bits<V> fit(const Function& function, int i) const {
      return function.fits(product.part[i], x.part[i], y.part[i]);
    }
  };

  FMGNN_INLINE Pairs pairs_at(int first, int64_t block) const {
    constexpr int N = group;
    const V of_y = load<S>(y.terms[block].term);
    return {FMGNN_EACH(load<S>(grid_.at(first + i, block))),
            FMGNN_EACH(splat<V>(x_terms_.term[first + i])), FMGNN_EACH(of_y)};
  }

  template <int Variant>
  FMGNN_INLINE bool write_for_variant(const Block<S>& out) const {
    if constexpr (Variant + 1 < Function::variants) {
      if (function_.variant() != Variant) return write_for_variant<Variant + 1>(out);
    }
    return write_fitting<Variant>(out);
  }

  // Returns whether all pairs fit. The values of the others are to be overwritten.
  template <int Variant>
  __attribute__((noinline)) bool write_fitting(const Block<S>& out) const {
    const Function function = function_;  // stores to `out` could alias the member
    if (function.variant() != Variant) __builtin_unreachable();
    Bits<V> all_fit = ~Bits<V>{};
    for (int first = 0; first < x_.count; first += group) {
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(first, block);
        const Group values = function.value(pairs.product, pairs.x, pairs.y);
        FMGNN_UNROLL
        for (int i = 0; i < group; ++i) {
          store(out.row[first + i] + block * lanes, values.part[i]);
          all_fit = select(pairs.fit(function, i), all_fit, Bits<V>{});
        }
      }
    }
    return all_lanes(all_fit);
  }

  // Replaces each product by its weight, and sums the gradients of the points' terms. A pair that
  // does not fit gets -0, which adds nothing and marks it; adding 0 keeps the others from that
  // mark. `scale` gets the multiple of each row that its term adds to its gradient. Returns whether
  // all pairs fit.
  template <bool WithK>
  __attribute__((noinline)) bool write_weights(const Block<S>& grad, S* scale, double* d_k) {
    constexpr int N = group;
    const Function function = function_;
    Bits<V> all_fit = ~Bits<V>{};
    V by_k{}, d_x_terms[lanes];
    for (int first = 0; first < lanes; first += group) {
      const Group present = FMGNN_EACH(splat<V>(first + i < x_.count));
      const auto weights = FMGNN_EACH(grid_.at(first + i, 0));
      Group d_x_term{};
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(first, block);
        const Group g = present * FMGNN_EACH(load<S>(grad.row[first + i] + block * lanes));
        const PairAdjoint<Group> d = function.adjoint(pairs.product, pairs.x, pairs.y, g);
        const Group weight = Grid::kWeightFactor * d.product + 0;
        V d_y_term = load<S>(d_y_terms_ + block * lanes);
        FMGNN_UNROLL
        for (int i = 0; i < group; ++i) {
          const Bits<V> fit = pairs.fit(function, i);
          store(weights.part[i] + block * lanes, select(fit, weight.part[i], -V{}));
          d_x_term.part[i] += select(fit, d.x.part[i], V{});
          d_y_term += select(fit, d.y.part[i], V{});
          if (WithK) by_k += select(fit, d.k.part[i], V{});
          all_fit = select(fit, all_fit, Bits<V>{});
        }
        store(d_y_terms_ + block * lanes, d_y_term);
      }
      FMGNN_UNROLL
      for (int i = 0; i < group; ++i) d_x_terms[first + i] = d_x_term.part[i];
    }
    const V sums = lane_sums(d_x_terms);
    store(scale, 2 * sums * load<S>(x_terms_.by_norm2));
    if (WithK) *d_k += lane_sum(by_k + sums * load<S>(x_terms_.by_k));
    return all_lanes(all_fit);
  }

  FMGNN_INLINE PairProducts<W> exact_products(const PairBatch& pairs) const {
    return batch_products(pairs, x_, x_terms_, y);
  }

  __attribute__((noinline)) W exact_values(const PairBatch& pairs) const {
    return function_.exact_value(exact_products(pairs));
  }

  __attribute__((noinline)) void add_exact_gradients(const PairBatch& pairs, const Block<S>& grad,
                                                     const Block<S>& d_x, S* d_y,
                                                     double* d_k) const {
    W incoming{};
    for (int i = 0; i < pairs.count; ++i) incoming[i] = grad.row[pairs.row[i]][pairs.column[i]];
    const ExactAdjoint<W> d = function_.exact_adjoint(exact_products(pairs), incoming);
    const int64_t width = y.width;
    for (int i = 0; i < pairs.count; ++i) {
      const int64_t at = pairs.column[i] * y.pitch;
      const S *const point = x_.row[pairs.row[i]], *const landmark = y.rows + at;
      S* const d_point = d_x.row[pairs.row[i]];
      const double d_xx = d.xx[i], d_yy = d.yy[i], d_product = d.product[i];
      for (int64_t c = 0; c < width; c += kLanes<double>) {
        const W a = load<double>(point + c), b = load<double>(landmark + c);
        const W to_x = d_product * half_slope<Function::product>(a, b);
        const W to_y = d_product * half_slope<Function::product>(b, a);
        store(d_point + c, load<double>(d_point + c) + 2 * (d_xx * a + to_x));
        if (d_y) store(d_y + at + c, load<double>(d_y + at + c) + 2 * (d_yy * b + to_y));
      }
      if (d_k) *d_k += d.k[i];
    }
  }

  Function function_;
  Block<S> x_;
  BlockTerms<S> x_terms_;
  Grid grid_;
  Buffer<S> d_y_terms_;
};

}  // namespace fmgnn::FMGNN_TARGET
