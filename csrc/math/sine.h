// sin_k and cos_k, which are sinh and cosh in a ball, on dual numbers.
#pragma once

#include "math/lorentz.h"

namespace fmgnn::FMGNN_TARGET {

// sin_k(r)/r and cos_k(r) at z = k r², for doubles. In a ball √-k r stops at 300.
template <class D>
struct Sine {
  D ratio, cosine;

  FMGNN_INLINE Sine(const D& z, bool ball) {
    if (ball) {
      const D square = -floored(z, -300.0 * 300.0);
      const lorentz::Boost boost(square.value);
      ratio = square.into(boost.sinh), cosine = square.into(boost.cosh);
    } else {  // from the tangent of half the angle
      const D quarter = 0.25 * z, tan = quarter.into(free_exp(quarter.value, false));
      const D inverse = D(1) / (1 + quarter * tan * tan);
      ratio = tan * inverse, cosine = -1 + 2 * inverse;
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
