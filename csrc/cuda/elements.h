// Reading and writing elements whose dtype is known only at run time. Every thread takes the same
// branch, and one kernel then serves all dtypes and their mixtures.
#pragma once

#include <platform.h>

#include "math/lanes.h"

#define FMGNN_DEVICE __device__ __forceinline__

namespace fmgnn::gpu {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// The widest access that a thread has: 128 bits.
struct alignas(16) Wide {
  uint32_t words[4];
};

// How many adjacent elements a thread handles at a time, when it computes in S.
template <class S>
inline constexpr int kChunk = 32 / sizeof(S);

FMGNN_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

template <class Integer>
FMGNN_INLINE constexpr Integer ceil_div(Integer count, Integer each) {
  return (count + each - 1) / each;
}

// How many of `count` things lie in the piece that starts at `first`.
FMGNN_INLINE constexpr int piece(int64_t count, int64_t first, int most) {
  return count - first < most ? int(count - first) : most;
}

FMGNN_INLINE char* address(const Rows& rows, int64_t row, int64_t column = 0) {
  return static_cast<char*>(rows.data) + (row * rows.stride + column) * size_of(rows.dtype);
}

// Calls `run` with a value of the dtype's type. Work in float never meets float64.
template <class S, class Run>
FMGNN_DEVICE void with_element(DType dtype, Run run) {
  if constexpr (kIsDouble<S>) {
    if (dtype == DType::float64) return run(double{});
  }
  if (dtype == DType::float32) return run(float{});
  if (dtype == DType::bfloat16) return run(BFloat16{});
  run(Float16{});
}

// The halves convert by way of float.
template <class To, class From>
FMGNN_DEVICE To convert(From value) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2) {
    return To(float(value));
  } else {
    return To(value);
  }
}

template <class S>
FMGNN_DEVICE S read_one(const Rows& rows, int64_t row, int64_t column) {
  S value;
  const char* from = address(rows, row, column);
  with_element<S>(rows.dtype,
                  [&]<class E>(E) { value = convert<S>(*reinterpret_cast<const E*>(from)); });
  return value;
}

template <class S>
FMGNN_DEVICE void write_one(const Rows& rows, int64_t row, int64_t column, S value) {
  char* to = address(rows, row, column);
  with_element<S>(rows.dtype, [&]<class E>(E) { *reinterpret_cast<E*>(to) = convert<E>(value); });
}

// N elements as the fewest accesses that move them. They lie at a multiple of their size, or of 16.
template <class E, int N>
struct Packed {
  using Access = std::conditional_t<N * sizeof(E) < sizeof(Wide), uint64_t, Wide>;
  Access accesses[N * sizeof(E) / sizeof(Access)];
};

template <class E, class S, int N>
FMGNN_DEVICE void read_packed(const void* from, S (&values)[N]) {
  const Packed<E, N> packed = *static_cast<const Packed<E, N>*>(from);
  E elements[N];
  memcpy(static_cast<void*>(elements), &packed, sizeof packed);
  FMGNN_UNROLL
  for (int i = 0; i < N; ++i) values[i] = convert<S>(elements[i]);
}

template <class E, class S, int N>
FMGNN_DEVICE void write_packed(void* to, const S (&values)[N]) {
  E elements[N];
  FMGNN_UNROLL
  for (int i = 0; i < N; ++i) elements[i] = convert<E>(values[i]);
  Packed<E, N> packed;
  memcpy(&packed, elements, sizeof packed);
  *static_cast<Packed<E, N>*>(to) = packed;
}

// A chunk of a row in global memory, at any alignment. Columns past `width` read as 0.
template <class S>
FMGNN_DEVICE void read_chunk(const Rows& rows, int64_t row, int64_t column, int64_t width,
                             S (&values)[kChunk<S>]) {
  const char* from = address(rows, row, column);
  const int count = piece(width, column, kChunk<S>);
  with_element<S>(rows.dtype, [&]<class E>(E) {
    if (count == kChunk<S> && uintptr_t(from) % alignof(Packed<E, kChunk<S>>) == 0) {
      return read_packed<E>(from, values);
    }
    FMGNN_UNROLL
    for (int i = 0; i < kChunk<S>; ++i) {
      values[i] = i < count ? convert<S>(reinterpret_cast<const E*>(from)[i]) : S{};
    }
  });
}

// Sums each value over the lanes whose numbers differ only in the bits from `low` to below `high`,
// both powers of two. All of those lanes get the same bits.
template <class S, int N>
FMGNN_DEVICE void sum_lanes(S (&values)[N], int low, int high) {
  for (int bit = low; bit < high; bit *= 2) {
    FMGNN_UNROLL
    for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kAllLanes, values[i], bit);
  }
}

}  // namespace fmgnn::gpu
