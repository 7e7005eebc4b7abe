// Geodesic distance, through sin_k(d/2)² = ‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)).
#pragma once

#include "math/pair_function.h"
#include "math/radial.h"
#include "math/roots.h"

namespace fmgnn::FMGNN_TARGET {

// A curvature, with the numbers that follow from it alone. K is a number, or has one in each lane.
template <class K>
struct Metric {
  using S = Scalar<K>;
  K k, root_k, inverse_root_k, inverse_k;
  S unit;  // 1/2 turns d_0 = 2‖x - y‖ into the plain Euclidean distance
  decltype(K{} < K{}) flat;

  Metric() = default;
  template <class Curvature>
  FMGNN_INLINE Metric(Curvature curvature, bool euclidean)
      : k(K(curvature)),
        root_k(root(magnitude(k))),
        inverse_root_k(1 / root_k),
        inverse_k(1 / k),
        unit(euclidean ? 0.5 : 1),
        flat(magnitude(k) < S(kIsDouble<S> ? 1e-200 : 1e-30)) {}
};

// ∂d/∂k at fixed sin2, from tan = tan_k(d/2) and d. It is (tan - d/2)/k.
template <class T, class K>
FMGNN_INLINE T arc_by_k(T tan, T length, const Metric<K>& m) {
  using S = Scalar<T>;
  const T z = m.k * tan * tan, closed = (tan - S(0.5) * length) * m.inverse_k;
  const auto is_long = magnitude(z) > S(kArtanTailRange);
  if constexpr (!std::is_floating_point_v<T>) {  // on a GPU the threads would part ways
    if (all_lanes(is_long)) return closed;
  }
  return select(is_long, closed, tan * tan * tan * artan_tail(z));
}

// The distance d with sin2 = sin_k(d/2)² and cos2 = cos_k(d/2)² = 1 - k sin2.
template <class T>
struct Arc {
  using S = Scalar<T>;
  T sin2, cos2, half_sine;  // half_sine = sin_k(d)/2

  FMGNN_INLINE Arc(T sin2, T cos2) : sin2(sin2), cos2(cos2), half_sine(root(sin2 * cos2)) {}

  // From sin_k(d/2) and cos_k(d/2), where the product of their squares could overflow.
  static FMGNN_INLINE Arc from_half(T sine, T cosine) {
    Arc arc(sine * sine, cosine * cosine);
    arc.half_sine = sine * cosine;
    return arc;
  }

  template <class K>
  FMGNN_INLINE T value(const Metric<K>& m) const {
    const T straight = (2 * m.unit) * half_sine;
    if (all_lanes(m.flat)) return straight;
    const T curved =
        m.inverse_root_k * angle((2 * m.root_k) * half_sine, (2 * magnitude(m.k)) * sin2, m.k < 0);
    if constexpr (!std::is_floating_point_v<K>) return select(m.flat, straight, curved);
    return curved;
  }

  // ∂d/∂sin2, taken as 0 on the two kinks: equal points and antipodes.
  template <class K>
  FMGNN_INLINE T by_sin2(const Metric<K>& m) const {
    return select(half_sine == 0, T{}, m.unit / half_sine);
  }

  // The same for a pair that fits its tile, and so lies on no kink.
  FMGNN_INLINE T by_sin2_if_fitting(const Metric<S>& m) const {
    if constexpr (kHasRootEstimate<T>) return over_root_of_normal(m.unit, sin2 * cos2);
    return by_sin2(m);
  }

  template <class K>
  FMGNN_INLINE T by_k(const Metric<K>& m) const {
    return arc_by_k(sin2 * by_sin2(m), value(m), m);
  }
};

// sin_k(d/2)² at the distance d. No two points of a sphere lie past the antipode.
FMGNN_INLINE double sin2_at(double distance, const Metric<double>& m) {
  const double half = distance / (2 * m.unit), angle = m.root_k * half;
  if (m.flat) return half * half;
  if (m.k > 0 && angle > kPi / 2) return INFINITY;
  const double sine = m.inverse_root_k * (m.k < 0 ? std::sinh(angle) : std::sin(angle));
  return sine * sine;
}

// The distance of one pair, in double: right for close points, at the boundary and at the antipode.
template <class T, class K = double>
class Distance {
  static_assert(kIsDouble<T>);

 public:
  struct Gradient {
    T xx, yy, difference2, k;
  };

  FMGNN_INLINE Distance(PairProducts<T> p, const Metric<K>& m)
      : p_(p), m_(m), x_(m.k * p.xx), y_(m.k * p.yy), arc_(make_arc()) {}

  FMGNN_INLINE T value() const { return arc_.value(m_); }

  FMGNN_INLINE Gradient back(T d_value) const {
    const T d_sin2 = d_value * arc_.by_sin2(m_), d_log = -d_sin2 * arc_.sin2;
    const T d_zx = d_log * x_.log_slope, d_zy = d_log * y_.log_slope;
    return {d_zx * m_.k, d_zy * m_.k, d_sin2 * x_.inverse * y_.inverse,
            d_value * arc_.by_k(m_) + d_zx * p_.xx + d_zy * p_.yy};
  }

 private:
  FMGNN_INLINE Arc<T> make_arc() const {
    const K k = m_.k;
    const T inverse = x_.inverse * y_.inverse, sin2 = p_.difference2 * inverse, cos2 = 1 - k * sin2;
    if (all_lanes(k <= 0)) return {sin2, cos2};
    // 1 - k sin2 cancels when one point is far out on the sphere; its expansion does not.
    const T expanded = (1 + 2 * k * p_.xy + (k * p_.xx) * (k * p_.yy)) * inverse;
    return {sin2, select(cos2 > 0.5, cos2, at_least(expanded, 0))};
  }

  PairProducts<T> p_;
  Metric<K> m_;
  Conformal<T> x_, y_;
  Arc<T> arc_;
};

// The distance as a pair function (see pair_function.h). A point's term is 1/(1 + k‖x‖²), and the
// adjoint is taken in its logarithm, which saves a product for each pair.
template <class S>
class Geodesic {
 public:
  static constexpr PairProduct product = PairProduct::difference2;
  static constexpr bool symmetric = true, cancels = false;
  static constexpr int variants = 3;

  // A null `k` asks for the Euclidean distance. Adding k - k turns an infinite one into NaN.
  FMGNN_INLINE explicit Geodesic(const double* k)
      : exact_(k ? *k + (*k - *k) : 0, !k), metric_(exact_.k, !k) {}

  FMGNN_INLINE int variant() const { return metric_.flat ? 0 : metric_.k < 0 ? 1 : 2; }

  FMGNN_INLINE const Metric<S>& metric() const { return metric_; }

  // The two parts of the gradient cancel for a point far out on the sphere. So its term is 0, and
  // none of its pairs fits.
  template <class W>
  FMGNN_INLINE PointTerms<W> terms(W norm2) const {
    const W z = exact_.k * norm2;
    const Conformal<W> conformal(z);
    return {select(z > 1024, W{}, conformal.inverse), -exact_.k * conformal.log_slope,
            -norm2 * conformal.log_slope};
  }

  template <class T>
  FMGNN_INLINE T sin2(T difference2, T x, T y) const {
    return difference2 * (x * y);
  }

  template <class T>
  FMGNN_INLINE T key(T difference2, T x, T y) const {
    return sin2(difference2, x, y);
  }

  template <class T>
  FMGNN_INLINE T value_at(T sin2) const {
    return Arc<T>(sin2, 1 - metric_.k * sin2).value(metric_);
  }

  FMGNN_INLINE double key_at(double distance) const { return sin2_at(distance, exact_); }

  template <class T>
  FMGNN_INLINE T value(T difference2, T x, T y) const {
    return value_at(key(difference2, x, y));
  }

  template <class T>
  FMGNN_INLINE PairAdjoint<T> adjoint(T difference2, T x, T y, T grad) const {
    const T sin2 = difference2 * (x * y);
    const Arc<T> arc(sin2, 1 - metric_.k * sin2);
    const T d_sin2 = grad * arc.by_sin2_if_fitting(metric_), d_log = d_sin2 * sin2;
    return {d_sin2 * (x * y), d_log, d_log, grad * arc.by_k(metric_)};
  }

  // A pair does not fit near the antipode, or if its squares leave the normal range.
  template <class T>
  FMGNN_INLINE auto fits(T difference2, T x, T y) const {
    const T sin2 = difference2 * (x * y), cos2 = 1 - metric_.k * sin2;
    return (sin2 > S(1e-30)) & (sin2 * cos2 < S(1e30)) & (cos2 > S(1.0 / 64));
  }

  template <class W>
  FMGNN_INLINE W exact_value(PairProducts<W> products) const {
    return Distance<W>(products, exact_).value();
  }

  template <class W>
  FMGNN_INLINE ExactAdjoint<W> exact_adjoint(PairProducts<W> products, W grad) const {
    const auto d = Distance<W>(products, exact_).back(grad);
    return {d.xx, d.yy, d.difference2, d.k};
  }

 private:
  Metric<double> exact_;
  Metric<S> metric_;
};

}  // namespace fmgnn::FMGNN_TARGET
