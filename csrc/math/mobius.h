// Möbius addition on inner products that are already multiplied by k.
// A constructor runs forward; `back` takes the gradients of the results to those of the arguments.
#pragma once

#include "math/radial.h"

namespace fmgnn::FMGNN_TARGET {

// k‖x‖², k<x, y> and k‖y‖², or their gradients.
template <class T>
struct Products {
  T xx, xy, yy;
};

// x ⊕ y = (of_x x + of_y y) / below
template <class T>
struct MobiusTerms {
  T of_x, of_y, below;

  MobiusTerms() = default;
  FMGNN_INLINE explicit MobiusTerms(Products<T> z)
      : of_x(1 - 2 * z.xy - z.yy), of_y(1 + z.xx), below(1 - 2 * z.xy + z.xx * z.yy) {}

  static FMGNN_INLINE Products<T> back(Products<T> z, T d_of_x, T d_of_y, T d_below) {
    return {d_of_y + d_below * z.yy, -2 * (d_of_x + d_below), d_below * z.xx - d_of_x};
  }
};

// move(x, v) = cap(x ⊕ exp(v within the step limit)) = keep x + add v
template <class T>
struct Move {
  T keep, add;
  T z;  // k‖result‖²

  Move() = default;
  FMGNN_INLINE explicit Move(Products<T> xv) : xv_(xv), step_(limited_exp(xv.yy, step_limit())) {
    const Products<T> xy = stepped();
    const MobiusTerms<T> terms(xy);
    inverse_ = 1 / terms.below;
    z_sum_ = (xy.xx + 2 * xy.xy + xy.yy) * inverse_;  // ‖x ⊕ y‖² = ‖x + y‖² / below
    cap_ = Shorten<T>(z_sum_, cap_limit());
    const T scale = cap_.value * inverse_;
    keep = scale * terms.of_x;
    add = scale * terms.of_y * step_.value;
    z = cap_.z_after;
  }

  FMGNN_INLINE Products<T> back(T d_keep, T d_add, T d_z) const {
    const Products<T> xy = stepped();
    const MobiusTerms<T> terms(xy);
    const T step = step_.value, scale = cap_.value * inverse_;
    const T d_scale = d_keep * terms.of_x + d_add * terms.of_y * step;
    const T d_sum = cap_.back(d_scale * inverse_, d_z) * inverse_;
    const T d_below = -(d_scale * scale * inverse_ + d_sum * z_sum_);
    const auto d = MobiusTerms<T>::back(xy, d_keep * scale, d_add * scale * step, d_below);
    const T d_xy = d.xy + 2 * d_sum, d_yy = d.yy + d_sum;
    const T d_step = d_add * scale * terms.of_y + d_xy * xv_.xy + 2 * d_yy * step * xv_.yy;
    return {d.xx + d_sum, d_xy * step, d_yy * step * step + d_step * step_.slope};
  }

 private:
  FMGNN_INLINE Products<T> stepped() const {
    return {xv_.xx, step_.value * xv_.xy, step_.value * (step_.value * xv_.yy)};
  }

  Products<T> xv_;
  Factor<T> step_;
  Shorten<T> cap_;
  T inverse_, z_sum_;
};

}  // namespace fmgnn::FMGNN_TARGET
