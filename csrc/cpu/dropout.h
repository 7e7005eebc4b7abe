// Dropout's mask as a function of a seed and a position, so that backward can draw it again.
// docs/formulas.md defines it. Every back end draws the same mask.
#pragma once

#include "cpu/simd.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
class DropoutMask {
 public:
  DropoutMask(const int64_t* seed, double rate)
      : inner_seed_(uint32_t(seed[0])),
        outer_seed_(uint32_t(seed[1])),
        least_kept_(rate < 1 ? uint32_t(rate * 0x1p32) : 0),
        scale_(scale_of(rate)) {}

  // What a kept entry is multiplied by. At a rate of 1 all are kept, and this is 0.
  static S scale_of(double rate) { return rate < 1 ? S(1 / (1 - rate)) : 0; }

  // Which of a vector of positions, from `first` on, are kept.
  FMGNN_INLINE Bits<Vec<S>> keeps(int64_t first) const {
    const Words low = uint32_t(first) + __builtin_convertvector(lane_numbers<S>(), Words);
    Words draws = mix(low + inner_seed_) + (uint32_t(first >> 32) + outer_seed_);
    // The carry into the high word is rare. A comparison that holds gives -1, so this adds it.
    if (__builtin_expect(uint32_t(first) > UINT32_MAX - kLanes<S>, false)) {
      draws -= Words(low < uint32_t(first));
    }
    return __builtin_convertvector(mix(draws) >= least_kept_, Bits<Vec<S>>);
  }

  // Their factors, 0 or 1 / (1 - rate).
  FMGNN_INLINE Vec<S> factors(int64_t first) const {
    return select(keeps(first), splat<Vec<S>>(scale_), Vec<S>{});
  }

 private:
  using Words = VectorOf<uint32_t, kLanes<S>>;

  static FMGNN_INLINE Words mix(Words x) {
    x = (x ^ x >> 16) * 0x21f0aaadu;
    x = (x ^ x >> 15) * 0x735a2d97u;
    return x ^ x >> 15;
  }

  uint32_t inner_seed_, outer_seed_, least_kept_;
  S scale_;
};

}  // namespace fmgnn::FMGNN_TARGET
