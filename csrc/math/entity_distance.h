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

  FMGNN_INLINE explicit Ray(T z) {
    using S = Scalar<T>;
    constexpr S kSeriesRange = 2.5;  // just past (π/2)²
    // No point of a ball lies beyond √-z = 20, so from here on all distances grow as 2r does.
    constexpr S kFarthest = 40;
    constexpr int terms = kIsDouble<T> ? 11 : 6;

    const bool all_near = all_lanes(magnitude(z) <= kSeriesRange);
    T length{}, reduced{}, near_z = z;
    if (!all_near) {
      length = root(magnitude(z));
      reduced = length - ((length * S(1 / kPi) + kRounder<T>)-kRounder<T>)*S(kPi);
      near_z = select(z > kSeriesRange, reduced * reduced, z);
    }
    const T second = polynomial<StumpffSeries<2>, terms>(near_z).value;
    const T third = polynomial<StumpffSeries<3>, terms>(near_z).value;
    cos = 1 - near_z * second, ratio = 1 - near_z * third, slope = S(0.5) * (third - second);
    if (all_near) return;

    const auto in_ball = z < -kSeriesRange, is_near = magnitude(z) <= kSeriesRange;
    const T kept = at_most(length, kFarthest);
    const T falling = S(0.5) * exp_nonpositive(-kept), rising = S(0.25) / falling;
    cos = select(in_ball, rising + falling, cos);
    ratio = select(is_near, ratio, select(in_ball, rising - falling, ratio * reduced) / length);
    slope = select(is_near, slope, (cos - ratio) / (z + z));
    excess = select(in_ball, length - kept, T{});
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
