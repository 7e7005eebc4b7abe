// The widest vectors of this build's instruction set, and their way to and from memory.
#pragma once

#include <utility>

#include "calls.h"
#include "cpu/partial.h"

namespace fmgnn::FMGNN_TARGET {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
inline constexpr int kCacheLine = 64;

template <class E, int Lanes>
struct VectorType {
  typedef E type __attribute__((vector_size(Lanes * sizeof(E))));
};
template <class E, int Lanes>
using VectorOf = typename VectorType<E, Lanes>::type;

template <class S>
inline constexpr int kLanes = kVectorBytes / sizeof(S);
template <class S>
using Vec = VectorOf<S, kLanes<S>>;

FMGNN_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
FMGNN_INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
FMGNN_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// `width` rounded up to whole vectors.
template <class S>
FMGNN_INLINE int64_t padded(int64_t width) {
  return ceil_div(width, kLanes<S>) * kLanes<S>;
}

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Calls `run.template operator()<E>()` with the element type of a dtype.
template <class Run>
FMGNN_INLINE void with_element(DType dtype, Run run) {
  switch (dtype) {
    case DType::float64:
      return run.template operator()<double>();
    case DType::float32:
      return run.template operator()<float>();
    case DType::bfloat16:
      return run.template operator()<BFloat16>();
    case DType::float16:
      return run.template operator()<Float16>();
  }
}

// Halves and floats, both as 32-bit lanes. Narrowing rounds to nearest even.
template <class Floats, class Words>
FMGNN_INLINE Floats widen(Words bits, BFloat16) {
  return bit_cast<Floats>(bits << 16);
}

template <class Floats, class Words>
FMGNN_INLINE Floats widen(Words bits, Float16) {
  const Words size = bits & 0x7fff;
  const Words normal = (size << 13) + ((127 - 15) << 23);
  const Floats subnormal = bit_cast<Floats>(normal + (1 << 23)) - 0x1p-14f;
  const Words finite = size < 0x400 ? bit_cast<Words>(subnormal) : normal;
  return bit_cast<Floats>((size < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

template <class Words, class Floats>
FMGNN_INLINE Words narrow(Floats x, BFloat16) {
  const Words bits = bit_cast<Words>(x);
  return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : Words{} + 0x7fc0;
}

template <class Words, class Floats>
FMGNN_INLINE Words narrow(Floats x, Float16) {
  const Words bits = bit_cast<Words>(x), size = bits & 0x7fffffff;
  const Floats value = bit_cast<Floats>(size);
  const Words subnormal = bit_cast<Words>(value + 0.5f) - 0x3f000000;  // 0.5 has an ulp of 2^-24
  const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words beyond = value == value ? Words{} + 0x7c00 : Words{} + 0x7e00;
  return (value < 0x1p-14f ? subnormal : value < 0x1p16f ? normal : beyond) | (bits >> 16 & 0x8000);
}

// GCC 12 would widen floats in two halves, for four instructions in place of one.
template <class To, class From>
FMGNN_INLINE To convert(From x) {
  if constexpr (kIsDouble<To> && !kIsDouble<From>) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(0xff, x);
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(x);
#endif
  }
  return __builtin_convertvector(x, To);
}

// The first `count` lanes come from memory, and the rest are 0.
template <class S, class E>
FMGNN_INLINE Vec<S> load(const E* from, int64_t count = kLanes<S>) {
  constexpr int n = kLanes<S>;
  using Raw = VectorOf<std::conditional_t<std::is_enum_v<E>, uint16_t, E>, n>;
  const Raw raw = load_first<Raw>(from, count);
  if constexpr (std::is_enum_v<E>) {
    const auto words = __builtin_convertvector(raw, VectorOf<uint32_t, n>);
    return convert<Vec<S>>(widen<VectorOf<float, n>>(words, E{}));
  } else {
    return convert<Vec<S>>(raw);
  }
}

template <class E, class V>
FMGNN_INLINE void store(E* to, V value, int64_t count = kLanes<Scalar<V>>) {
  constexpr int n = kLanes<Scalar<V>>;
  if constexpr (std::is_enum_v<E>) {
    const auto floats = __builtin_convertvector(value, VectorOf<float, n>);
    const auto words = narrow<VectorOf<uint32_t, n>>(floats, E{});
    store_first(to, __builtin_convertvector(words, VectorOf<uint16_t, n>), count);
  } else {
    store_first(to, __builtin_convertvector(value, VectorOf<E, n>), count);
  }
}

template <class S, class V>
FMGNN_INLINE void add_to(S* to, V value) {
  store(to, load<S>(to) + value);
}

template <class S>
FMGNN_INLINE Vec<S> lane_numbers() {
  Vec<S> numbers;
  FMGNN_UNROLL
  for (int lane = 0; lane < kLanes<S>; ++lane) numbers[lane] = lane;
  return numbers;
}

template <class V>
FMGNN_INLINE double lane_sum(V value) {
  double sum = 0;
  for (int lane = 0; lane < kLanes<Scalar<V>>; ++lane) sum += value[lane];
  return sum;
}

// Bit i is set if lane i of the mask is.
template <class Mask>
FMGNN_INLINE unsigned lane_bits(Mask mask) {
  constexpr int n = sizeof mask / sizeof mask[0];
#if defined(__AVX512F__)
  return n == 16 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
  return n == 8 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#else
  unsigned bits = 0;
  FMGNN_UNROLL
  for (int lane = 0; lane < n; ++lane) bits |= mask[lane] & 1 << lane;
  return bits;
#endif
}

// In each run of 2·Half lanes: the `Upper` or lower half of a's run, then that of b's.
template <int Half, bool Upper, class V, int... Lane>
FMGNN_INLINE V halves(V a, V b, std::integer_sequence<int, Lane...>) {
  constexpr int n = sizeof...(Lane);
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((Lane & Half ? n + Lane - Half : Lane) + Upper * Half)...);
#else
  return __builtin_shuffle(a, b,
                           Bits<V>{((Lane & Half ? n + Lane - Half : Lane) + Upper * Half)...});
#endif
}

// Lane j of v[i] changes places with lane i of v[j].
template <int Half = 1, class V>
FMGNN_INLINE void transpose(V (&v)[kLanes<Scalar<V>>]) {
  constexpr int n = kLanes<Scalar<V>>;
  constexpr auto lanes = std::make_integer_sequence<int, n>{};
  FMGNN_UNROLL
  for (int i = 0; i < n; ++i) {
    if (i & Half) continue;
    const V a = v[i], b = v[i + Half];
    v[i] = halves<Half, false>(a, b, lanes), v[i + Half] = halves<Half, true>(a, b, lanes);
  }
  if constexpr (2 * Half < n) transpose<2 * Half>(v);
}

// Lane i of the result is the sum of the lanes of parts[i]: a transposition that adds as it goes,
// for three instructions a vector.
template <class V, int Count = kLanes<Scalar<V>>>
FMGNN_INLINE V lane_sums(const V* parts) {
  if constexpr (Count == 1) {
    return *parts;
  } else {
    constexpr int half = Count / 2;
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<Scalar<V>>>{};
    const V a = lane_sums<V, half>(parts), b = lane_sums<V, half>(parts + half);
    return halves<half, false>(a, b, lanes) + halves<half, true>(a, b, lanes);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
