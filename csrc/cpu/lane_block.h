// The skeleton of math/skeleton.h for one block. The inner products and the linear combination run
// along a row; the scalar stage between them runs across rows, one in each lane.
#pragma once

#include "cpu/operands.h"

namespace fmgnn::FMGNN_TARGET {

// Out of line: a pass needs it up to 30 times.
template <class V>
__attribute__((noinline)) V sum_parts(const V* parts) {
  return lane_sums(parts);
}

// Out of line: every layout of a pass shares it.
template <class Pass, class V, class K>
__attribute__((noinline)) void scalar_stage(const Params<K>& params, RowState<Pass, V>& state) {
  Pass::coefficients(params, state);
}

// Of a curvature or a scalar for each row, those from `first`. Lanes from `end` on repeat the last.
inline Vec<double> numbers_of_rows(const double* numbers, int64_t first, int64_t end) {
  if (end - first >= kLanes<double>) return load<double>(numbers + first);
  Vec<double> found{};
  for (int r = 0; r < kLanes<double>; ++r) found[r] = numbers[smaller(first + r, end - 1)];
  return found;
}

// The two steps along rows of `length` elements, which fill at least one vector. If they are no
// whole number of vectors, the first is short, and the second overlaps it. `row_at(r)` gives a
// row's Operands, and `request(r, at)` is the moment to prefetch.
template <class Pass, class S>
struct AlongRows {
  using Op = typename Pass::Op;
  using V = Vec<S>;
  static constexpr int sources = Pass::sources, targets = Pass::targets;

  int64_t length, head;
  int count;

  AlongRows(int64_t length, int count)
      : length(length), head(uint64_t(length - 1) % kLanes<S> + 1), count(count) {}

  // Lanes past `count` repeat the last row.
  template <class RowAt, class Request>
  FMGNN_INLINE void multiply(RowState<Pass, V>& state, RowAt row_at, Request request) const {
    const auto in_space = (lane_numbers<S>() >= S(Op::has_time)) & (lane_numbers<S>() < S(head));
    V parts[sources][sources][kLanes<S>];
    for (int lane = 0; lane < kLanes<S>; ++lane) {
      V sums[sources][sources], v[sources];
      const int r = smaller(lane, count - 1);
      const auto row = row_at(r);
      request(r, 0);
      row.read(0, v);
      FMGNN_UNROLL
      for (int i = 0; i < sources; ++i) {
        if (i == Op::time) continue;
        if constexpr (Op::has_time) time_product(state, i)[lane] = v[i][0];
        v[i] = select(in_space, v[i], V{});
      }
      for_pairs<Pass>([&](int i, int j) { sums[i][j] = v[i] * v[j]; });
      for (int64_t at = head; at < length; at += kLanes<S>) {
        request(r, at);
        row.read(at, v);
        for_pairs<Pass>([&](int i, int j) { sums[i][j] += v[i] * v[j]; });
      }
      for_pairs<Pass>([&](int i, int j) { parts[i][j][lane] = sums[i][j]; });
    }
    for_pairs<Pass>([&](int i, int j) { state.dots[i][j] = sum_parts(parts[i][j]); });
  }

  template <class RowAt, class Request>
  FMGNN_INLINE void combine(const RowState<Pass, V>& state, RowAt row_at, Request request) const {
    for (int r = 0; r < count; ++r) {
      V coefficients[targets][sources];
      FMGNN_UNROLL
      for (int i = 0; i < targets * sources; ++i) {
        coefficients[i / sources][i % sources] =
            splat<V>(state.coefficients[i / sources][i % sources][r]);
      }
      const auto row = row_at(r);
      int64_t at = 0, next = head;
      do {
        request(r, at);
        row.combine(at, coefficients, [&](int t, V sum) {
          if constexpr (Op::has_time) {
            if (at == 0) sum = select(lane_numbers<S>() == 0, coefficients[t][Op::time], sum);
          }
          if (row.is_bias(t) && at == 0) sum = select(lane_numbers<S>() < S(head), sum, V{});
          return sum;
        });
        at = next, next += kLanes<S>;
      } while (at < length);
    }
  }
};

// The skeleton on a Stage's blocks, for a kernel that drives the steps itself.
template <class Pass, class S>
struct RowBlock {
  using Op = typename Pass::Op;
  using V = Vec<S>;

  int64_t pitch;  // from one vector of a row to the next
  Block<S> x, y, z, grad;
  RowState<Pass, V> state;

  explicit RowBlock(int64_t width) : pitch(padded<S>(width)) {}

  void multiply(Prefetcher& ahead) {
    Prefetcher requests = ahead;
    steps().multiply(
        state, [&](int r) { return row_at(r); }, [&](int, int64_t) { twice(requests); });
    ahead = requests;
  }

  template <class K>
  void find_coefficients(const Params<K>& params) {
    scalar_stage(params, state);
  }

  // The targets are those of Operands.
  void combine(const Block<S>& to_x, const Block<S>& to_y, const Block<S>& to_z,
               Prefetcher requests) const {
    const auto with_targets = [&](int r) {
      Operands<Pass, S> row = row_at(r);
      row.to_x = to_x.row[r], row.to_y = to_y.row[r], row.to_z = to_z.row[r];
      return row;
    };
    steps().combine(state, with_targets, [&](int, int64_t) { twice(requests); });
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
  // The rounding tells the compiler that no vector is short.
  FMGNN_INLINE AlongRows<Pass, S> steps() const { return {pitch & -kLanes<S>, x.count}; }

  FMGNN_INLINE Operands<Pass, S> row_at(int r) const {
    return {pitch, x.row[r], Op::second != Second::none ? y.row[r] : nullptr,
            Op::has_z ? z.row[r] : nullptr, Pass::sources > Op::basis ? grad.row[r] : nullptr};
  }

  static FMGNN_INLINE void twice(Prefetcher& requests) { requests.step(), requests.step(); }
};

}  // namespace fmgnn::FMGNN_TARGET
