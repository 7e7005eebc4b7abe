// The sources and targets of a pass (math/skeleton.h) in memory, one vector of each at a time.
#pragma once

#include "cpu/stage.h"
#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET {

// Calls `run(i, j)` for each inner product that a pass needs, but those with the time axis.
template <class Pass, class Run>
FMGNN_INLINE void for_pairs(Run run) {
  FMGNN_UNROLL
  for (int i = 0; i < Pass::sources; ++i) {
    FMGNN_UNROLL
    for (int j = 0; j < Pass::sources; ++j) {
      if (i <= j && i != Pass::Op::time && j != Pass::Op::time && Pass::uses(i, j)) run(i, j);
    }
  }
}

// The product of a source with the time axis, which is the source's first element.
template <class Pass, class V>
FMGNN_INLINE V& time_product(RowState<Pass, V>& state, int source) {
  return state.dots[smaller(source, Pass::Op::time)][larger(source, Pass::Op::time)];
}

// Elements E widen to S as they are read, and are rounded once as they are written.
template <class Pass, class S, class E = S>
struct Operands {
  using Op = typename Pass::Op;
  using V = Vec<S>;
  static constexpr int sources = Pass::sources, targets = Pass::targets;

  int64_t pitch;  // from one vector of an operand to the next
  const E *x, *y, *z, *grad;
  // Forward, all targets go to `to_x`. Backward, each operand has its own; a bias's is added.
  E *to_x = nullptr, *to_y = nullptr, *to_z = nullptr;

  static FMGNN_INLINE constexpr bool is_bias(int target) {
    return Pass::backward && Op::has_bias && target >= Op::from_x;
  }

  FMGNN_INLINE void read(int64_t at, V (&v)[sources]) const {
    FMGNN_UNROLL
    for (int i = 0; i < sources; ++i) {
      if (is_stored(i)) v[i] = load<S>(source(i) + at);
    }
    if constexpr (Op::y_sign != 0) v[Op::inputs] = Op::y_sign > 0 ? v[0] + v[1] : v[0] - v[1];
    if constexpr (Op::rectified) v[1] = select(v[0] > 0, v[0], V{});
    if constexpr (Op::rectified && Pass::backward) v[2] = select(v[0] > 0, v[2], V{});
  }

  // `amend(t, sum)` gives what is written for target t, from its sum without the time axis.
  template <class Amend>
  FMGNN_INLINE void combine(int64_t at, const V (&coefficients)[targets ? targets : 1][sources],
                            Amend amend) const {
    V v[sources];
    read(at, v);
    FMGNN_UNROLL
    for (int t = 0; t < targets; ++t) {
      V sum = coefficients[t][0] * v[0];
      FMGNN_UNROLL
      for (int s = 1; s < sources; ++s) {
        if (s != Op::time) sum += coefficients[t][s] * v[s];
      }
      sum = amend(t, sum);
      store(target(t) + at, is_bias(t) ? load<S>(target(t) + at) + sum : sum);
    }
  }

  FMGNN_INLINE void prefetch_sources(int64_t at) const {
    FMGNN_UNROLL
    for (int i = 0; i < sources; ++i) {
      const bool repeats = Op::has_bias && i >= Op::from_x && i < Op::inputs;
      if (is_stored(i) && !repeats) __builtin_prefetch(source(i) + at, 0, 2);
    }
  }

  FMGNN_INLINE void prefetch_targets(int64_t at) const {
    FMGNN_UNROLL
    for (int t = 0; t < targets; ++t) {
      if (!is_bias(t)) __builtin_prefetch(target(t) + at, 1, 2);
    }
  }

 private:
  static FMGNN_INLINE constexpr bool is_stored(int i) { return i < Op::inputs || i >= Op::basis; }

  FMGNN_INLINE const E* source(int i) const {
    if (i >= Op::basis) return grad + (i - Op::basis) * pitch;
    return i < Op::from_x ? x + i * pitch : i == Op::from_x ? y : z;
  }

  FMGNN_INLINE E* target(int t) const {
    constexpr int in_x = Pass::backward ? Op::from_x : targets;
    return t < in_x ? to_x + t * pitch : t == in_x ? to_y : to_z;
  }
};

}  // namespace fmgnn::FMGNN_TARGET
