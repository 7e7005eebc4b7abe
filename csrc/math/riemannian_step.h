// A step of Riemannian Adam or SGD on one row (docs/optim.md). Every vector on the way is a
// combination of the point, its momentum and its gradient. So the manifold's row formulas run one
// after another on coefficients, and the row is read and written only once.
#pragma once

#include "generated/calls/riemannian_step.h"
#include "math/lorentz.h"
#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET {

struct StereographicSteps {
  using Gradient = stereographic::Egrad2rgrad;
  using Inner = stereographic::Inner;
  using Retract = stereographic::Retr;
  using Transport = stereographic::Transp;
};

struct LorentzSteps {
  using Gradient = lorentz::Egrad2rgrad;
  using Inner = lorentz::Inner;
  using Retract = lorentz::Expmap;
  using Transport = lorentz::Transp;
};

// On the hyperboloid the coefficients are those of the space parts, and the time stands apart.
template <class T>
struct Combination {
  T of[3], time;

  friend FMGNN_INLINE Combination operator+(const Combination& a, const Combination& b) {
    return {{a.of[0] + b.of[0], a.of[1] + b.of[1], a.of[2] + b.of[2]}, a.time + b.time};
  }
  friend FMGNN_INLINE Combination operator*(const Combination& a, auto scale) {
    return {{a.of[0] * scale, a.of[1] * scale, a.of[2] * scale}, a.time * scale};
  }
};

// A pass (skeleton.h) from the point, the momentum and the gradient to the first two, updated.
template <class Steps>
struct RiemannianStep {
  static constexpr bool has_time = Steps::Transport::has_time;
  using Op = RowShape<Signature{.second = Second::vector, .has_z = true, .has_time = has_time}>;
  static constexpr bool backward = true;  // as in backward, each target goes to its own operand
  static constexpr int sources = Op::basis, targets = 2;

  static FMGNN_INLINE constexpr bool uses(int i, int j) { return Op::uses(i, j); }

  // `step_size(square)` turns the squared length of the gradient into the row's step size.
  template <class T, class StepSize>
  static FMGNN_INLINE void coefficients(const Params<T>& params, const StepRates& rates,
                                        bool nesterov, StepSize step_size,
                                        RowState<RiemannianStep, T>& row) {
    const Span<T> span{row, params};
    const Combination<T> x = span.source(0), old_momentum = span.source(1);
    const Combination<T> gradient =
        span.template apply<typename Steps::Gradient>(x, span.source(2) + x * rates.weight_decay);
    const T square = has_time ? span.template apply<typename Steps::Inner>(gradient, gradient)
                              : span.template apply<typename Steps::Inner>(x, gradient, gradient);
    const Combination<T> momentum =
        old_momentum * rates.momentum_decay + gradient * rates.momentum_gain;
    const Combination<T> direction =
        nesterov ? gradient + momentum * rates.momentum_decay : momentum;
    // Far out on the hyperboloid, rounding can leave the square below zero.
    const Combination<T> y = span.template apply<typename Steps::Retract>(
        x, direction * -step_size(at_least(square, 0)));
    const Combination<T> results[] = {
        y, span.template apply<typename Steps::Transport>(x, y, momentum)};
    FMGNN_UNROLL
    for (int t = 0; t < targets; ++t) {
      FMGNN_UNROLL
      for (int s = 0; s < 3; ++s) row.coefficients[t][s] = results[t].of[s];
      if constexpr (has_time) row.coefficients[t][Op::time] = results[t].time;
    }
  }

 private:
  template <class T>
  struct Span {
    const RowState<RiemannianStep, T>& row;
    const Params<T>& params;

    FMGNN_INLINE Combination<T> source(int i) const {
      Combination<T> unit{};
      unit.of[i] = splat<T>(1);
      if constexpr (has_time) unit.time = row.dots[i][Op::time];
      return unit;
    }

    FMGNN_INLINE T product(const Combination<T>& a, const Combination<T>& b) const {
      T sum{};
      FMGNN_UNROLL
      for (int i = 0; i < 3; ++i) {
        T with_b{};
        FMGNN_UNROLL
        for (int j = 0; j < 3; ++j) with_b += row.dots[i < j ? i : j][i < j ? j : i] * b.of[j];
        sum += a.of[i] * with_b;
      }
      return sum;
    }

    // The result of a row op on these vectors: a number, or another combination.
    template <class Formula>
    FMGNN_INLINE auto apply(const Combination<T>& x, const Combination<T>& y,
                            const Combination<T>& z = Combination<T>{}) const {
      constexpr int basis = Formula::basis, vectors = basis - has_time;
      Combination<T> v[4] = {x, y, z};
      if constexpr (Formula::y_sign != 0) v[Formula::inputs] = x + y * double(Formula::y_sign);
      T gram[basis][basis] = {}, out[1][basis];
      FMGNN_UNROLL
      for (int i = 0; i < vectors; ++i) {
        FMGNN_UNROLL
        for (int j = i; j < vectors; ++j) gram[i][j] = product(v[i], v[j]);
        if constexpr (has_time) gram[i][Formula::time] = v[i].time;
      }
      Differentiated<Formula>::forward(gram, params, out);
      if constexpr (Formula::outputs == 0) {
        return out[0][0];
      } else {
        Combination<T> result{};
        FMGNN_UNROLL
        for (int i = 0; i < vectors; ++i) result = result + v[i] * out[0][i];
        if constexpr (has_time) result.time = out[0][Formula::time];
        return result;
      }
    }
  };
};

}  // namespace fmgnn::FMGNN_TARGET
