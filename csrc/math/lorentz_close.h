// The hyperboloid's distance for crowded points, where <x, y> cancels. A pair's rise is also
// (‖x - y‖² + k gap²)/2, with gap the difference of its points' rises. That form keeps the digits
// of close points, and cancels in its turn where they lie far out along one ray.
#pragma once

#include "math/lorentz_space.h"

namespace fmgnn::FMGNN_TARGET::lorentz_space {

// A pair function (see pair_function.h) for tiles in float, with the terms of Geodesic.
template <class S>
class CloseGeodesic {
 public:
  static constexpr PairProduct product = PairProduct::difference2;
  static constexpr PairProduct exact_product = Geodesic<S>::product;
  static constexpr bool symmetric = false, cancels = true;

  explicit CloseGeodesic(const double* k) : of_dots_(k) {}

  FMGNN_INLINE const Metric<S>& metric() const { return of_dots_.metric(); }

  template <class W>
  FMGNN_INLINE PointTerms<W> terms(W norm2) const {
    return of_dots_.terms(norm2);
  }

  template <class T>
  FMGNN_INLINE T sin2(T difference2, T x, T y) const {
    return S(0.25) * (difference2 + metric().k * (x - y) * (x - y));
  }

  template <class T>
  FMGNN_INLINE PairAdjoint<T> adjoint(T difference2, T x, T y, T grad) const {
    const T square = sin2(difference2, x, y), gap = x - y;
    const Arc<T> arc(square, 1 - metric().k * square);
    const T d_difference2 = S(0.25) * grad * arc.by_sin2_if_fitting(metric());
    const T d_gap = (2 * metric().k) * gap * d_difference2;
    return {d_difference2, d_gap, -d_gap, grad * arc.by_k(metric()) + d_difference2 * (gap * gap)};
  }

  // A pair fits if its sum cancels two bits at most, if the rounding of its terms costs the value
  // under four bits and the gradient under seven, and if its squares stay in the normal range.
  template <class T>
  FMGNN_INLINE auto fits(T difference2, T x, T y) const {
    const T square = sin2(difference2, x, y), both = x + y;
    const T blur = (magnitude(x - y) + S(0x1p-10) * both) * both;
    return (square > S(1.0 / 16) * difference2 + S(1e-30)) &
           (square > (S(-1.0 / 64) * metric().k) * blur) &
           (square * (1 - metric().k * square) < S(1e30));
  }

  template <class W>
  FMGNN_INLINE W exact_value(PairProducts<W> products) const {
    return of_dots_.exact_value(products);
  }

  template <class W>
  FMGNN_INLINE ExactAdjoint<W> exact_adjoint(PairProducts<W> products, W grad) const {
    return of_dots_.exact_adjoint(products, grad);
  }

 private:
  Geodesic<S> of_dots_;
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_space
