// A pair function (see math/pair_function.h) of one block of rows and all landmarks.
//
// For each block, call `multiply` and then `write_values`, `backward` or both.
#pragma once

#include "cpu/bundle.h"
#include "cpu/pair_grid.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
PairProducts<double> pair_products(const S* x, const S* y, int64_t pitch) {
  Vec<double> xx{}, xy{}, yy{}, difference2{};
  for (int64_t c = 0; c < pitch; c += kLanes<double>) {
    const Vec<double> a = load<double>(x + c), b = load<double>(y + c);
    xx += a * a, xy += a * b, yy += b * b, difference2 += (a - b) * (a - b);
  }
  return {lane_sum(xx), lane_sum(xy), lane_sum(yy), lane_sum(difference2)};
}

template <template <class> class FunctionIn, class S>
class PairTile {
  using Function = FunctionIn<S>;
  using Grid = PairGrid<S, Function::product>;
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int group = kRegisters == 32 && lanes >= 4 ? 4 : 2;  // rows side by side
  using Group = Bundle<V, group>;

 public:
  Landmarks<S> y;

  PairTile(int64_t landmarks, int64_t width, const double* k)
      : y(landmarks, width), function_(k), grid_(y), d_y_terms_(y.blocks * lanes) {}

  // Call when `y.rows` has changed.
  void pack() { y.pack(function_); }

  // The arithmetic hides the wait for the memory that `ahead` fetches.
  void multiply(const Block<S>& x, Prefetcher& ahead) {
    x_ = x;
    x_terms_.measure(x, y.pitch, function_);
    grid_.multiply(x, x_terms_.norm2, ahead);
  }

  // The padding of each row repeats its last value.
  void write_values(const Block<S>& out) const {
    if (write_for_variant<0>(out)) return;
    for_unfit(
        [&](int r, int64_t j) { out.row[r][j] = S(function_.exact_value(exact_products(r, j))); });
  }

  // Writes the rows' gradients, and adds to those of the landmarks ([count][pitch]) and of k unless
  // they are null. The padding of `grad` must be 0. It uses up the products.
  void backward(const Block<S>& grad, const Block<S>& d_x, S* d_y, double* d_k, Prefetcher& ahead) {
    S scale[lanes];
    const bool all_fit =
        d_k ? write_weights<true>(grad, scale, d_k) : write_weights<false>(grad, scale, d_k);
    grid_.multiply_back(x_, scale, d_x, d_y, ahead);
    if (all_fit) return;
    Prefetcher nothing;
    grid_.multiply(x_, x_terms_.norm2, nothing);  // the weights have replaced the products
    for_unfit([&](int r, int64_t j) {
      if (j < y.count) add_exact_gradient(r, j, grad.row[r][j], d_x.row[r], d_y, d_k);
    });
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

  // Replaces each product by its weight, or by 0 if the pair does not fit, and sums the gradients
  // of the points' terms. `scale` gets the multiple of each row that its term adds to its gradient.
  // Returns whether all pairs fit.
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
        const Group weight = Grid::kWeightFactor * d.product;
        V d_y_term = load<S>(d_y_terms_ + block * lanes);
        FMGNN_UNROLL
        for (int i = 0; i < group; ++i) {
          const Bits<V> fit = pairs.fit(function, i);
          store(weights.part[i] + block * lanes, select(fit, weight.part[i], V{}));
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

  // Calls `run(row, landmark)` for the pairs that do not fit, those in the padding too.
  template <class Run>
  void for_unfit(Run run) const {
    for (int first = 0; first < x_.count; first += group) {
      for (int64_t block = 0; block < y.blocks; ++block) {
        const Pairs pairs = pairs_at(first, block);
        for (int i = 0; i < smaller(group, x_.count - first); ++i) {
          const Bits<V> fit = pairs.fit(function_, i);
          if (all_lanes(fit)) continue;
          for (int lane = 0; lane < lanes; ++lane) {
            if (!fit[lane]) run(first + i, block * lanes + lane);
          }
        }
      }
    }
  }

  PairProducts<double> exact_products(int r, int64_t j) const {
    return pair_products(x_.row[r], y.rows + smaller(j, y.count - 1) * y.pitch, y.pitch);
  }

  void add_exact_gradient(int r, int64_t j, S grad, S* d_x, S* d_y, double* d_k) const {
    const ExactAdjoint d = function_.exact_adjoint(exact_products(r, j), grad);
    for (int64_t c = 0, at = j * y.pitch; c < y.pitch; c += kLanes<double>) {
      const Vec<double> a = load<double>(x_.row[r] + c), b = load<double>(y.rows + at + c);
      const Vec<double> to_x = d.product * half_slope<Function::product>(a, b);
      const Vec<double> to_y = d.product * half_slope<Function::product>(b, a);
      store(d_x + c, load<double>(d_x + c) + 2 * (d.xx * a + to_x));
      if (d_y) store(d_y + at + c, load<double>(d_y + at + c) + 2 * (d.yy * b + to_y));
    }
    if (d_k) *d_k += d.k;
  }

  Function function_;
  Block<S> x_;
  BlockTerms<S> x_terms_;
  Grid grid_;
  Buffer<S> d_y_terms_;
};

}  // namespace fmgnn::FMGNN_TARGET
