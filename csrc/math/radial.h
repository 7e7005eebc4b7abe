// Maps that only rescale a vector v. Each is its factor, as a function of z = k‖v‖².
#pragma once

#include "math/elementary.h"

namespace fmgnn::FMGNN_TARGET {

// The range of z that a limit allows: the lower end binds in a ball, the upper on a sphere.
struct Limit {
  double ball, sphere;
};
FMGNN_INLINE constexpr Limit reach_limit() { return {-2.0 * 2.0, 1.0 * 1.0}; }
FMGNN_INLINE constexpr Limit step_limit() { return {-1.0 * 1.0, 0.4 * 0.4}; }
// On points, at reach + 0.1: -tanh²(2.1) and tan²(1.1).
FMGNN_INLINE constexpr Limit cap_limit() { return {-0.9417769612768031, 3.8602805107518403}; }

// Shortens v, if need be, into the limit.
template <class T>
struct Shorten : Factor<T> {
  T z_after;

  Shorten() = default;
  FMGNN_INLINE Shorten(T z, Limit limit) {
    const Scalar<T> low = limit.ball, high = limit.sphere;
    this->value = splat<T>(1), this->slope = T{}, z_after = z;
    if (all_lanes((z >= low) & (z <= high))) return;  // the usual case needs no root
    z_after = at_most(at_least(z, low), high);
    const T inverse = 1 / z;
    this->value = select(z_after == z, splat<T>(1), root(z_after * inverse));
    this->slope = select(z_after == z, T{}, Scalar<T>(-0.5) * this->value * inverse);
  }

  FMGNN_INLINE T back(T d_value, T d_z_after) const {
    return select(this->value == 1, d_z_after, d_value * this->slope);
  }
};

// exp_k of v shortened into the limit.
template <class T>
FMGNN_INLINE Factor<T> limited_exp(T z, Limit limit) {
  const Shorten<T> shorten(z, limit);
  const Factor<T> tan = tan_ratio(shorten.z_after);
  return {shorten.value * tan.value, shorten.back(tan.value, tan.slope)};
}

// exp_k with no limit, for doubles. Past tan_ratio's range it starts from a part of the angle.
// `ball` is a bool, or a mask of lanes.
template <int Doublings = 2, class T, class Mask>
FMGNN_INLINE Factor<T> free_exp(T z, Mask ball) {
  static_assert(kIsDouble<T>);
  constexpr double part = 1.0 / (1 << Doublings);
  const auto near = (z >= -4) & (z <= 1);
  if constexpr (!std::is_floating_point_v<T>) {  // on a GPU the threads would part ways
    if (all_lanes(near)) return tan_ratio(z);
  }
  const T length = root(magnitude(z));
  const T turns = (length * (1 / kPi) + kRounder<T>)-kRounder<T>;
  // Results in a ball are shortened to 1 - 1e-5 or less, and tanh(8) lies beyond that.
  const T reduced = select(ball, at_most(length, 2 / part), length - turns * kPi);
  const T sign = select(ball, splat<T>(-1), splat<T>(1));
  const Factor<T> ratio = tan_ratio(select(near, z, (sign * part * part) * reduced * reduced));
  T tan = part * reduced * ratio.value;
  FMGNN_UNROLL
  for (int doubling = 0; doubling < Doublings; ++doubling) {
    const T below = 1 - sign * tan * tan;
    tan = 2 * tan / select(below == 0, splat<T>(1e-16), below);  // finite on the pole
  }
  const T value = tan / length;
  const T secant2 = select((sign < 0) & (reduced < length), T{}, 1 + sign * tan * tan);
  return {select(near, ratio.value, value), select(near, ratio.slope, (secant2 - value) / (2 * z))};
}

// The same, with the point then shortened into the rim of a ball.
template <class T, class Mask>
FMGNN_INLINE Factor<T> projected_exp(T z, Mask ball, Limit rim) {
  const Factor<T> exp = free_exp(z, ball);
  const Shorten<T> shorten(z * exp.value * exp.value, rim);
  const T value = shorten.value * exp.value;
  return {value, select(shorten.value == 1, exp.slope, -0.5 * value / z)};
}

inline constexpr double kConformalDenomFloor = 0x1p-54;  // below all that 1 + z > 0 can round to

// 1/(1 + z), which is half the conformal factor. A point on or outside the ball gets a large
// constant, so its `log_slope`, the derivative of log(1 + z), is 0.
template <class T>
struct Conformal {
  T inverse, log_slope;

  FMGNN_INLINE explicit Conformal(T z) : Conformal(1 + z, kConformalDenomFloor) {}
  // From a `conformal_denom` = 1 + z that is known better than z.
  FMGNN_INLINE Conformal(T conformal_denom, Scalar<T> floor)
      : inverse(1 / at_least(conformal_denom, floor)),
        log_slope(select(conformal_denom < floor, T{}, inverse)) {}
};

// log_k. Only the sign of `k` is used.
template <class T, class K>
FMGNN_INLINE Factor<T> log_ratio(T z, Conformal<T> conformal, K k) {
  using S = Scalar<T>;
  const T tail = artan_tail(z);
  const Factor<T> series{1 - z * tail, S(0.5) * (tail - conformal.inverse)};
  if (all_lanes(k == 0)) return series;
  const T size = magnitude(z), length = root(size), twice = 2 * conformal.inverse;
  const T value = angle(length * twice, size * twice, k < 0) / (2 * length);
  const auto near = size < S(kArtanTailRange);
  return {select(near, series.value, value),
          select(near, series.slope, (conformal.log_slope - value) / (2 * z))};
}

template <class T, class K>
FMGNN_INLINE Factor<T> log_ratio(T z, K k) {
  return log_ratio(z, Conformal<T>(z), k);
}

}  // namespace fmgnn::FMGNN_TARGET
