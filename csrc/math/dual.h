// Numbers that carry their derivatives in N directions. A row op written on them needs no adjoint.
// That costs N times the arithmetic, which a short formula hides behind the memory traffic.
#pragma once

#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET {

template <class T, int N>
struct Dual {
  T value;
  T slopes[N ? N : 1];

  Dual() = default;
  FMGNN_INLINE Dual(double constant) : value(splat<T>(constant)), slopes{} {}
  template <class Slope>
  FMGNN_INLINE Dual(T value, Slope slope_in) : value(value) {
    FMGNN_UNROLL
    for (int i = 0; i < N; ++i) slopes[i] = slope_in(i);
  }

#define FMGNN_SLOPE(expression) [&](int i) __attribute__((always_inline)) { return expression; }

  static FMGNN_INLINE Dual variable(T value, int direction) {
    return {value, FMGNN_SLOPE(splat<T>(i == direction))};
  }
  // f(this), from f's value and slope here.
  FMGNN_INLINE Dual into(Factor<T> f) const { return {f.value, FMGNN_SLOPE(f.slope * slopes[i])}; }

  friend FMGNN_INLINE Dual operator-(const Dual& a) {
    return {-a.value, FMGNN_SLOPE(-a.slopes[i])};
  }
  friend FMGNN_INLINE Dual operator+(const Dual& a, const Dual& b) {
    return {a.value + b.value, FMGNN_SLOPE(a.slopes[i] + b.slopes[i])};
  }
  friend FMGNN_INLINE Dual operator-(const Dual& a, const Dual& b) {
    return {a.value - b.value, FMGNN_SLOPE(a.slopes[i] - b.slopes[i])};
  }
  friend FMGNN_INLINE Dual operator*(const Dual& a, const Dual& b) {
    return {a.value * b.value, FMGNN_SLOPE(a.slopes[i] * b.value + a.value * b.slopes[i])};
  }
  friend FMGNN_INLINE Dual operator+(double a, const Dual& b) {
    return {a + b.value, FMGNN_SLOPE(b.slopes[i])};
  }
  friend FMGNN_INLINE Dual operator*(double a, const Dual& b) {
    return {a * b.value, FMGNN_SLOPE(a * b.slopes[i])};
  }
  friend FMGNN_INLINE Dual operator/(const Dual& a, const Dual& b) {
    const T inverse = 1 / b.value, ratio = a.value * inverse;
    return {ratio, FMGNN_SLOPE((a.slopes[i] - ratio * b.slopes[i]) * inverse)};
  }
  friend FMGNN_INLINE Dual choose(decltype(T{} < T{}) mask, const Dual& yes, const Dual& no) {
    return {select(mask, yes.value, no.value),
            FMGNN_SLOPE(select(mask, yes.slopes[i], no.slopes[i]))};
  }

#undef FMGNN_SLOPE

  friend FMGNN_INLINE Dual floored(const Dual& a, double floor) {
    return choose(a.value < floor, floor, a);
  }
  // Its slope at 0 is taken as 0, as for the distance of equal points.
  friend FMGNN_INLINE Dual square_root(const Dual& a) {
    const T value = root(a.value);
    return a.into({value, select(value == 0, T{}, 0.5 / value)});
  }
};

// What a formula is given: the inner products, and the op's parameters.
template <class D, int Basis>
struct Given {
  D gram[Basis][Basis];  // set where i <= j and the formula uses it
  D k, scalar;
  const Params<decltype(D::value)>& fixed;
};

// The base of a formula that has just `coefficients(given, out)`. `out` starts as zeros, and takes
// the coefficient of each basis vector, or at [0] a result that is one number.
template <Signature Of>
struct DualShape : RowShape<Of> {
  static constexpr bool on_duals = true;
};

// The row op of such a formula.
template <class Formula>
struct Differentiated : Formula {
  static constexpr bool needs_double = true;
  static constexpr int basis = Formula::basis;
  template <class T>
  using Gram = typename Formula::template Gram<T>;
  template <class T>
  using Out = typename Formula::template Out<T>;

  template <class T>
  static FMGNN_INLINE void forward(const Gram<T>& gram, const Params<T>& p, Out<T>& out) {
    Dual<T, 0> results[basis];
    evaluate(gram, p, results);
    FMGNN_UNROLL
    for (int i = 0; i < basis; ++i) out[0][i] = results[i].value;
  }

  template <class T>
  static FMGNN_INLINE void backward(const Gram<T>& gram, const Params<T>& p, const Out<T>& d_out,
                                    Out<T>& out, Gram<T>& d_gram, T* d_params) {
    constexpr int directions = direction(basis - 1, basis);
    Dual<T, directions> results[basis];
    evaluate(gram, p, results);
    T sums[directions] = {};
    FMGNN_UNROLL
    for (int i = 0; i < (Formula::outputs ? basis : 1); ++i) {
      out[0][i] = results[i].value;
      FMGNN_UNROLL
      for (int d = 0; d < directions; ++d) sums[d] += d_out[0][i] * results[i].slopes[d];
    }
    FMGNN_UNROLL
    for (int i = 0; i < Formula::params; ++i) d_params[i] += sums[i];
    for_products([&]<int I, int J>() { d_gram[I][J] += sums[direction(I, J)]; });
  }

 private:
  // The parameters come first, then the products in use, row by row.
  static consteval int direction(int i, int j) {
    int before = Formula::params;
    for (int at = 0; at < i * basis + j; ++at) {
      before += at / basis <= at % basis && Formula::uses(at / basis, at % basis);
    }
    return before;
  }

  template <int At = 0, class Run>
  static FMGNN_INLINE void for_products(Run run) {
    constexpr int i = At / basis, j = At % basis;
    if constexpr (i <= j && Formula::uses(i, j)) run.template operator()<i, j>();
    if constexpr (At + 1 < basis * basis) for_products<At + 1>(run);
  }

  template <class T, class D>
  static FMGNN_INLINE void evaluate(const Gram<T>& gram, const Params<T>& p, D (&out)[basis]) {
    const D scalar = Formula::has_scalar ? D::variable(p.scalar, 1) : D(0);
    Given<D, basis> given{{}, D::variable(p.k[0], 0), scalar, p};
    for_products(
        [&]<int I, int J>() { given.gram[I][J] = D::variable(gram[I][J], direction(I, J)); });
    FMGNN_UNROLL
    for (int i = 0; i < basis; ++i) out[i] = 0;
    Formula::coefficients(given, out);
  }
};

}  // namespace fmgnn::FMGNN_TARGET
