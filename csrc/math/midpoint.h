// A midpoint is a weighted sum of (time, space) = (λ - 1, λ x), which are points of the hyperboloid
// or the sphere that x charts, taken back to that chart (docs/formulas.md).
#pragma once

#include "math/stereographic.h"

namespace fmgnn::FMGNN_TARGET::midpoint {

// λ
struct ConformalFactor : DualShape<Signature{.outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = D(2) / stereographic::conformal_denom(g, 0);
  }
};

// The point on the ray of a sum, or on a hyperboloid on its line. An empty sum gives the origin.
// The result is as wide as the sum, with 0 in the time's place.
struct FromSum : DualShape<Signature{.has_time = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D &time = g.gram[0][1], z = g.k * g.gram[0][0];
    const D length = square_root(floored(time * time + z, 0));
    const D below = time + choose((time.value < 0) & (g.k.value <= 0), -length, length);
    const D factor = choose(below.value == 0, 0, D(1) / below);
    out[0] = factor * stereographic::projection(g, z * factor * factor);
  }
};

}  // namespace fmgnn::FMGNN_TARGET::midpoint
