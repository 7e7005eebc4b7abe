// The queries of RotH and AttH, as row formulas on vectors that are already rotated or reflected.
// The points on the way are never stored, so they stop at float64's rim whatever the dtype.
#pragma once

#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET::queries {

using stereographic::MobiusSum;

inline constexpr Limit kInnerRim = rim_of(DType::float64);

// exp0(v) = factor v, from square = ‖v‖².
template <class D>
FMGNN_INLINE D exp_factor(const D& square, const D& k) {
  const D z = k * square;
  return z.into(projected_exp(z.value, k.value < 0, kInnerRim));
}

// Adds exp0(the last vector) on the right of the point out[0] x₀ + out[1] x₁, whose k‖·‖² is z.
template <class D, int B>
FMGNN_INLINE void translate(const Given<D, B>& g, const D& z, D* out) {
  constexpr int last = B - 1;
  const D step = exp_factor(g.gram[last][last], g.k), k_step = g.k * step;
  const D along = out[0] * g.gram[0][last] + out[1] * g.gram[1][last];
  const MobiusSum<D> sum({z, k_step * along, k_step * step * g.gram[last][last]}, g.fixed.rim);
  out[0] = sum.of_x * out[0], out[1] = sum.of_x * out[1], out[last] = sum.of_y * step;
}

// Basis: G v, G before, after. G is an isometry that fixes the origin, so it commutes with exp0
// and with ⊕.
struct RotateAndTranslate : DualShape<Signature{.from_x = 2, .second = Second::vector}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D a = exp_factor(g.gram[0][0], g.k), b = exp_factor(g.gram[1][1], g.k), k_a = g.k * a;
    const MobiusSum<D> sum(
        {k_a * a * g.gram[0][0], k_a * b * g.gram[0][1], g.k * b * b * g.gram[1][1]}, kInnerRim);
    out[0] = sum.of_x * a, out[1] = sum.of_y * b;
    translate(g, sum.z, out);
  }
};

// Basis: Rot v, Ref v, context, after.
struct AttendAndTranslate
    : DualShape<Signature{.from_x = 2, .second = Second::vector, .has_z = true}> {
  static FMGNN_INLINE constexpr bool uses(int i, int) { return i != 2; }

  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D lead = g.fixed.temperature * (g.gram[0][2] - g.gram[1][2]);
    const auto odds = exp_nonpositive(-magnitude(lead.value));
    const auto more = 1 / (1 + odds), less = odds * more;
    const D a = lead.into({select(lead.value < 0, less, more), more * less});
    const D b = lead.into({select(lead.value < 0, more, less), -more * less});
    const D square = a * (a * g.gram[0][0] + 2 * b * g.gram[0][1]) + b * b * g.gram[1][1];
    const D factor = exp_factor(square, g.k);
    out[0] = factor * a, out[1] = factor * b;
    translate(g, g.k * square * factor * factor, out);
  }
};

}  // namespace fmgnn::FMGNN_TARGET::queries
