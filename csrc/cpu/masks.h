// Tests of many vectors that cost one instruction for each, and lists of the lanes that pass.
#pragma once

#include <bit>

#include "cpu/simd.h"

namespace fmgnn::FMGNN_TARGET {

// Tells in which lanes all numbers were positive (or +0) and finite. Read as unsigned integers,
// those are just the numbers below infinity, so their maximum tells.
template <class S>
class AllPositive {
  using Word = std::conditional_t<kIsDouble<S>, uint64_t, uint32_t>;
  using Words = VectorOf<Word, kLanes<S>>;

 public:
  FMGNN_INLINE AllPositive& add(Vec<S> numbers) {
    const Words words = bit_cast<Words>(numbers);
    highest_ = highest_ > words ? highest_ : words;
    return *this;
  }

  FMGNN_INLINE Bits<Vec<S>> lanes() const { return highest_ < bit_cast<Word>(S(INFINITY)); }

 private:
  Words highest_{};
};

template <class V>
FMGNN_INLINE Bits<V> is_positive(V numbers) {
  return AllPositive<Scalar<V>>().add(numbers).lanes();
}

// Appends `first + lane` for each lane that is set, and returns the new end of the list. There must
// be room for all lanes. It has no branch, since none could be predicted.
template <class Mask>
FMGNN_INLINE int32_t* append_lanes(int32_t* end, Mask mask, int32_t first) {
  constexpr int n = sizeof mask / sizeof mask[0];
  const unsigned bits = lane_bits(mask);
#ifdef __AVX512F__
  if constexpr (n == 16) {
    const auto numbers = __m512i(lane_numbers<int32_t>() + first);
    _mm512_storeu_si512(end, _mm512_maskz_compress_epi32(bits, numbers));
    return end + std::popcount(bits);
  }
#endif
  FMGNN_UNROLL
  for (int lane = 0; lane < n; ++lane) *end = first + lane, end += bits >> lane & 1;
  return end;
}

}  // namespace fmgnn::FMGNN_TARGET
