// Geodesic distance, through sin_k(d/2)² = ‖x - y‖² / ((1 + k‖x‖²)(1 + k‖y‖²)).
#pragma once

#include "math/radial.h"

namespace fmgnn::FMGNN_TARGET {

// A curvature with what every pair of points would derive from it.
template <class S>
struct Metric {
  S k, root_k, inverse_root_k;
  S unit;  // 1/2 turns d_0 = 2‖x - y‖ into the plain Euclidean distance
  bool flat;

  Metric() = default;
  FMGNN_INLINE Metric(double curvature, bool euclidean)
      : k(S(curvature)),
        root_k(root(magnitude(k))),
        inverse_root_k(1 / root_k),
        unit(euclidean ? 0.5 : 1),
        flat(magnitude(k) < S(kIsDouble<S> ? 1e-200 : 1e-30)) {}
};

// The distance d with sin2 = sin_k(d/2)² and cos2 = cos_k(d/2)² = 1 - k sin2.
template <class T>
struct Arc {
  using S = Scalar<T>;
  T sin2, half_sine;

  FMGNN_INLINE Arc(T sin2, T cos2) : sin2(sin2), half_sine(root(sin2 * cos2)) {}

  FMGNN_INLINE T value(const Metric<S>& m) const {
    if (m.flat) return (2 * m.unit) * half_sine;
    return m.inverse_root_k *
           angle((2 * m.root_k) * half_sine, (2 * magnitude(m.k)) * sin2, m.k < 0);
  }

  // ∂d/∂sin2, taken as 0 on the two kinks: equal points and antipodes.
  FMGNN_INLINE T by_sin2(const Metric<S>& m) const {
    return select(half_sine == 0, T{}, m.unit / half_sine);
  }

  // ∂d/∂k at fixed sin2 = (tan_k(d/2) - d/2)/k.
  FMGNN_INLINE T by_k(const Metric<S>& m) const {
    const T tan = sin2 * by_sin2(m), z = m.k * tan * tan;
    const T series = tan * tan * tan * artan_tail(z);
    if (m.flat) return series;
    return select(magnitude(z) < S(kArtanTailRange), series, (tan - S(0.5) * value(m)) * (1 / m.k));
  }
};

// Inner products of two points and of their difference, which is formed before it is squared.
template <class T>
struct PairProducts {
  T xx, xy, yy, gap2;
};

// One pair, in double: right for close points, at the boundary and at the antipode.
template <class T>
class Distance {
  static_assert(kIsDouble<T>);

 public:
  struct Gradient {
    T xx, yy, gap2, k;
  };

  FMGNN_INLINE Distance(PairProducts<T> p, const Metric<double>& m)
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
    const double k = m_.k;
    const T inverse = x_.inverse * y_.inverse, sin2 = p_.gap2 * inverse, cos2 = 1 - k * sin2;
    if (k <= 0) return {sin2, cos2};
    // 1 - k sin2 cancels when one point is far out on the sphere; its expansion does not.
    const T expanded = (1 + 2 * k * p_.xy + (k * p_.xx) * (k * p_.yy)) * inverse;
    return {sin2, select(cos2 > 0.5, cos2, at_least(expanded, 0))};
  }

  PairProducts<T> p_;
  Metric<double> m_;
  Conformal<T> x_, y_;
  Arc<T> arc_;
};

// cdist works on tiles in the precision of its input, and hands the few pairs for which that is
// not enough to Distance: those near the antipode, and those whose squares leave the normal range.
template <class T>
FMGNN_INLINE auto fits_tile(T sin2, T cos2) {
  using S = Scalar<T>;
  return (sin2 > S(1e-30)) & (sin2 * cos2 < S(1e30)) & (cos2 > S(1.0 / 64));
}

// 1/(1 + z) for a tile. The two terms of the gradient cancel for a point far out on the sphere,
// so such a point gets 0, and none of its pairs fits.
template <class T>
FMGNN_INLINE T tile_inverse(T z) {
  return select(z > 1024, T{}, Conformal<T>(z).inverse);
}

}  // namespace fmgnn::FMGNN_TARGET
