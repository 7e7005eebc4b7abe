// An all-pairs op is a product of two points, and then a scalar function of it. The tiles in cpu/
// and cuda/ form the products and take them back; a "pair function" supplies the rest. It is a
// class template over the tile's number type S, such as Geodesic in distance.h:
//
//   product          which product the tile forms
//   symmetric        whether an adjoint's x and y are always equal
//   Function(k)      from the call's curvature, a `const double*`
//   terms(norm2)     a point's PointTerms, in double, from its ‖x‖²
//
// For a pair, from its product p and its points' terms, in S or in vectors of S:
//
//   value(p, x, y)
//   adjoint(p, x, y, grad)   a PairAdjoint
//   fits(p, x, y)            false where S would lose digits
//
// A pair that does not fit is computed again from its two points, in double or vectors of it:
//
//   exact_value(products)
//   exact_adjoint(products, grad)   an ExactAdjoint
//
// If many pairs may not fit, it can offer `use_spare_digits()`. That loosens `fits` for a tile in
// double whose results are rounded to float, and the CPU then takes such a tile for crowded points.
//
// `exact_product` names the product in which `exact_adjoint` differentiates, if that is another.
//
// A geodesic distance can offer three more. The CPU's tiles in float then take its value from the
// polynomials of cpu/arcs.h:
//
//   metric()
//   sin2(p, x, y)    sin_k(d/2)²
//   cancels          whether `fits` asks for more than a range of sin2
//
// A search needs three more. A pair's key rises with its value, and costs far less. It also rises
// with the terms, and a term with ‖x‖² unless k > 0, where it falls.
//
//   key(p, x, y)
//   value_at(key)    in S or in vectors of S
//   key_at(value)    its inverse, in double
//
// `variant()`, from 0 to `variants - 1`, tells apart the branches of `value` that depend on k
// alone. The CPU compiles a loop for each.
#pragma once

#include "math/lanes.h"

namespace fmgnn::FMGNN_TARGET {

enum class PairProduct {
  dot,          // <x, y>
  difference2,  // ‖x - y‖², right to its last digits for close points too
};

// Half the slope of the product in a coordinate of one point. The factor 2 is applied once, to the
// sum.
template <PairProduct Kind, class T>
FMGNN_INLINE T half_slope(T own, T other) {
  if constexpr (Kind == PairProduct::dot) return Scalar<T>(0.5) * other;
  return own - other;
}

// `term` is what a point brings to each of its pairs. The other two are the slopes of the number
// in which `adjoint` differentiates: the term itself, or any function of it that costs less.
template <class T>
struct PointTerms {
  T term, by_norm2, by_k;
};

// The gradients of a pair's product, of its two points' terms, and of k with all three held fixed.
template <class T>
struct PairAdjoint {
  T product, x, y, k;
};

// Inner products of two points and of their difference, which is formed before it is squared.
template <class T>
struct PairProducts {
  T xx, xy, yy, difference2;
};

// The gradients of ‖x‖², of ‖y‖², of the pair's product and of k.
template <class T>
struct ExactAdjoint {
  T xx, yy, product, k;
};

}  // namespace fmgnn::FMGNN_TARGET
