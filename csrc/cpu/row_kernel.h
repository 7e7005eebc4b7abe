// Any row op, forward or backward. Only the work on one block is compiled for each op. The loop
// around it, with its threads, dtypes and sums, is compiled once (row_kernel.cpp).
//
// A block is a few groups of rows, each with one row for each lane. The groups take each step of
// the skeleton together: they are independent, so their latencies overlap.
#pragma once

#include "cpu/lane_block.h"
#include "cpu/row_stages.h"

namespace fmgnn::FMGNN_TARGET {

inline constexpr int kMaxParams = kMaxManifolds + kMaxManifolds * kMaxManifolds;
inline constexpr int kLeastWide = 16;  // narrower rows run across the lanes

// What the loop and an op exchange for one block, which holds elements E and is computed in S.
template <class S, class E>
struct BlockWork {
  static constexpr int kGroups = ColumnStage<S>::kGroups;
  int64_t width;
  int count;
  Strided<E> x, y, z, grad;
  Strided<E> to_x, to_y, to_z;  // as in Operands
  Vec<S> numbers[kGroups];      // RowState's `number`, for each group
  Vec<S> d_params[kMaxParams];  // each block adds to them
  Params<S> params;

  // For an op that takes `numbers_by_row`. If the rows share them, only the first group's are set.
  bool rows_differ;
  Params<Vec<double>> row_params[kGroups];
  Vec<double> d_row_params[kGroups][2];  // each row's gradient of k and of the scalar

  FMGNN_INLINE const Params<Vec<double>>& params_of_group(int group) const {
    return row_params[rows_differ ? group : 0];
  }
};

// A pass, as far as the loop needs to know it. The names are those of RowShape.
struct PassShape {
  int from_x, outputs, sources, k_count, params;
  bool has_y, has_bias, has_z, has_lam, numbers_by_row;
};

template <class S, class E>
using RunBlock = void (*)(BlockWork<S, E>&);

template <template <class> class Staging, class S, class E>
void run_pass(const PassShape& pass, RunBlock<S, E> run_block, const RowCall& call, int threads);

// A copy of a block's places, which the compiler can keep in registers across its stores.
template <class Pass, class S, class E>
class Places {
 public:
  template <class Work>
  FMGNN_INLINE Places(const Work& w, int64_t pitch)
      : pitch_(pitch), all_{w.x, w.y, w.z, w.grad, w.to_x, w.to_y, w.to_z} {}

  FMGNN_INLINE Operands<Pass, S, E> operator[](int i) const {
    const auto& [x, y, z, grad, to_x, to_y, to_z] = all_;
    return {pitch_, x[i], y[i], z[i], grad[i], to_x[i], to_y[i], to_z[i]};
  }

 private:
  int64_t pitch_;
  Strided<E> all_[7];
};

template <class Pass, class S, class E>
FMGNN_INLINE void run_scalar_stage(BlockWork<S, E>& work, int group,
                                   RowState<Pass, Vec<S>>& state) {
  using Op = typename Pass::Op;
  if constexpr (Pass::backward && Op::outputs == 0) state.number = work.numbers[group];
  if constexpr (Op::numbers_by_row) {
    scalar_stage(work.params_of_group(group), state);
    for (int i = 0; Pass::backward && i < Op::params; ++i) {
      work.d_row_params[group][i] = state.d_params[i];
    }
  } else {
    scalar_stage(work.params, state);
  }
  if constexpr (Pass::targets == 0) work.numbers[group] = state.number;
  const auto holds_row = lane_numbers<S>() < S(work.count - group * kLanes<S>);
  for (int i = 0; Pass::backward && i < Op::params; ++i) {
    work.d_params[i] += select(holds_row, state.d_params[i], Vec<S>{});
  }
}

// A block of a ColumnStage: every step runs across the rows.
template <class Pass, class S>
void run_narrow_block(BlockWork<S, S>& work) {
  using Op = typename Pass::Op;
  using V = Vec<S>;
  constexpr int n = kLanes<S>, sources = Pass::sources;
  const int64_t end = work.width * n;
  const int count = work.count, groups = ceil_div(count, n);
  const Places<Pass, S, S> places(work, end);
  RowState<Pass, V> states[ColumnStage<S>::kGroups];

  for (int g = 0; g < groups; ++g) {
    V sums[sources][sources] = {}, v[sources];
    if constexpr (Op::has_time) {
      places[g].read(0, v);
      FMGNN_UNROLL
      for (int i = 0; i < sources; ++i) {
        if (i != Op::time) time_product(states[g], i) = v[i];
      }
    }
    for (int64_t at = Op::has_time * n; at < end; at += n) {
      places[g].read(at, v);
      for_pairs<Pass>([&](int i, int j) { sums[i][j] += v[i] * v[j]; });
    }
    for_pairs<Pass>([&](int i, int j) { states[g].dots[i][j] = sums[i][j]; });
  }
  for (int g = 0; g < groups; ++g) run_scalar_stage(work, g, states[g]);
  for (int g = 0; Pass::targets > 0 && g < groups; ++g) {
    const auto group = places[g];
    const auto holds_row = lane_numbers<S>() < S(count - g * n);
    for (int64_t at = 0; at < end; at += n) {
      group.combine(at, states[g].coefficients, [&](int t, V sum) {
        if constexpr (Op::has_time) {
          if (at == 0) sum = states[g].coefficients[t][Op::time];
        }
        return group.is_bias(t) ? select(holds_row, sum, V{}) : sum;
      });
    }
  }
}

// The steps along the rows of one group of a RowStage's block, in arithmetic of type A. Memory is
// kept busy throughout: the first step fetches the lines that the second will write, and the
// second those that the next block will read.
template <class Pass, class A, class E>
class WideGroup {
 public:
  template <class Work>
  FMGNN_INLINE WideGroup(const Work& work, int group)
      : top_(group * kLanes<A>),
        steps_(work.width, smaller(kLanes<A>, work.count - top_)),
        places_(work, work.width) {}

  FMGNN_INLINE void multiply(RowState<Pass, Vec<A>>& state) const {
    steps_.multiply(state, rows(), [&](int r, int64_t at) __attribute__((always_inline)) {
      if constexpr (Pass::targets == 0) places_[top_ + r + kLanes<E>].prefetch_sources(at);
      places_[top_ + r].prefetch_targets(at);
    });
  }

  FMGNN_INLINE void combine(const RowState<Pass, Vec<A>>& state) const {
    if constexpr (Pass::targets > 0) {
      steps_.combine(state, rows(), [&](int r, int64_t at) __attribute__((always_inline)) {
        places_[top_ + r + kLanes<E>].prefetch_sources(at);
      });
    }
  }

 private:
  FMGNN_INLINE auto rows() const {
    return [this](int r) __attribute__((always_inline)) { return places_[top_ + r]; };
  }

  int top_;
  AlongRows<Pass, A> steps_;
  Places<Pass, A, E> places_;
};

template <class Pass, class S, class E>
void run_wide_block(BlockWork<S, E>& work) {
  RowState<Pass, Vec<S>> states[kLanes<E> / kLanes<S>];
  const int groups = std::is_same_v<S, E> ? 1 : ceil_div(work.count, kLanes<S>);
  for (int g = 0; g < groups; ++g) WideGroup<Pass, S, E>(work, g).multiply(states[g]);
  for (int g = 0; g < groups; ++g) run_scalar_stage(work, g, states[g]);
  for (int g = 0; g < groups; ++g) WideGroup<Pass, S, E>(work, g).combine(states[g]);
}

// Whether all rows lie in the op's Float32Zone, with products far from the ends of float's range.
template <class Pass, class V>
FMGNN_INLINE bool in_zone(const RowState<Pass, V>& state, V k) {
  constexpr Float32Zone zone = Pass::Op::float32_zone;
  auto inside = V{} == V{};
  for_pairs<Pass>([&](int i, int j) {
    const V dot = state.dots[i][j];
    inside &= magnitude(dot) < 0x1p60f;
    if (i == j) inside &= dot > 0x1p-60f;
    if (i == j && i < zone.vectors) {
      inside &= (k * dot >= float(zone.limit.ball)) & (k * dot <= float(zone.limit.sphere));
    }
  });
  return all_lanes(inside);
}

// Within the zone only the scalar stage runs in double. Any other block starts again.
template <class Pass>
void run_wide_block_in_zone(BlockWork<double, float>& work) {
  constexpr int n = kLanes<double>, sources = Pass::sources;
  RowState<Pass, Vec<float>> state;
  Vec<float> k;
  for (int g = 0; g < 2; ++g) {
    store(reinterpret_cast<float*>(&k) + g * n, work.params_of_group(g).k[0]);
  }
  WideGroup<Pass, float, float>(work, 0).multiply(state);
  if (!in_zone(state, k)) return run_wide_block<Pass>(work);
  for (int g = 0; g * n < work.count; ++g) {
    const auto half = [&](Vec<float>& v) { return reinterpret_cast<float*>(&v) + g * n; };
    RowState<Pass, Vec<double>> wide;
    for_pairs<Pass>([&](int i, int j) { wide.dots[i][j] = load<double>(half(state.dots[i][j])); });
    run_scalar_stage(work, g, wide);
    FMGNN_UNROLL
    for (int i = 0; i < Pass::targets * sources; ++i) {
      const int t = i / sources, s = i % sources;
      store(half(state.coefficients[t][s]), wide.coefficients[t][s]);
    }
  }
  WideGroup<Pass, float, float>(work, 0).combine(state);
}

// For a number that, but where `Op::needs_space`, depends on one vector's time alone. Of such a
// block only the first cache line of each row is read.
template <class Pass, class E>
void run_wide_block_by_time(BlockWork<double, E>& work) {
  using Op = typename Pass::Op;
  static_assert(Op::inputs == 1 && Op::outputs == 0);
  constexpr int n = kLanes<double>;
  const int count = work.count;
  RowState<Pass, Vec<double>> states[kLanes<E> / n] = {};
  for (int g = 0; g * n < count; ++g) {
    Vec<double> time;
    FMGNN_UNROLL
    for (int lane = 0; lane < n; ++lane) {
      time[lane] = *work.x[smaller(g * n + lane, count - 1)];
      __builtin_prefetch(work.x[g * n + lane + 2 * kLanes<E>]);
    }
    const auto needs_space = Op::needs_space(time, work.params_of_group(g));
    if (!all_lanes(needs_space == 0)) return run_wide_block<Pass>(work);
    time_product(states[g], 0) = time;
  }
  for (int g = 0; g * n < count; ++g) run_scalar_stage(work, g, states[g]);
  for (int r = 0; Pass::backward && r < count; ++r) {
    memset(work.to_x[r], 0, work.width * sizeof(E));
    *work.to_x[r] = E(states[r / n].coefficients[0][Op::time][r % n]);
  }
}

template <class Pass, class S, class E>
constexpr RunBlock<S, E> wide_route() {
  using Op = typename Pass::Op;
  if constexpr (requires(Params<S> params) { Op::needs_space(S{}, params); }) {
    return run_wide_block_by_time<Pass, E>;
  } else if constexpr (Op::float32_zone.vectors > 0 && !std::is_same_v<S, E>) {
    return run_wide_block_in_zone<Pass>;
  } else {
    return run_wide_block<Pass, S, E>;
  }
}

template <class Op>
void run_row_op(const RowCall& call, int threads) {
  static_assert(Op::k_count <= kMaxManifolds && Op::params <= kMaxParams);
  static_assert(Op::needs_double || !Op::numbers_by_row);
  with_pass<Op>(call, [&]<class Pass, class S>() {
    constexpr PassShape pass{.from_x = Op::from_x,
                             .outputs = Op::outputs,
                             .sources = Pass::sources,
                             .k_count = Op::k_count,
                             .params = Op::params,
                             .has_y = Op::second != Second::none,
                             .has_bias = Op::has_bias,
                             .has_z = Op::has_z,
                             .has_lam = Op::has_lam,
                             .numbers_by_row = Op::numbers_by_row};
    if (call.width < kLeastWide) {
      return run_pass<ColumnStage>(pass, run_narrow_block<Pass, S>, call, threads);
    }
    if constexpr (Op::needs_double) {
      if (call.x.dtype != DType::float64) {
        return run_pass<RowStage>(pass, wide_route<Pass, S, float>(), call, threads);
      }
    }
    run_pass<RowStage>(pass, wide_route<Pass, S, S>(), call, threads);
  });
}

}  // namespace fmgnn::FMGNN_TARGET
