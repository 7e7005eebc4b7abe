// The hyperboloid of curvature k < 0, whose points are given by their space coordinates alone.
// docs/lorentz.md has the formulas. Of a point at the distance r from the origin,
//
//     cosh = cosh(√-k r) = √(1 - k‖x‖²)        rise = (cosh - 1)/-k = ‖x‖²/(1 + cosh)
#pragma once

#include "math/lorentz.h"

namespace fmgnn::FMGNN_TARGET::lorentz_space {

template <class D>
FMGNN_INLINE D cosh_of(const D& norm2, const D& k) {
  return square_root(1 + -(k * norm2));
}

template <class D>
FMGNN_INLINE D rise_of(const D& norm2, const D& k) {
  return norm2 / (1 + cosh_of(norm2, k));
}

template <class D>
FMGNN_INLINE D absolute(const D& a) {
  return choose(a.value < 0, -a, a);
}

// 1/√a, and 0 at 0.
template <class D>
FMGNN_INLINE D inverse_root(const D& a) {
  return choose(a.value == 0, 0, D(1) / square_root(a));
}

template <class D, int B>
FMGNN_INLINE PairProducts<D> products_of(const Given<D, B>& g) {
  return {g.gram[0][0], g.gram[0][1], g.gram[1][1], g.gram[2][2]};
}

// What the distance and the angle of two points are made of.
template <class D>
struct Pair {
  D x_cosh, y_cosh;
  // x spans the same area with y as with y - x, and the shorter of those two cancels less.
  decltype(D{}.value < 0) close;
  D with_x, area2;  // <x, the shorter>, and the area's square
  D gap;            // the rise of x less that of y

  FMGNN_INLINE Pair(const PairProducts<D>& p, const D& k)
      : x_cosh(cosh_of(p.xx, k)),
        y_cosh(cosh_of(p.yy, k)),
        close(p.difference2.value < p.yy.value),
        with_x(choose(close, p.xy - p.xx, p.xy)) {
    // Taken from `with_x`, it shares that rounding, which then cancels in the angle.
    gap = choose(close, -(2 * with_x + p.difference2), p.xx - p.yy) / (x_cosh + y_cosh);
    const D shorter2 = choose(close, p.difference2, p.yy);
    area2 = p.xx * shorter2 - with_x * with_x;
    // Far out, the rounding of this difference would push apart the points of one ray.
    const auto rounding = 0x1p-50 * p.xx.value * (shorter2.value + magnitude(with_x.value));
    area2.value = select(area2.value < rounding, decltype(area2.value){}, area2.value);
  }
};

// The rise of a pair's distance. Its value is a sum of positive terms for either sign of <x, y>.
// Its slopes are those of two shorter forms, which lose no more digits than the vectors' sum will:
// (‖x - y‖² + k gap²)/2 for close points, and else (cosh(x) cosh(y) - 1)/-k - <x, y>.
template <class T, int N>
FMGNN_INLINE Dual<T, N> rise_between(const PairProducts<Dual<T, N>>& p, const Dual<T, N>& dual_k) {
  const auto plain = [](const Dual<T, N>& a) { return Dual<T, 0>::variable(a.value, 0); };
  const Pair<Dual<T, 0>> pair({plain(p.xx), plain(p.xy), plain(p.yy), plain(p.difference2)},
                              plain(dual_k));
  const T xx = p.xx.value, xy = p.xy.value, yy = p.yy.value, difference2 = p.difference2.value;
  const T k = dual_k.value, x_cosh = pair.x_cosh.value, y_cosh = pair.y_cosh.value,
          gap = pair.gap.value;
  const auto acute = xy > 0;
  const T spread = 0.5 * (difference2 - k * (gap * gap + 2 * pair.area2.value));
  const T above = select(acute, spread, xx + yy - k * xx * yy);
  const T below = x_cosh * y_cosh + select(acute, -k * xy, splat<T>(1));

  const auto close = pair.close & (difference2 < xx);
  const T half = 0.5 / (x_cosh * y_cosh);
  const T by_xx = select(close, k * gap, y_cosh) * (y_cosh * half);
  const T by_yy = select(close, -k * gap, x_cosh) * (x_cosh * half);
  return {above / below - select(acute, T{}, xy), [&](int i) __attribute__((always_inline)) {
            return by_xx * p.xx.slopes[i] + by_yy * p.yy.slopes[i] +
                   gap * gap * half * dual_k.slopes[i] +
                   select(close, 0.5 * p.difference2.slopes[i], -p.xy.slopes[i]);
          }};
}

template <class T, class K>
FMGNN_INLINE Arc<T> arc_of(T rise, K k) {
  const T sin2 = Scalar<K>(0.5) * rise;
  return {sin2, 1 - k * sin2};
}

template <class D, class K>
FMGNN_INLINE D distance(const PairProducts<D>& p, const D& k, const Metric<K>& metric) {
  const D rise = rise_between(p, k);
  const auto arc = arc_of(rise.value, metric.k);
  return rise.into({arc.value(metric), 0.5 * arc.by_sin2(metric)}) +
         k.into({decltype(k.value){}, arc.by_k(metric)});
}

struct Expmap0 : DualShape<Signature{}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D z = -(g.k * g.gram[0][0]);
    out[0] = z.into(lorentz::Boost(z.value).sinh);
  }
};

struct Logmap0 : DualShape<Signature{}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D q = -(g.k * rise_of(g.gram[0][0], g.k));
    out[0] = q.into(lorentz::arc_ratio(q.value));
  }
};

struct Rise : DualShape<Signature{.outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = rise_of(g.gram[0][0], g.k);
  }
};

struct ToBall : DualShape<Signature{}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D scale = D(1) / (1 + cosh_of(g.gram[0][0], g.k));
    const D z = g.k * g.gram[0][0] * scale * scale;
    out[0] = scale * z.into(Shorten(z.value, g.fixed.rim));
  }
};

struct FromBall : DualShape<Signature{}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = D(2) / floored(1 + g.k * g.gram[0][0], kConformalDenomFloor);
  }
};

// Basis: x, y, x - y.
struct Dist : DualShape<Signature{.second = Second::difference, .outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = distance(products_of(g), g.k, g.fixed.metric);
  }
};

// Basis: x, y, x - y. The direction from x to y has a part along x and one across it.
struct ExteriorAngle : DualShape<Signature{.second = Second::difference, .outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const Pair<D> pair(products_of(g), g.k);
    const D across = square_root(pair.area2);
    const D climb = choose(pair.close, g.k * pair.gap, pair.y_cosh);
    const D along = pair.x_cosh * pair.with_x - g.gram[0][0] * climb;

    const auto scale = 1 / (pair.x_cosh.value * pair.y_cosh.value);  // or the squares overflow
    const auto up = across.value * scale, on = along.value * scale, length2 = up * up + on * on;
    const auto inverse2 = 1 / length2, inverse = root(inverse2);
    const auto angle = circular_angle(up * inverse, 1 - on * inverse);
    const D found = across.into({angle, on * inverse2 * scale}) -
                    along.into({decltype(angle){}, up * inverse2 * scale});
    out[0] = choose(length2 == 0, 0, found);
  }
};

// Of the cone at x. Within 2 min_radius of the origin, in radii, the cone is a half-space.
struct HalfAperture : DualShape<Signature{.outputs = 0, .has_scalar = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D& min_radius = g.scalar;
    const D z = -(g.k * g.gram[0][0]), sine = 2 * min_radius / square_root(z);
    const auto cosine = root(1 - sine.value * sine.value);
    const D angle = sine.into({circular_angle(sine.value, 1 - cosine), 1 / cosine});
    out[0] = choose((z.value == 0) | (sine.value >= 1), kPi / 2, angle);
  }
};

// Basis: x, y, x - y. The centroid with the weights 1 and `weight`.
struct Residual : DualShape<Signature{.second = Second::difference, .has_scalar = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D& weight = g.scalar;
    const D rise = rise_between(products_of(g), g.k);
    out[0] = inverse_root(absolute((1 + weight) * (1 + weight) - 2 * weight * g.k * rise));
    out[1] = weight * out[0];
  }
};

// Basis: x, y. The image of y as the origin moves straight to x.
struct Translate : DualShape<Signature{.second = Second::vector}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = cosh_of(g.gram[1][1], g.k) - g.k * g.gram[0][1] / (1 + cosh_of(g.gram[0][0], g.k));
    out[1] = 1;
  }
};

// Basis: a weighted sum of (cosh, x), and the time axis. The result is the centroid, after a 0.
// The sum's squared length cancels, so it is taken as at least r times that of its time.
struct Normalize : DualShape<Signature{.has_time = true, .has_scalar = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D& r = g.scalar;
    const D time2 = g.gram[0][1] * g.gram[0][1], least = r * time2;
    const D length2 = absolute(time2 + g.k * g.gram[0][0]);
    out[0] = inverse_root(choose(length2.value < least.value, least, length2));
  }
};

// The distance as a pair function (see pair_function.h). A point's term is its rise, and a pair's
// key is the rise of its distance.
template <class S>
class Geodesic {
 public:
  static constexpr PairProduct product = PairProduct::dot;
  static constexpr bool symmetric = false, cancels = true;
  static constexpr int variants = 2;

  FMGNN_INLINE explicit Geodesic(const double* k)
      : exact_(*k + (*k - *k), false), metric_(exact_.k, false) {}

  FMGNN_INLINE int variant() const { return !metric_.flat && metric_.k < 0; }

  FMGNN_INLINE const Metric<S>& metric() const { return metric_; }

  template <class W>
  FMGNN_INLINE PointTerms<W> terms(W norm2) const {
    const W cosh = root(1 - exact_.k * norm2), rise = norm2 / (1 + cosh), slope = 0.5 / cosh;
    return {rise, slope, rise * rise * slope};
  }

  template <class T>
  FMGNN_INLINE T key(T xy, T x, T y) const {
    return upright(x, y) - xy;
  }

  template <class T>
  FMGNN_INLINE T sin2(T xy, T x, T y) const {
    return S(0.5) * key(xy, x, y);
  }

  template <class T>
  FMGNN_INLINE T value_at(T rise) const {
    return arc_of(rise, metric_.k).value(metric_);
  }

  FMGNN_INLINE double key_at(double distance) const { return 2 * sin2_at(distance, exact_); }

  template <class T>
  FMGNN_INLINE T value(T xy, T x, T y) const {
    return value_at(key(xy, x, y));
  }

  template <class T>
  FMGNN_INLINE PairAdjoint<T> adjoint(T xy, T x, T y, T grad) const {
    const S k = metric_.k;
    const Arc<T> arc = arc_of(upright(x, y) - xy, k);
    const T d_rise = S(0.5) * grad * arc.by_sin2_if_fitting(metric_);
    return {-d_rise, d_rise * (1 - k * y), d_rise * (1 - k * x),
            grad * arc.by_k(metric_) - d_rise * (x * y)};
  }

  // A pair does not fit if <x, y> cancels over five bits, or if its squares leave the normal range.
  template <class T>
  FMGNN_INLINE auto fits(T xy, T x, T y) const {
    const T rise = upright(x, y) - xy;
    return (rise > least_share_ * upright(x, y) + S(1e-30)) &
           (rise * (1 - metric_.k * rise) < S(1e30));
  }

  // Of double's 53 bits, 33 then remain.
  FMGNN_INLINE void use_spare_digits() { least_share_ = S(1.0 / (1 << 20)); }

  template <class W>
  FMGNN_INLINE W exact_value(PairProducts<W> products) const {
    return exact<0>(products).value;
  }

  template <class W>
  FMGNN_INLINE ExactAdjoint<W> exact_adjoint(PairProducts<W> products, W grad) const {
    const Dual<W, 5> d = exact<5>(products).into({W{}, grad});
    const auto [xx, xy, yy, difference2, k] = d.slopes;
    return {xx + difference2, yy + difference2, xy - 2 * difference2, k};
  }

 private:
  template <class T>
  FMGNN_INLINE T upright(T x, T y) const {
    return x + y * (1 - metric_.k * x);
  }

  template <int Directions, class W>
  FMGNN_INLINE Dual<W, Directions> exact(PairProducts<W> p) const {
    using D = Dual<W, Directions>;
    const PairProducts<D> products{D::variable(p.xx, 0), D::variable(p.xy, 1), D::variable(p.yy, 2),
                                   D::variable(p.difference2, 3)};
    return distance(products, D::variable(splat<W>(exact_.k), 4), exact_);
  }

  Metric<double> exact_;
  Metric<S> metric_;
  S least_share_ = S(1.0 / 32);  // of `upright`, that a pair's rise must keep to fit
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_space
