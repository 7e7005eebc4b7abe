// geoopt's methods of the κ-stereographic model that point_ops.h lacks. docs/geoopt.md has the
// formulas.
#pragma once

#include "math/dual.h"
#include "math/mobius.h"

namespace fmgnn::FMGNN_TARGET::stereographic {

// 1 + k‖vector i‖², which is 2/λ.
template <class D, int B>
FMGNN_INLINE D conformal_denom(const Given<D, B>& g, int i) {
  return floored(1 + g.k * g.gram[i][i], kConformalDenomFloor);
}

// The factor that keeps a result with k‖result‖² = z inside the rim.
template <class D, int B>
FMGNN_INLINE D projection(const Given<D, B>& g, const D& z) {
  return z.into(Shorten(z.value, g.fixed.rim));
}

// A step from one side of the ball to the other is twice as long as one from the origin.
template <class D, int B>
FMGNN_INLINE D long_exp(const Given<D, B>& g, const D& z) {
  return z.into(free_exp<3>(z.value, g.fixed.k[0] < 0));
}

// The denominator of (-x) ⊕ y, in the form that does not cancel; `k_difference2` is k‖x - y‖².
template <class D, int B>
FMGNN_INLINE D denominator(const Given<D, B>& g, const D& both_denoms, const D& k_difference2) {
  const D expanded = 1 + g.k * (2 * g.gram[0][1] + g.k * g.gram[0][0] * g.gram[1][1]);
  return choose(2 * k_difference2.value < both_denoms.value, both_denoms - k_difference2,
                floored(expanded, kConformalDenomFloor));
}

// x ⊕ y = of_x x + of_y y, shortened into the rim, from k‖x‖², k<x, y> and k‖y‖².
template <class D>
struct MobiusSum {
  D of_x, of_y;
  D z;  // k‖x ⊕ y‖²

  FMGNN_INLINE MobiusSum(const Products<D>& products, Limit rim) {
    const MobiusTerms<D> terms(products);
    const D inverse = D(1) / floored(terms.below, kConformalDenomFloor);
    const D z_before = (products.xx + 2 * products.xy + products.yy) * inverse;
    const D shorten = z_before.into(Shorten(z_before.value, rim)), scale = shorten * inverse;
    of_x = scale * terms.of_x, of_y = scale * terms.of_y, z = z_before * shorten * shorten;
  }
};

// Basis: x, u.
struct Expmap : DualShape<Signature{.second = Second::vector}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D inverse = D(1) / conformal_denom(g, 0), zu = g.k * g.gram[1][1];
    const D step = long_exp(g, zu * inverse * inverse) * inverse;
    const Products<D> z{g.k * g.gram[0][0], g.k * g.gram[0][1] * step, zu * step * step};
    const MobiusSum<D> sum(z, g.fixed.rim);
    out[0] = sum.of_x, out[1] = sum.of_y * step;
  }
};

// Basis: x, y, x - y. With c = 1 + k‖x‖², (-x) ⊕ y = (k‖x - y‖² x - c (x - y)) / denominator.
struct Logmap : DualShape<Signature{.second = Second::difference}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D c = conformal_denom(g, 0), both_denoms = c * conformal_denom(g, 1),
            k_difference2 = g.k * g.gram[2][2];
    const D inverse = D(1) / denominator(g, both_denoms, k_difference2),
            sum_denom = both_denoms * inverse;
    const auto log =
        log_ratio(k_difference2.value * inverse.value, Conformal(sum_denom.value, 0), g.fixed.k[0]);
    const D scale = c * sum_denom.into(log) * inverse;
    out[0] = scale * k_difference2;
    out[2] = -(scale * c);
  }
};

// Basis: x, y, v, x - y. The result is gyr[y, -x] v λ_x/λ_y.
struct Transp : DualShape<Signature{.second = Second::difference, .has_z = true}> {
  static FMGNN_INLINE constexpr bool uses(int i, int j) {
    return RowShape::uses(i, j) && !(i == 2 && j == 2);
  }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D x_denom = conformal_denom(g, 0), y_denom = conformal_denom(g, 1),
            xv = g.k * g.gram[0][2];
    const D yv = g.k * g.gram[1][2];
    out[2] = y_denom / x_denom;
    const D scale = 2 * out[2] / denominator(g, x_denom * y_denom, g.k * g.gram[3][3]);
    out[0] = -(scale * (yv + xv * g.k * g.gram[1][1]));
    out[1] = scale * (xv + g.k * (2 * xv * g.gram[0][1] - yv * g.gram[0][0]));
  }
};

// Basis: x, v. The result is v (1 + k‖x‖²) for Power 1, and v/λ² for Power 2.
template <int Power>
struct Rescale : DualShape<Signature{.second = Second::vector}> {
  static FMGNN_INLINE constexpr bool uses(int, int j) { return j == 0; }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D c = conformal_denom(g, 0);
    out[1] = Power == 1 ? c : 0.25 * c * c;
  }
};

using Transp0 = Rescale<1>;
using Egrad2rgrad = Rescale<2>;

// Basis: x, u, v.
struct Inner : DualShape<Signature{.second = Second::vector, .has_z = true, .outputs = 0}> {
  static FMGNN_INLINE constexpr bool uses(int i, int j) { return j == 0 || (i == 1 && j == 2); }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D c = conformal_denom(g, 0);
    out[0] = 4 * g.gram[1][2] / (c * c);
  }
};

// Basis: x, u, x + u.
struct Retr : DualShape<Signature{.second = Second::sum}> {
  static FMGNN_INLINE constexpr bool uses(int i, int) { return i == 2; }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[2] = projection(g, g.k * g.gram[2][2]);
  }
};

// exp(r log x)
struct MobiusScalarMul : DualShape<Signature{.has_scalar = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D& r = g.scalar;
    const D z = g.k * g.gram[0][0], tangent = r * z.into(log_ratio(z.value, g.fixed.k[0]));
    const D point = tangent * long_exp(g, z * tangent * tangent);
    out[0] = point * projection(g, z * point * point);
  }
};

}  // namespace fmgnn::FMGNN_TARGET::stereographic
