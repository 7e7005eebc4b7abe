// The formulas of attention on the hyperboloid. lorentz_space.h defines a point's cosh and its
// rise.
//
// A pair's logit is its mask less `scale` times its *cost*. The cost is the pair's distance, the
// square of that, or its rise, which differs from minus Minkowski's product by a constant.
#pragma once

#include <limits>

#include "generated/types/Score.h"
#include "math/lorentz_space.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {

using lorentz_space::Geodesic;

// A pair's cost in double, with its slopes in ‖x‖², <x, y>, ‖y‖², ‖x - y‖² and k, or with none.
template <int Directions, class W>
__attribute__((noinline)) Dual<W, Directions> exact_cost(Score score, const PairProducts<W>& p,
                                                         double k) {
  using D = Dual<W, Directions>;
  const PairProducts<D> products{D::variable(p.xx, 0), D::variable(p.xy, 1), D::variable(p.yy, 2),
                                 D::variable(p.difference2, 3)};
  const D dual_k = D::variable(splat<W>(k), 4);
  if (score == Score::minkowski) return lorentz_space::rise_between(products, dual_k);
  const D distance = lorentz_space::distance(products, dual_k, Metric<double>(k, false));
  return score == Score::distance ? distance : distance * distance;
}

// Tells whether a pair's rise, taken as `upright` - <x, y> in S, has kept enough digits. `upright`
// is the rise that the two points would have at a right angle.
template <class S>
class RiseFit {
 public:
  // A tile in double has spare digits if its results are rounded to float.
  RiseFit(Score score, double k, double scale, bool has_spare_digits) {
    const double spare = has_spare_digits ? 0x1p15 : 1;
    // A distance grows as the logarithm of the rise, and so forgives it more than a product does.
    least_share_ = (score == Score::minkowski && !kIsDouble<S> ? 0.5 : 1.0 / 32) / spare;
    // A smooth cost may cancel to nothing, as long as that hardly moves the logit.
    const double steepest = std::max(std::abs(scale), -k / 8) * (score == Score::minkowski ? 1 : 2);
    harmless_ = score == Score::distance ? 0 : 64 * spare / steepest;
    ceiling_ = 1e14 / std::max(std::sqrt(std::abs(k)), 1e-15);  // the squares then stay finite
  }

  template <class T>
  FMGNN_INLINE auto operator()(T rise, T upright) const {
    return ((rise > least_share_ * upright + kLeastRise) | (upright < harmless_)) &
           (upright < ceiling_);
  }

  static constexpr S kLeastRise = 1e-30;

 private:
  S least_share_, harmless_, ceiling_;
};

// The centroid of values v with the weights w. It is s/√(t² + k‖s‖²), where s = Σ w v is the sum's
// space part and t = Σ w cosh(v) its time. The root is never below the mass Σ w.
struct Centroid {
  double inverse_length, cosh;
  // Far out, a sum that rounding cannot tell from one point's is that point's, and so is s/mass.
  bool is_one_point = false;

  static Centroid of_sum(double mass, double time, double space2, double k) {
    if (mass == 0) return {0, 1};
    const double noise = 16 * std::numeric_limits<double>::epsilon() * time * time;
    const double excess = time * time + k * space2 - mass * mass;
    if (excess <= noise && noise > 1e-9 * mass * mass) return {1 / mass, time / mass, true};
    const double inverse = 1 / std::sqrt(mass * mass + at_least(excess, 0));
    return {inverse, time * inverse};
  }

  // From the centroid's own squared norm, in a backward pass.
  static Centroid of_result(double time, double norm2, double k) {
    const double cosh = std::sqrt(1 - k * norm2);
    return {time == 0 ? 0 : cosh / time, cosh};
  }

  // With the centroid o and its gradient g, that of s is `inverse_length` g + `of_result` o.
  struct Adjoint {
    double of_result, time, mass, k;
  };

  // `along` is <g, o>.
  Adjoint back(double along, double norm2, double k) const {
    const double d_length = -along * inverse_length;
    if (is_one_point) return {0, 0, d_length, 0};
    return {k * d_length, cosh * d_length, 0, -0.5 * along * norm2};
  }
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention
