// N vectors that go through a formula side by side. A distance is one chain of about a hundred
// cycles, too long for the processor to overlap with the next by itself; in a bundle, neighbouring
// instructions are independent.
#pragma once

#include "cpu/simd.h"
#include "math/roots.h"

namespace fmgnn::FMGNN_TARGET {

template <class V, int N>
struct Bundle {
  V part[N];
};

template <class V, int N>
struct LaneTypes<Bundle<V, N>> {
  using Scalar = typename LaneTypes<V>::Scalar;
  using Bits = Bundle<typename LaneTypes<V>::Bits, N>;
};

// The bundle of `make(0)` to `make(N - 1)`.
template <int N, class Make>
FMGNN_INLINE auto bundle(Make make) {
  Bundle<decltype(make(0)), N> result;
  FMGNN_UNROLL
  for (int i = 0; i < N; ++i) result.part[i] = make(i);
  return result;
}

#define FMGNN_EACH(expression) \
  bundle<N>([&](int i) __attribute__((always_inline)) { return expression; })

// N vectors that are adjacent in memory.
template <int N, class S>
FMGNN_INLINE Bundle<Vec<S>, N> load_bundle(const S* from) {
  return FMGNN_EACH(load<S>(from + i * kLanes<S>));
}

template <class V, int N>
FMGNN_INLINE void store_bundle(Scalar<V>* to, Bundle<V, N> values) {
  FMGNN_UNROLL
  for (int i = 0; i < N; ++i) store(to + i * kLanes<Scalar<V>>, values.part[i]);
}

#define FMGNN_BUNDLE_OPERATOR(op)                                               \
  template <class V, int N>                                                     \
  FMGNN_INLINE auto operator op(const Bundle<V, N>& a, const Bundle<V, N>& b) { \
    return FMGNN_EACH(a.part[i] op b.part[i]);                                  \
  }                                                                             \
  template <class V, int N>                                                     \
  FMGNN_INLINE auto operator op(const Bundle<V, N>& a, Scalar<V> b) {           \
    return FMGNN_EACH(a.part[i] op b);                                          \
  }                                                                             \
  template <class V, int N>                                                     \
  FMGNN_INLINE auto operator op(Scalar<V> a, const Bundle<V, N>& b) {           \
    return FMGNN_EACH(a op b.part[i]);                                          \
  }

FMGNN_BUNDLE_OPERATOR(+)
FMGNN_BUNDLE_OPERATOR(-)
FMGNN_BUNDLE_OPERATOR(*)
FMGNN_BUNDLE_OPERATOR(/)
FMGNN_BUNDLE_OPERATOR(<)
FMGNN_BUNDLE_OPERATOR(>)
FMGNN_BUNDLE_OPERATOR(==)
FMGNN_BUNDLE_OPERATOR(&)
FMGNN_BUNDLE_OPERATOR(|)
FMGNN_BUNDLE_OPERATOR(<<)
FMGNN_BUNDLE_OPERATOR(>>)

template <class V, int N>
FMGNN_INLINE auto operator-(const Bundle<V, N>& a) {
  return FMGNN_EACH(-a.part[i]);
}

template <class Mask, class V, int N>
FMGNN_INLINE auto select(Bundle<Mask, N> mask, Bundle<V, N> yes, Bundle<V, N> no) {
  return FMGNN_EACH(select(mask.part[i], yes.part[i], no.part[i]));
}

template <class Mask, int N>
FMGNN_INLINE bool all_lanes(Bundle<Mask, N> mask) {
  Mask all = mask.part[0];
  FMGNN_UNROLL
  for (int i = 1; i < N; ++i) all &= mask.part[i];
  return all_lanes(all);
}

// Adds all parts to `sum`. Only the last addition waits for its earlier value.
template <class V, int N>
FMGNN_INLINE void add_parts(V& sum, Bundle<V, N> a) {
  V parts = a.part[0];
  FMGNN_UNROLL
  for (int i = 1; i < N; ++i) parts += a.part[i];
  sum += parts;
}

template <class To, class V, int N>
FMGNN_INLINE To bit_cast(Bundle<V, N> a) {
  return FMGNN_EACH(bit_cast<std::remove_cvref_t<decltype(To{}.part[0])>>(a.part[i]));
}

template <class V, int N>
FMGNN_INLINE auto magnitude(Bundle<V, N> a) {
  return FMGNN_EACH(magnitude(a.part[i]));
}

template <class V, int N>
FMGNN_INLINE auto root(Bundle<V, N> a) {
  return FMGNN_EACH(root(a.part[i]));
}

template <class V, int N>
FMGNN_INLINE auto estimate_inverse_root(Bundle<V, N> a) {
  return FMGNN_EACH(estimate_inverse_root(a.part[i]));
}

}  // namespace fmgnn::FMGNN_TARGET
