// The number type T of every formula in math/ is a float, a double, or a compiler vector of them
// with one row in each lane. Formulas therefore use `select` where a branch would depend on data.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

// Each instruction set compiles this code into its own namespace, so that the linker cannot hand
// one of them the machine code of another.
#ifndef FMGNN_TARGET
#error "FMGNN_TARGET must name the namespace of this build"
#endif

#ifdef __CUDACC__
#define FMGNN_INLINE __host__ __device__ __forceinline__
#define FMGNN_UNROLL _Pragma("unroll")
#define FMGNN_UNROLL_ON_GPU _Pragma("unroll")
#elif defined( \
    FMGNN_QUICK_BUILD)  // for tests, where the compiler's time counts and the code's does not
#define FMGNN_INLINE inline
#define FMGNN_UNROLL
#define FMGNN_UNROLL_ON_GPU
#else
#define FMGNN_INLINE inline __attribute__((always_inline))
#define FMGNN_UNROLL _Pragma("GCC unroll 32")
#define FMGNN_UNROLL_ON_GPU  // registers need constant indices there; here it only bloats the code
#endif

// For a long step that many ops share. A CPU calls one copy; a GPU needs it inline, in registers.
#ifdef __CUDACC__
#define FMGNN_SHARED_ON_CPU FMGNN_INLINE
#else
#define FMGNN_SHARED_ON_CPU __attribute__((noinline))
#endif

namespace fmgnn::FMGNN_TARGET {

template <class T>
struct LaneTypes {
  using Scalar = std::remove_cvref_t<decltype(T{}[0])>;
  using Bits = decltype(T{} < T{});
};
template <>
struct LaneTypes<float> {
  using Scalar = float;
  using Bits = int32_t;
};
template <>
struct LaneTypes<double> {
  using Scalar = double;
  using Bits = int64_t;
};

template <class T>
using Scalar = typename LaneTypes<T>::Scalar;
template <class T>
using Bits = typename LaneTypes<T>::Bits;
template <class T>
inline constexpr bool kIsDouble = sizeof(Scalar<T>) == 8;
template <class T>
inline constexpr int kMantissaBits = kIsDouble<T> ? 52 : 23;
template <class T>
inline constexpr int kExponentBias = kIsDouble<T> ? 1023 : 127;

template <class T>
FMGNN_INLINE T splat(Scalar<T> value) {
  return value - T{};
}

template <class Mask, class T>
FMGNN_INLINE T select(Mask mask, T yes, T no) {
  return mask ? yes : no;
}

template <class Mask>
FMGNN_INLINE bool all_lanes(Mask mask) {
  if constexpr (std::is_integral_v<Mask>) {
    return mask;
  } else {
#ifdef __AVX2__
    if constexpr (sizeof mask == 32) return _mm256_movemask_ps(__m256(mask)) == 0xff;
#endif
#ifdef __AVX512DQ__
    if constexpr (sizeof mask == 64) return _mm512_movepi32_mask(__m512i(mask)) == 0xffff;
#endif
    auto all = mask[0];
    for (unsigned lane = 1; lane < sizeof mask / sizeof all; ++lane) all &= mask[lane];
    return all;
  }
}

template <class To, class From>
FMGNN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Both keep a NaN in `x`.
template <class T>
FMGNN_INLINE T at_least(T x, Scalar<T> floor) {
  return select(x < floor, splat<T>(floor), x);
}
template <class T>
FMGNN_INLINE T at_most(T x, Scalar<T> ceiling) {
  return select(x > ceiling, splat<T>(ceiling), x);
}

template <class T>
FMGNN_INLINE T magnitude(T x) {
  return bit_cast<T>(bit_cast<Bits<T>>(x) & ~bit_cast<Bits<T>>(splat<T>(-0.0)));
}

template <class T>
FMGNN_INLINE T root(T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::sqrt(x);
  } else {
    // GCC 12 can crash when it has to vectorise the loop below at these widths.
#ifdef __AVX512F__
    if constexpr (sizeof x == 64 && kIsDouble<T>) return _mm512_maskz_sqrt_pd(0xff, x);
    if constexpr (sizeof x == 64 && !kIsDouble<T>) return _mm512_maskz_sqrt_ps(0xffff, x);
#endif
#ifdef __AVX2__
    if constexpr (sizeof x == 32 && kIsDouble<T>) return _mm256_sqrt_pd(x);
    if constexpr (sizeof x == 32 && !kIsDouble<T>) return _mm256_sqrt_ps(x);
#endif
    T result;
    FMGNN_UNROLL
    for (unsigned lane = 0; lane < sizeof(T) / sizeof(x[0]); ++lane) {
      result[lane] = std::sqrt(x[lane]);
    }
    return result;
  }
}

}  // namespace fmgnn::FMGNN_TARGET
