// Stereographic points as (time, space) = (λ - 1, λ x), on the hyperboloid or the sphere that they
// chart. There midpoints and sums of logarithms follow from a weighted sum (docs/formulas.md).
// A stereographic vector has a time too, so that all rows are equally wide: it is ignored in an
// argument, and 0 in a result.
#pragma once

#include "math/sine.h"
#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET::homogeneous {

struct Lift : DualShape<Signature{.has_time = true}> {
  static FMGNN_INLINE constexpr bool uses(int, int j) { return j == 0; }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = D(2) / stereographic::conformal_denom(g, 0);
    out[1] = -1 + out[0];
  }
};

// The point on the ray of a sum, or on a hyperboloid on its line. An empty sum gives the origin.
struct Midpoint : DualShape<Signature{.has_time = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D &time = g.gram[0][1], z = g.k * g.gram[0][0];
    const D length = square_root(floored(time * time + z, 0));
    const D below = time + choose((time.value < 0) & (g.k.value <= 0), -length, length);
    const D factor = choose(below.value == 0, 0, D(1) / below);
    out[0] = factor * stereographic::projection(g, z * factor * factor);
  }
};

// Basis: a stereographic x, and a sum. The sum's part that is tangent at x.
struct Tangent : DualShape<Signature{.second = Second::vector, .has_time = true}> {
  static FMGNN_INLINE constexpr bool uses(int i, int j) { return i == 0 ? j < 2 : i < j; }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = -(g.k * g.gram[0][1] + g.gram[1][2]);
    out[1] = 0.5 * stereographic::conformal_denom(g, 0);
  }
};

// d/sin_k(d), which stretches the tangent part of a point at the distance d to its logarithm.
template <class D>
FMGNN_INLINE D arc_ratio(const D& distance, const D& k, bool ball) {
  return D(1) / Sine<D>(k * distance * distance, ball).ratio;
}

}  // namespace fmgnn::FMGNN_TARGET::homogeneous
