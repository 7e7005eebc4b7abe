// The first bytes of a vector, to and from memory. A memcpy of variable length is a call, and the
// load that follows it stalls on its narrow stores; a masked move is one instruction.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "math/lanes.h"

namespace fmgnn::FMGNN_TARGET {

#if defined(__AVX512F__)
FMGNN_INLINE uint32_t halves_mask(int64_t bytes) { return (uint64_t{1} << bytes / 2) - 1; }
#elif defined(__AVX2__)
FMGNN_INLINE __m256i words_mask(int64_t bytes) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(bytes),
                            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
}
#endif

// The other lanes are 0.
template <class V, class E>
FMGNN_INLINE V load_first(const E* from, int64_t count) {
  const int64_t bytes = count * sizeof(E);
#if defined(__AVX512F__)
  if (!__builtin_constant_p(bytes) || bytes != sizeof(V)) {
    const uint32_t mask = halves_mask(bytes);
    if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi16(mask, from));
    if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi16(mask, from));
    if constexpr (sizeof(V) == 16) return V(_mm_maskz_loadu_epi16(mask, from));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(E) >= 4 && sizeof(V) == 32) {
    const int* words = reinterpret_cast<const int*>(from);
    if (bytes != sizeof(V)) return V(_mm256_maskload_epi32(words, words_mask(bytes)));
  }
#endif
  V value{};
  memcpy(&value, from, bytes);
  return value;
}

// AVX2's masked store is left out: it is microcoded on AMD's cores.
template <class V, class E>
FMGNN_INLINE void store_first(E* to, V value, int64_t count) {
  const int64_t bytes = count * sizeof(E);
#if defined(__AVX512F__)
  if (!__builtin_constant_p(bytes) || bytes != sizeof(V)) {
    const uint32_t mask = halves_mask(bytes);
    if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi16(to, mask, __m512i(value));
    if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi16(to, mask, __m256i(value));
    if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi16(to, mask, __m128i(value));
  }
#endif
  memcpy(to, &value, bytes);
}

}  // namespace fmgnn::FMGNN_TARGET
