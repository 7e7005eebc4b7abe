// The Fréchet mean μ minimises ½ Σ w d(μ, x)² (docs/formulas.md). With ρ(x) = 1 + k‖x‖² and
// s = ‖x - μ‖²/(ρ(x) ρ(μ)), a point lies at the angle θ with cosh θ = 1 - 2ks. Once an isometry has
// moved μ to the origin, its logarithm there is φ Z, where
//
//     Z = 2 ((x - μ)/ρ(x) + k s μ)        φ = θ/sinh θ        φ' = dφ/d cosh θ
//
// So the direction of descent is Σ w φ Z, and the Hessian is Σ w (φ cosh θ I - k φ' Z Zᵀ).
#pragma once

#include "math/lorentz.h"

namespace fmgnn::FMGNN_TARGET::frechet {

// What all points share in a pass: the mean so far, and the vector p that the Hessian multiplies.
template <class T>
struct Frame {
  double k;
  Conformal<T> of_mean;
  T mean_along;  // ⟨μ, p⟩
};

// One point's numbers, from ‖x‖², ‖x - μ‖² and ⟨x - μ, p⟩.
template <class T>
struct Term {
  Conformal<T> own;
  T s, along;  // along = ⟨Z, p⟩
  Factor<T> ratio;

  FMGNN_INLINE Term(const Frame<T>& frame, T norm2, T difference2, T difference_along)
      : own(frame.k * norm2),
        s(difference2 * own.inverse * frame.of_mean.inverse),
        along(2 * (difference_along * own.inverse + frame.k * s * frame.mean_along)),
        ratio(lorentz::arc_ratio(-2 * frame.k * s)) {}
};

// The derivatives of w φ ⟨Z, p⟩ at a fixed mean. That in x is a combination of p, x - μ and x.
template <class T>
struct Adjoint {
  T of_vector, of_difference, of_point, by_weight, by_k;

  FMGNN_INLINE Adjoint(const Frame<T>& frame, T weight, T norm2, T difference2,
                       T difference_along) {
    const Term<T> term(frame, norm2, difference2, difference_along);
    const double k = frame.k;
    const T by_ks =
        2 * weight * (term.ratio.value * frame.mean_along - term.ratio.slope * term.along);
    of_vector = 2 * weight * term.ratio.value * term.own.inverse;
    const T by_denom = -(of_vector * difference_along + k * by_ks * term.s) * term.own.log_slope;
    of_difference = 2 * k * by_ks * term.own.inverse * frame.of_mean.inverse;
    of_point = 2 * k * by_denom;
    by_weight = term.ratio.value * term.along;
    by_k = by_ks * term.s * frame.of_mean.inverse + by_denom * norm2;
  }
};

// The factor from a step v to the point y by which the mean moves, at z = k‖v‖². It starts as
// exp_k(v/2), and stays short enough for Newton's step to descend wherever it is taken.
template <class T>
FMGNN_INLINE T damped_step(T z) {
  return 0.5 / root(1 - z);
}

// The same for the first step, to the midpoint with the weights w φ (Lou et al., 2020). That is v
// in Klein's model. It reaches a cluster at once, however close to the boundary that lies.
template <class T>
FMGNN_INLINE T first_step(T z) {
  return 1 / (1 + root(at_least(1 + z, 0x1p-52)));
}

}  // namespace fmgnn::FMGNN_TARGET::frechet
