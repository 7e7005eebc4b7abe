// The row ops of the layers on images: the ball's ReLU, and the batch norm of either model
// (docs/vision.md). A batch norm's mean and center are the same for all rows.
#pragma once

#include "math/lorentz_space.h"
#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET::images {

// Basis: x and its positive part. The result is exp0(relu(log0 x)).
struct PoincareRelu : DualShape<Signature{.rectified = true}> {
  static constexpr Float32Zone float32_zone{1};

  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D z = g.k * g.gram[0][0], log = z.into(log_ratio(z.value, g.k.value));
    const D kept = g.k * g.gram[1][1] * log * log;
    out[1] = log * kept.into(projected_exp(kept.value, g.k.value < 0, g.fixed.rim));
  }
};

// A point x of the ball as seen from the mean m: w = (-m) ⊕ x = of_x x + of_mean m.
template <class D>
struct FromMeanInBall {
  D of_x, of_mean;
  D square;  // ‖w‖²
  D log;     // log0(w) = log w

  template <int B>
  FMGNN_INLINE explicit FromMeanInBall(const Given<D, B>& g) {
    const D difference2 = g.gram[0][0] - 2 * g.gram[0][1] + g.gram[1][1];
    const D mean_denom = stereographic::conformal_denom(g, 1), k_difference2 = g.k * difference2;
    const D both_denoms = mean_denom * stereographic::conformal_denom(g, 0);
    const D inverse = D(1) / stereographic::denominator(g, both_denoms, k_difference2);
    of_x = mean_denom * inverse, of_mean = (k_difference2 - mean_denom) * inverse;
    square = difference2 * inverse;
    const D denom = both_denoms * inverse;  // 1 + k‖w‖²
    log = denom.into(log_ratio(g.k.value * square.value, Conformal(denom.value, 0), g.k.value));
  }
};

// Basis: x, the mean. The result is their squared distance.
struct PoincareDeviation : DualShape<Signature{.second = Second::bias, .outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const FromMeanInBall<D> w(g);
    out[0] = 4 * w.square * w.log * w.log;
  }
};

// Basis: x, the mean m, the center c. The result is c ⊕ exp0(scale · gyr[c, -m] log0(w)).
struct PoincareRecenter
    : DualShape<Signature{.second = Second::bias, .has_z = true, .has_scalar = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const FromMeanInBall<D> w(g);
    // These inner products are times k.
    const D mm = g.k * g.gram[1][1], mc = g.k * g.gram[1][2], cc = g.k * g.gram[2][2];
    const D mw = g.k * g.gram[0][1] * w.of_x + mm * w.of_mean;
    const D cw = g.k * g.gram[0][2] * w.of_x + mc * w.of_mean, ww = g.k * w.square;
    // The gyration turns w into w + to_center c - from_mean m, which is as long.
    const D twice = D(2) / floored(1 + (2 * mc + mm * cc), kConformalDenomFloor);
    const D to_center = twice * ((1 + 2 * mc) * mw - mm * cw), from_mean = twice * (mw * cc + cw);
    const D tangent = g.scalar * w.log;
    const D step = tangent * stereographic::long_exp(g, ww * tangent * tangent);
    const Products<D> z{cc, step * (cw + to_center * cc - from_mean * mc), ww * step * step};
    const stereographic::MobiusSum<D> sum(z, g.fixed.rim);
    const D of_turned = sum.of_y * step;
    out[0] = of_turned * w.of_x;
    out[1] = of_turned * (w.of_mean - from_mean);
    out[2] = of_turned * to_center + sum.of_x;
  }
};

// A point x of the hyperboloid as seen from the mean m: w = translate(-m, x) = x + of_mean m.
template <class D>
struct FromMeanOnHyperboloid {
  D of_mean;
  D square;  // ‖w‖²
  D log;     // logmap0(w) = log w

  template <int B>
  FMGNN_INLINE explicit FromMeanOnHyperboloid(const Given<D, B>& g) {
    const D x_cosh = lorentz_space::cosh_of(g.gram[0][0], g.k);
    const D mean_inverse = D(1) / (1 + lorentz_space::cosh_of(g.gram[1][1], g.k));
    of_mean = -(x_cosh + g.k * g.gram[0][1] * mean_inverse);
    const D upright = g.gram[0][0] / (1 + x_cosh) + g.gram[1][1] * mean_inverse * x_cosh;
    const D rise = floored(upright - g.gram[0][1], 0), q = -(g.k * rise);
    square = rise * (2 + q), log = q.into(lorentz::arc_ratio(q.value));
  }
};

// Basis: x, the mean. The result is their distance.
struct LorentzDeviation : DualShape<Signature{.second = Second::bias, .outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const FromMeanOnHyperboloid<D> w(g);
    out[0] = square_root(w.square) * w.log;
  }
};

// Basis: x, the mean, the center c. The result is translate(c, expmap0(scale · logmap0(w))).
struct LorentzRecenter
    : DualShape<Signature{.second = Second::bias, .has_z = true, .has_scalar = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const FromMeanOnHyperboloid<D> w(g);
    const D tangent = g.scalar * w.log, z = -(g.k * w.square * tangent * tangent);
    const lorentz::Boost boost(z.value);
    out[0] = tangent * z.into(boost.sinh);
    out[1] = out[0] * w.of_mean;
    const D along = out[0] * g.gram[0][2] + out[1] * g.gram[1][2];
    out[2] = z.into(boost.cosh) - g.k * along / (1 + lorentz_space::cosh_of(g.gram[2][2], g.k));
  }
};

}  // namespace fmgnn::FMGNN_TARGET::images
