// The squared distance from a point q to exp_k(v), for a tangent vector v of length r.
//
// With C = cos_k(r) and σ = sin_k(r)/r, that point is σv/C, and 1 + k‖exp_k(v)‖² is 1/C². So
//
//     sin_k(d/2)² = ‖Cq - σv‖² / (1 + k‖q‖²)
//
// The point itself is never formed, so it cannot round onto the ball's boundary.
#pragma once

#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {

// Σ (-z)^n/(2n + Order)!. Orders 0 and 1 are cos √z and sin(√z)/√z.
template <int Order>
struct StumpffSeries {
  static FMGNN_INLINE constexpr double at(int power) {
    return (power % 2 ? -1 : 1) * ExpSeries::at(2 * power + Order);
  }
};

// C, σ and σ's slope in z = k r². That of C is -σ/2. All three may lack a common factor: a sign on
// the sphere, or exp(excess) so far out in a ball that they would overflow.
template <class T>
struct Ray {
  T cos, ratio, slope, excess{};

  // In a ball the series have only positive terms, so they can go far. They cost a third as much as
  // the closed forms. On a sphere they reach just past the antipode, at (π/2)².
  static constexpr Scalar<T> kLeastZ = -36, kMostZ = 2.5;

  static FMGNN_INLINE Ray by_series(T z) {
    constexpr int terms = kIsDouble<T> ? 19 : 12;
    const T second = polynomial<StumpffSeries<2>, terms>(z).value;
    const T third = polynomial<StumpffSeries<3>, terms>(z).value;
    return {1 - z * second, 1 - z * third, Scalar<T>(0.5) * (third - second)};
  }

  static FMGNN_INLINE Ray at(T z) {
    const Ray near = by_series(z);
    if (all_lanes(z > kLeastZ) && all_lanes(z < kMostZ)) return near;
    const Ray far = past_series(z);
    const auto is_near = (z > kLeastZ) & (z < kMostZ);
    return {select(is_near, near.cos, far.cos), select(is_near, near.ratio, far.ratio),
            select(is_near, near.slope, far.slope), far.excess};
  }

 private:
  static FMGNN_SHARED_ON_CPU Ray past_series(T z) {
    using S = Scalar<T>;
    // No point of a ball lies beyond √-z = 20, so from 40 on all distances grow as 2r does.
    const T length = root(magnitude(z)), kept = at_most(length, 40);
    const T falling = S(0.5) * exp_nonpositive(-kept), rising = S(0.25) / falling;
    T cos = rising + falling, sin = rising - falling;
    if (!all_lanes(z < kMostZ)) {
      const T reduced = length - ((length * S(1 / kPi) + kRounder<T>)-kRounder<T>)*S(kPi);
      const Ray turned = by_series(reduced * reduced);
      cos = select(z > 0, turned.cos, cos), sin = select(z > 0, turned.ratio * reduced, sin);
    }
    const T ratio = sin / length;
    return {cos, ratio, (cos - ratio) / (z + z), select(z < 0, length - kept, T{})};
  }
};

// One pair in each lane, in double: right for close pairs, far out, and through k = 0.
template <class W>
class EntitySquare {
  static_assert(kIsDouble<W>);

 public:
  // With w = Cq - σv, the gradient of q is `query`·q + `difference`·C w, and that of v is
  // `entity`·v - `difference`·σ w.
  struct Gradient {
    W query, entity, difference, k;
  };

  Ray<W> ray;

  // The products are those of q and v, but for `difference2`, which is ‖Cq - σv‖².
  FMGNN_INLINE EntitySquare(PairProducts<W> p, Ray<W> ray, W k)
      : ray(ray), p_(p), metric_(k, false), conformal_(k * p.xx), arc_(make_arc()) {
    const W beyond = select(ray.excess > 0, 2 * ray.excess * metric_.inverse_root_k, W{});
    length_ = arc_.value(metric_) + beyond;
  }

  FMGNN_INLINE W value() const { return length_ * length_; }

  FMGNN_INLINE Gradient back(W d_value) const {
    const W k = metric_.k, by_sin2 = arc_.by_sin2(metric_), d_length = 2 * length_ * d_value;
    const W d_sin2 = select(arc_.sin2 == 0, 4 * d_value, d_length * by_sin2);
    const W d_difference2 = d_sin2 * conformal_.inverse;
    const W d_zq = -d_sin2 * arc_.sin2 * conformal_.log_slope;
    const W wq = ray.cos * p_.xx - ray.ratio * p_.xy, wv = ray.cos * p_.xy - ray.ratio * p_.yy;
    const W d_zv = -d_difference2 * (ray.ratio * wq + 2 * ray.slope * wv);
    const W by_k = arc_by_k(arc_.sin2 * by_sin2, length_, metric_);
    return {2 * k * d_zq, 2 * k * d_zv, 2 * d_difference2,
            d_length * by_k + d_zq * p_.xx + d_zv * p_.yy};
  }

 private:
  FMGNN_INLINE Arc<W> make_arc() const {
    const W k = metric_.k, sin2 = p_.difference2 * conformal_.inverse, cos2 = 1 - k * sin2;
    // That cancels when one point is far out on the sphere; its expansion does not.
    const W scaled = k * ray.ratio;
    const W expanded = ray.cos * (ray.cos + 2 * scaled * p_.xy) + scaled * scaled * p_.xx * p_.yy;
    return {sin2, select(cos2 > 0.5, cos2, at_least(expanded * conformal_.inverse, 0))};
  }

  PairProducts<W> p_;
  Metric<W> metric_;
  Conformal<W> conformal_;
  Arc<W> arc_;
  W length_;
};

}  // namespace fmgnn::FMGNN_TARGET
