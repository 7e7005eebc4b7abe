// Roots of positive, normal numbers. Intel's cores take 19 cycles for a root of 16 floats and 11
// more for a division, as long as for 60 multiply-adds. Where the processor can estimate 1/√x to
// 14 bits, one step of Newton's method gives all digits for the price of 7.
#pragma once

#include "math/lanes.h"

namespace fmgnn::FMGNN_TARGET {

#ifdef __AVX512F__
template <class T>
inline constexpr bool kHasRootEstimate = !kIsDouble<T> && sizeof(T) >= sizeof(__m512);

template <class T>
FMGNN_INLINE T estimate_inverse_root(T x) {
  return _mm512_maskz_rsqrt14_ps(0xffff, x);
}
#else
template <class T>
inline constexpr bool kHasRootEstimate = false;
#endif

template <class T>
FMGNN_INLINE T root_of_normal(T x) {
  if constexpr (kHasRootEstimate<T>) {
    const T inverse = estimate_inverse_root(x), guess = x * inverse;
    return guess + (x - guess * guess) * (0.5f * inverse);
  } else {
    return root(x);
  }
}

// 2/√x, whose step of Newton's method is the shortest.
template <class T>
FMGNN_INLINE T twice_inverse_root(T x) {
  if constexpr (kHasRootEstimate<T>) {
    const T inverse = estimate_inverse_root(x);
    return inverse * (3 - x * inverse * inverse);
  } else {
    return 2 / root(x);
  }
}

// above/√x, where there is an estimate.
template <class T>
FMGNN_INLINE T over_root_of_normal(float above, T x) {
  const T inverse = estimate_inverse_root(x), guess = above * inverse;
  return guess + (1 - x * inverse * inverse) * (0.5f * guess);
}

}  // namespace fmgnn::FMGNN_TARGET
