// Signed distances to hyperplanes, and the Poincaré linear layer's point (docs/formulas.md).
// From the product P of a point with a plane's normal, every form of logit is
//
//     plane.scale · arsin_k(point.gain · plane.gain · P - point.height · plane.offset)
#pragma once

#include "generated/calls/plane_logits.h"
#include "math/lorentz.h"

namespace fmgnn::FMGNN_TARGET {

// sin_k(r)/r and cos_k(r) at z = k r², for doubles. In a ball √-k r stops at 300.
template <class D>
struct Sine {
  D ratio, cosine;

  FMGNN_INLINE Sine(const D& z, bool ball) {
    if (ball) {
      const D square = -floored(z, -300.0 * 300.0);
      const lorentz::Boost boost(square.value);
      ratio = square.into(boost.sinh), cosine = square.into(boost.cosh);
    } else {  // from the tangent of half the angle
      const D quarter = 0.25 * z, tan = quarter.into(free_exp(quarter.value, false));
      const D inverse = D(1) / (1 + quarter * tan * tan);
      ratio = tan * inverse, cosine = -1 + 2 * inverse;
    }
  }
};

// A point's terms and their slopes in z = k‖x‖², in double.
template <class T>
struct PointOverPlanes {
  Factor<T> gain, height;

  FMGNN_INLINE PointOverPlanes(T z, Planes form) {
    if (form == Planes::lorentz) {
      const T time = root(at_least(1 - z, 0));
      gain = {splat<T>(1), T{}}, height = {time, select(time == 0, T{}, -0.5 / time)};
    } else {
      const Conformal<T> conformal(z);
      gain = {2 * conformal.inverse, -2 * conformal.inverse * conformal.log_slope};
      height = {gain.value - 1, gain.slope};
    }
  }

  // Those of the point expmap0(x). The gain is for products with x itself.
  static FMGNN_INLINE PointOverPlanes of_tangent(T z, bool ball, Limit rim) {
    const Factor<T> exp = projected_exp(z, ball, rim);
    const T of_point = exp.value * (exp.value + 2 * z * exp.slope);
    PointOverPlanes point(z * exp.value * exp.value, Planes::hnn);
    point.height.slope *= of_point;
    point.gain = {point.gain.value * exp.value,
                  point.gain.value * exp.slope + point.gain.slope * of_point * exp.value};
    return point;
  }
};

// A plane's terms, on dual numbers in double.
template <class D>
struct Plane {
  D gain, offset, scale;

  FMGNN_INLINE Plane(const D& size, const D& given_offset, const D& k, bool ball, Planes form)
      : gain(1), offset(given_offset), scale(size) {
    if (form == Planes::ganea) return;
    const double unit = form == Planes::lorentz ? 1 : 2;
    const D distance = unit * given_offset, norm = square_root(floored(size, 1e-30));
    const Sine<D> sine(k * distance * distance, ball);
    gain = sine.cosine / norm, offset = distance * sine.ratio, scale = unit * norm;
  }
};

// The largest |u| that arsin_k takes: 1/√k on a sphere, and elsewhere one whose square is finite.
template <class S>
FMGNN_INLINE S largest_sine(const Metric<S>& m) {
  const S far = kIsDouble<S> ? 1e100 : 1e15;
  return at_most(m.inverse_root_k * (m.k > 0 ? 1 : far), far);
}

// arsin_k(u): half the arc whose half has the sine u.
template <class T>
class Arcsine {
  using S = Scalar<T>;

 public:
  FMGNN_INLINE Arcsine(T u, const Metric<S>& m, S largest)
      : m_(m),
        half_(select(u < 0, splat<T>(-0.5), splat<T>(0.5))),
        size_(at_most(magnitude(u), largest)),
        cosine_(root(at_least(1 - m.k * size_ * size_, 0))),
        slope_(select((size_ == largest) | (cosine_ == 0), T{}, 1 / cosine_)) {}

  FMGNN_INLINE T value() const { return half_ * arc().value(m_); }
  FMGNN_INLINE T by_u() const { return slope_; }
  FMGNN_INLINE T by_k() const { return half_ * arc().by_k(m_); }

 private:
  FMGNN_INLINE Arc<T> arc() const { return Arc<T>::from_half(size_, cosine_); }

  const Metric<S>& m_;
  T half_, size_, cosine_, slope_;
};

// Past this √-k |v| the point lies on the rim, and sinh is an exponential to every digit. So all
// logits of a row may then shrink by one amount, which keeps the direction and spares an overflow.
template <class S>
inline constexpr S kLongestLogit = kIsDouble<S> ? 40 : 20;

// sinh √z / √z = Σ zⁿ/(2n + 1)!
struct SinhSeries {
  static FMGNN_INLINE constexpr double at(int power) { return ExpSeries::at(2 * power + 1); }
};

// A space coordinate sin_k(v) on the hyperboloid. A row's `top` logit first shrinks to `longest`.
template <class T>
struct Coordinate {
  T value, by_logit, by_k;

  FMGNN_INLINE Coordinate(T logit, Scalar<T> top, Scalar<T> longest, Scalar<T> k) {
    const T size = at_least(magnitude(logit) - top + longest, 0);
    const T v = top > longest ? select(logit < 0, -size, size) : logit;
    const T z = -k * v * v;
    // Most logits are short, and their series takes a quarter of the work.
    const Factor<T> ratio = all_lanes(z <= 4) ? polynomial<SinhSeries, kIsDouble<T> ? 12 : 7>(z)
                                              : lorentz::Boost<T>(z).sinh;
    value = v * ratio.value, by_logit = ratio.value + 2 * z * ratio.slope;
    by_k = -v * v * v * ratio.slope;
  }
};

// The factor from space coordinates w to the ball, and inside its rim, at z = k‖w‖² <= 0.
template <class T>
FMGNN_INLINE Factor<T> into_ball(T z, Limit rim) {
  const T time = root(1 - z), factor = 1 / (1 + time);
  const Shorten<T> shorten(z * factor * factor, rim);
  const T value = shorten.value * factor;
  return {value, 0.5 * value * select(shorten.value == 1, factor / time, -1 / z)};
}

}  // namespace fmgnn::FMGNN_TARGET
