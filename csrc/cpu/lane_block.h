// The skeleton of math/skeleton.h for one block. The inner products and the linear combination run
// along a row; the scalar stage between them runs across rows, one in each lane.
#pragma once

#include "cpu/stage.h"
#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET {

// Out of line: a pass needs it up to 30 times.
template <class V>
__attribute__((noinline)) V sum_parts(const V* parts) {
  return lane_sums(parts);
}

template <class Pass, class S>
struct RowBlock {
  using Op = typename Pass::Op;
  using V = Vec<S>;
  static constexpr int sources = Pass::sources, targets = Pass::targets;

  int64_t pitch;  // from one vector of a row to the next
  Block<S> x, y, z, grad;
  RowState<Pass, V> state;

  explicit RowBlock(int64_t width) : pitch(padded<S>(width)) {}

  void multiply(Prefetcher& ahead) {
    Prefetcher requests = ahead;
    V parts[sources][sources][kLanes<S>];
    for (int r = 0; r < kLanes<S>; ++r) {
      V sums[sources][sources] = {}, v[sources];
      const Row row = row_at(r);
      for (int64_t column = 0; column < row.pitch; column += kLanes<S>) {
        row.read(column, v);
        if (Op::has_time && column == 0) take_times(r, v);
        requests.step();
        requests.step();
        for_pairs([&](int i, int j) { sums[i][j] += v[i] * v[j]; });
      }
      for_pairs([&](int i, int j) { parts[i][j][r] = sums[i][j]; });
    }
    ahead = requests;
    for_pairs([&](int i, int j) { state.dots[i][j] = sum_parts(parts[i][j]); });
  }

  __attribute__((noinline)) void find_coefficients(const Params<S>& params) {
    Pass::coefficients(params, state);
  }

  // Forward, all targets go to `to_x`. Backward, each operand has its own; a bias's is added.
  void combine(const Block<S>& to_x, const Block<S>& to_y, const Block<S>& to_z,
               Prefetcher requests) const {
    constexpr int in_x = Pass::backward ? Op::from_x : targets;
    for (int r = 0; r < x.count; ++r) {
      V coefficients[targets][sources], v[sources];
      FMGNN_UNROLL
      for (int i = 0; i < targets * sources; ++i) {
        coefficients[i / sources][i % sources] =
            splat<V>(state.coefficients[i / sources][i % sources][r]);
      }
      const Row row = row_at(r);
      S *const first = to_x.row[r], *const second = to_y.row[r], *const third = to_z.row[r];
      for (int64_t column = 0; column < row.pitch; column += kLanes<S>) {
        row.read(column, v);
        requests.step();
        requests.step();
        FMGNN_UNROLL
        for (int t = 0; t < targets; ++t) {
          V sum = coefficients[t][0] * v[0];
          FMGNN_UNROLL
          for (int s = 1; s < sources; ++s) {
            if (s != Op::time) sum += coefficients[t][s] * v[s];
          }
          if constexpr (Op::has_time) {
            if (column == 0) sum = select(lane_numbers<S>() == 0, coefficients[t][Op::time], sum);
          }
          if (t < in_x) {
            store(first + t * row.pitch + column, sum);
          } else if (Op::has_bias) {
            add_to(second + column, sum);
          } else {
            store((t == in_x ? second : third) + column, sum);
          }
        }
      }
    }
  }

  // The whole pass, for an op with no operand y whose rows are in cache.
  void run(const Params<S>& params, const Block<S>& to) {
    Prefetcher nothing;
    multiply(nothing);
    find_coefficients(params);
    combine(to, to, to, nothing);
  }

  // A parameter's gradient in the lanes that hold rows.
  V d_param(int index) const {
    return select(lane_numbers<S>() < S(x.count), state.d_params[index], V{});
  }

 private:
  struct Row {
    const S *x, *y, *z, *grad;
    int64_t pitch;

    FMGNN_INLINE void read(int64_t column, V (&v)[sources]) const {
      FMGNN_UNROLL
      for (int i = 0; i < Op::from_x; ++i) v[i] = load<S>(x + i * pitch + column);
      if constexpr (Op::second != Second::none) v[Op::from_x] = load<S>(y + column);
      if constexpr (Op::has_z) v[2] = load<S>(z + column);
      if constexpr (Op::y_sign != 0) v[Op::inputs] = Op::y_sign > 0 ? v[0] + v[1] : v[0] - v[1];
      FMGNN_UNROLL
      for (int i = Op::basis; i < sources; ++i) {
        v[i] = load<S>(grad + (i - Op::basis) * pitch + column);
      }
    }
  };

  FMGNN_INLINE Row row_at(int r) const {
    return {x.row[r], Op::second != Second::none ? y.row[r] : nullptr,
            Op::has_z ? z.row[r] : nullptr, sources > Op::basis ? grad.row[r] : nullptr, pitch};
  }

  // Moves each source's first element out of its vector, to be its product with the time axis.
  FMGNN_INLINE void take_times(int r, V (&v)[sources]) {
    FMGNN_UNROLL
    for (int i = 0; Op::has_time && i < sources; ++i) {
      if (i == Op::time) continue;
      state.dots[smaller(i, Op::time)][larger(i, Op::time)][r] = v[i][0];
      v[i] = select(lane_numbers<S>() == 0, V{}, v[i]);
    }
  }

  template <class Run>
  static FMGNN_INLINE void for_pairs(Run run) {
    FMGNN_UNROLL
    for (int i = 0; i < sources; ++i) {
      FMGNN_UNROLL
      for (int j = 0; j < sources; ++j) {
        if (i <= j && i != Op::time && j != Op::time && Pass::uses(i, j)) run(i, j);
      }
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
