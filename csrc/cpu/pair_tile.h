// A pair function (see math/pair_function.h) of one block of rows and all landmarks.
//
// For each block, call `multiply` and then `write_values`, `backward` or both.
#pragma once

#include <algorithm>

#include "cpu/arcs.h"
#include "cpu/exact_pairs.h"
#include "cpu/pair_grid.h"

namespace fmgnn::FMGNN_TARGET {

template <class Function>
concept HasSpareDigits = requires(Function function) { function.use_spare_digits(); };

template <class Function>
concept HasArcs = requires(Function function) { FlatArcs(function.metric()); };

template <class Function>
inline constexpr PairProduct kExactProduct = Function::product;
template <class Function>
  requires requires { Function::exact_product; }
inline constexpr PairProduct kExactProduct<Function> = Function::exact_product;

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
  void pack(ProductForm form = ProductForm::by_matrices) {
    y.pack(function_);
    grid_.pack(function_, form);
  }

  // The arithmetic hides the wait for the memory that `ahead` fetches.
  void multiply(const Block<S>& x, Prefetcher& ahead, ProductForm form = ProductForm::by_matrices) {
    x_ = x;
    x_terms_.measure(x, y.width, function_);
    grid_.multiply(x, x_terms_, function_, form, ahead);
  }

  // The padding of each row repeats its last value.
  void write_values(const Block<S>& out) const {
    if (write_fitting(out)) return;
    const auto is_unfit = [&](int r, int64_t block) { return ~fit_at(r, block); };
    for_chosen(first_rows(x_.count), y.count, lanes, is_unfit, [&](const PairBatch& pairs) {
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
    for_chosen(first_rows(x_.count), y.count, lanes, is_unfit,
               [&](const PairBatch& pairs) { add_exact_gradients(pairs, grad, d_x, d_y, d_k); });
  }

  // Adds the part of the landmarks' gradients that `backward` only sums up: a multiple of each
  // landmark itself. Call it after a task's last block.
  void finish_task(S* d_y, double* d_k) {
    for (int64_t j = 0; j < y.count; ++j) {
      const BlockTerms<S>& terms = y.terms[j / lanes];
      grid_.add_deferred(j, 2 * d_y_terms_[j] * terms.by_norm2[j % lanes], d_y);
      if (d_k) *d_k += d_y_terms_[j] * terms.by_k[j % lanes];
    }
    d_y_terms_.clear();
  }

 private:
  // The pair function's arguments for a group of rows and a block of landmarks.
  struct Pairs {
    Group product, x, y;

    FMGNN_INLINE Bits<V> fit(const Function& function, int i) const {
      return function.fits(product.part[i], x.part[i], y.part[i]);
    }
  };

  // Those of the rows from `first`, as a function of a block.
  FMGNN_INLINE auto pairs_from(int first) const {
    constexpr int N = group;
    // GCC would copy a captured bundle through memory in halves, which stalls each load.
    return [products = grid_.at(first, 0), stride = grid_.at(1, 0) - grid_.at(0, 0),
            of_x = x_terms_.term + first, terms = &y.terms[0]](int64_t block)
               __attribute__((always_inline)) {
                 const V of_y = load<S>(terms[block].term);
                 return Pairs{FMGNN_EACH(load<S>(products + i * stride + block * lanes)),
                              FMGNN_EACH(splat<V>(of_x[i])), FMGNN_EACH(of_y)};
               };
  }

  // Returns whether all pairs fit. The values of the others are to be overwritten.
  bool write_fitting(const Block<S>& out) const {
    if constexpr (HasArcs<Function>) {
      const Metric<S>& metric = function_.metric();
      if (metric.flat) return write_arcs<FlatArcs>(out);
      return metric.k < 0 ? write_arcs<BallArcs>(out) : write_arcs<SphereArcs>(out);
    } else {
      return write_variant<0>(out);
    }
  }

  template <class Arcs>
  __attribute__((noinline)) bool write_arcs(const Block<S>& out) const {
    const Function function = function_;  // stores to `out` could alias the member
    const Arcs arcs(function.metric());
    return write_groups(
        out, function, [&](const Pairs& p, Group& values) __attribute__((always_inline)) {
          return arcs.write(function.sin2(p.product, p.x, p.y), values) && !Function::cancels;
        });
  }

  template <int Variant>
  __attribute__((noinline)) bool write_variant(const Block<S>& out) const {
    if constexpr (Variant + 1 < Function::variants) {
      if (function_.variant() != Variant) return write_variant<Variant + 1>(out);
    }
    const Function function = function_;  // stores to `out` could alias the member
    if (function.variant() != Variant) __builtin_unreachable();
    return write_groups(out, function,
                        [&](const Pairs& p, Group& values) __attribute__((always_inline)) {
                          values = function.value(p.product, p.x, p.y);
                          return false;
                        });
  }

  // `write(pairs, values)` returns true if it knows that the pairs fit.
  template <class Write>
  FMGNN_INLINE bool write_groups(const Block<S>& out, const Function& function, Write write) const {
    constexpr int N = group;
    const int64_t blocks = y.blocks;
    Bits<V> all_fit = ~Bits<V>{};
    for (int first = 0; first < x_.count; first += group) {
      const auto rows = FMGNN_EACH(out.row[first + i]);
      const auto pairs_at = pairs_from(first);
      for (int64_t block = 0; block < blocks; ++block) {
        const Pairs pairs = pairs_at(block);
        Group values;
        if (!write(pairs, values)) {
          FMGNN_UNROLL
          for (int i = 0; i < group; ++i)
            all_fit = select(pairs.fit(function, i), all_fit, Bits<V>{});
        }
        FMGNN_UNROLL
        for (int i = 0; i < group; ++i) store(rows.part[i] + block * lanes, values.part[i]);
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
      const auto pairs_at = pairs_from(first);
      Group d_x_term{};
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(block);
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
    return batch_products<true>(pairs, x_, x_terms_, y);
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
        const W to_x = d_product * half_slope<kExactProduct<Function>>(a, b);
        const W to_y = d_product * half_slope<kExactProduct<Function>>(b, a);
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
