// aggregate(fuse_tangent(v)), with neither the fused rows nor their gradients in memory.
//
// A node's fused row for manifold m is of_bias[m] b + Σ_n of_vector[m][n] v_n. Forward finds these
// factors for each node, and applies them as it gathers v. If all manifolds share one vector, a
// neighbour thus costs d + 2M numbers. Backward gathers a block's gradients into the cache, and
// takes them through the fusion there. The mean over the manifolds is taken of the factors.
#include "generated/calls/fuse_aggregate.h"

#include <bit>

#include "cpu/fusion_weights.h"
#include "cpu/gather.h"
#include "cpu/lane_block.h"
#include "generated/calls/fuse_aggregate_mean.h"
#include "generated/row_op_names.h"
#include "math/fuse.h"

namespace fmgnn::FMGNN_TARGET {

void row_op(const RowCall& call, int threads);

namespace {

using V = Vec<float>;
constexpr int lanes = kLanes<float>;

struct Call : FuseAggregateCall {
  bool averages;

  int64_t result_width() const { return (averages ? 1 : manifolds) * width; }
};

// Gives each of a row's `copies` vectors the sum of the first `summed`, divided by `copies`. That
// is their mean, or for one vector the gradient of a mean.
template <class S>
void spread(S* row, int64_t summed, int64_t copies, int64_t width) {
  for (int64_t c = 0; c < width; c += kLanes<S>) {
    const int64_t count = smaller(kLanes<S>, width - c);
    Vec<S> sum{};
    for (int64_t m = 0; m < summed; ++m) sum += load<S>(row + m * width + c, count);
    for (int64_t m = 0; m < copies; ++m) store(row + m * width + c, sum * (S(1) / copies), count);
  }
}

void spread_all(const Call& call, const Rows& states, int64_t summed, int threads) {
  const Split split(call.sources, states.stride);
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    for (int64_t task; queue.next(task);) {
      split.for_blocks<float, 1>(task, [&](int64_t row, int) {
        const auto run = [&](auto* all) {
          spread(all + row * states.stride, summed, call.manifolds, call.width);
        };
        if (states.dtype == DType::float64) return run(static_cast<double*>(states.data));
        run(static_cast<float*>(states.data));
      });
    }
  });
}

// The two ops one after the other, through memory.
void run_in_two_passes(const Call& call, int threads) {
  const int64_t size = call.result_width();
  const States fused(call.sources, call.manifolds * call.width,
                     States::for_operands_of(call.v.dtype));
  RowCall fusion;
  fusion.op = RowOp::fuse_tangent;
  fusion.rows = call.sources, fusion.width = call.width;
  fusion.manifolds = call.manifolds, fusion.manifolds_or_1 = call.manifolds_or_1;
  fusion.x = call.v, fusion.y = call.bias, fusion.lam = call.lam, fusion.k = call.k;
  if (!call.grad.data) {
    fusion.out = fused;
    row_op(fusion, threads);
    if (call.averages) spread_all(call, fused, call.manifolds, threads);
    return SparseProduct{Csr::incoming(call), size, fused, call.out}.run(threads);
  }
  SparseProduct{Csr::outgoing(call, call.sources), size, call.grad, fused}.run(threads);
  if (call.averages) spread_all(call, fused, 1, threads);
  fusion.grad = fused, fusion.grad_x = call.grad_v, fusion.grad_y = call.grad_bias;
  fusion.grad_lam = call.grad_lam, fusion.grad_k = call.grad_k;
  row_op(fusion, threads);
}

// What all nodes share.
struct Parameters {
  Params<float> params;
  Buffer<float> bias;

  explicit Parameters(const Call& call)
      : params(make_params<float>(call.k, call.manifolds, call.v.dtype)),
        bias(padded<float>(call.width)) {
    read_row<float>(call.bias, 0, 0, call.width, bias);
    read_fusion_weights(call.lam, call.manifolds, params);
  }
};

// The alignment keeps a node's factors in one cache line.
template <int M, int FromX>
struct alignas(std::bit_ceil(sizeof(float) * M * (FromX + 1)) < kCacheLine
                   ? std::bit_ceil(sizeof(float) * M * (FromX + 1))
                   : kCacheLine) Factors {
  float of_bias[M], of_vector[M][FromX];
};

// There are as many `Outputs` as manifolds, or one for their mean.
template <int M, int Outputs, int FromX>
void find_factors(const Call& call, const Parameters& shared, Factors<Outputs, FromX>* factors,
                  int threads) {
  using Pass = Forward<fuse::FuseTangent<M, FromX>>;
  const int64_t width = call.width;
  const Split split(call.sources, Pass::sources * (width + 16));
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<float> v(call.v, 1, FromX * width);
    RowState<Pass, V> state;
    for (int64_t task; queue.next(task);) {
      split.for_blocks<float>(task, [&](int64_t first, int count) {
        const Block<float> rows = v.read(first, count);
        Prefetcher ahead(v.range(first + 2 * lanes, call.sources));
        const auto row_at = [&](int r) __attribute__((always_inline)) {
          return Operands<Pass, float>{width, rows.row[r], shared.bias};
        };
        const auto request = [&](int, int64_t) __attribute__((always_inline)) {
          FMGNN_UNROLL
          for (int n = 0; n < FromX; ++n) ahead.step();
        };
        AlongRows<Pass, float>(width, count).multiply(state, row_at, request);
        scalar_stage(shared.params, state);
        for (int n = 0; Outputs < M && n <= FromX; ++n) {
          for (int m = 1; m < M; ++m) state.coefficients[0][n] += state.coefficients[m][n];
          state.coefficients[0][n] *= 1.0f / M;
        }
        for (int r = 0; r < count; ++r) {
          FMGNN_UNROLL
          for (int m = 0; m < Outputs; ++m) {
            factors[first + r].of_bias[m] = state.coefficients[m][FromX][r];
            FMGNN_UNROLL
            for (int n = 0; n < FromX; ++n) {
              factors[first + r].of_vector[m][n] = state.coefficients[m][n][r];
            }
          }
        }
      });
    }
  });
}

// to[r] = Σ weights[e] (the fused rows of neighbors[e]) over the edges e of node r.
template <class E, int M, int FromX>
__attribute__((noinline)) void sum_fused(const Call& call, const Factors<M, FromX>* factors,
                                         const float* bias, const Neighborhoods<float>& block,
                                         const Block<float>& to, const Stage<float>* results) {
  // The sums of a strip, one of its rows, and a few spare fill the registers.
  constexpr int widest = std::min(4, (kRegisters - 3) / (M + 1));
  const int64_t width = call.width;
  const NeighborRows<E> rows(call.v, FromX * width, block);
  const auto sum_run = [=](int64_t first, int64_t end, float* row) __attribute__((always_inline)) {
    const auto strip = [&]<int Vectors>(int64_t column) __attribute__((always_inline)) {
      V sums[M][Vectors] = {};
      float of_bias[M] = {};
      for (int64_t edge = first; edge < end; ++edge) {
        const E *from = rows.row_of(edge) + column, *ahead = rows.row_ahead_of(edge) + column;
        __builtin_prefetch(factors + rows.node_ahead_of(edge));
        const Factors<M, FromX>& own = factors[rows.neighbors[edge]];
        const V weight = splat<V>(rows.weights[edge]);
        FMGNN_UNROLL
        for (int n = 0; n < FromX; ++n, from += width, ahead += width) {
          V some[Vectors];
          FMGNN_UNROLL
          for (int v = 0; v < Vectors; ++v) some[v] = rows.read(from, ahead, v);
          FMGNN_UNROLL
          for (int m = 0; m < M; ++m) {
            const V factor = weight * splat<V>(own.of_vector[m][n]);
            FMGNN_UNROLL
            for (int v = 0; v < Vectors; ++v) sums[m][v] += factor * some[v];
          }
        }
        FMGNN_UNROLL
        for (int m = 0; m < M; ++m) of_bias[m] += weight[0] * own.of_bias[m];
      }
      FMGNN_UNROLL
      for (int i = 0; i < M * Vectors; ++i) {
        const int64_t m = i / Vectors, v = i % Vectors, at = column + v * lanes;
        // A node with no edges gets zeros, even from a bias that is not finite.
        store(row + m * width + at,
              first < end ? sums[m][v] + of_bias[m] * load<float>(bias + at) : V{});
      }
    };
    // What is left of a row is covered by a last vector that overlaps the one before.
    if (for_strips<float, widest, 2, 1>(width, strip) < width) {
      strip.template operator()<1>(width - lanes);
    }
  };
  sum_each_node(block, to, M * width, results, sum_run);
}

// Calls `run.template operator()<E>()` for the element types that are summed in float32.
template <class Run>
FMGNN_INLINE void with_narrow_element(DType dtype, Run run) {
  with_element(dtype, [&]<class E>() {
    if constexpr (!std::is_same_v<E, double>) run.template operator()<E>();
  });
}

template <int M, int Outputs, int FromX>
void run_forward(const Call& call, int threads) {
  const Parameters shared(call);
  const States memory(call.sources, sizeof(Factors<Outputs, FromX>) / sizeof(float),
                      DType::float32);
  auto* const factors = static_cast<Factors<Outputs, FromX>*>(Rows(memory).data);
  find_factors<M>(call, shared, factors, threads);

  const Csr csr = Csr::incoming(call);
  const Split split = csr.split(call.result_width());
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<float> out(call.out, 1, call.result_width());
    for (int64_t task; queue.next(task);) {
      csr.for_blocks<float>(split, task, [&](const Neighborhoods<float>& block) {
        const Block<float> sums = out.scattered_target(block.nodes, block.count);
        with_narrow_element(call.v.dtype, [&]<class E>() {
          sum_fused<E>(call, factors, shared.bias, block, sums, csr.order ? &out : nullptr);
        });
        out.scatter(block.nodes, block.count);
      });
    }
  });
}

template <int M, int FromX>
void run_backward(const Call& call, int threads) {
  using Pass = Backward<fuse::FuseTangent<M, FromX>>;
  constexpr int param_count = Pass::Op::params;
  const int64_t width = call.width, pitch = padded<float>(M * width);
  const Parameters shared(call);
  const Csr csr = Csr::outgoing(call, call.sources);
  const Split split = csr.split(M * width);
  const TaskSums<double> param_sums(split.tasks, param_count);
  const TaskSums<float> bias_sums(split.tasks, width);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<float> v(call.v, 1, FromX * width), grad_v(call.grad_v, 1, FromX * width);
    const Buffer<float> gathered(lanes * pitch);
    RowState<Pass, V> state;
    for (int64_t task; queue.next(task);) {
      V d_params[param_count] = {};
      csr.for_blocks<float>(split, task, [&](const Neighborhoods<float>& block) {
        const int count = block.count;
        const auto grads = Block<float>::strided(gathered, pitch, count);
        with_narrow_element(call.grad.dtype, [&]<class E>() {
          sum_neighbors<E>(call.grad, call.result_width(), block, grads);
        });
        for (int r = 0; call.averages && r < count; ++r) spread(grads.row[r], 1, M, width);
        const Block<float> rows = v.gather(block.nodes, count);
        const Block<float> d_rows = grad_v.scattered_target(block.nodes, count);
        const auto row_at = [&](int r) __attribute__((always_inline)) {
          return Operands<Pass, float>{width,        rows.row[r],   shared.bias,       nullptr,
                                       grads.row[r], d_rows.row[r], bias_sums.of(task)};
        };
        // The arithmetic hides the wait for this block's results, and for the next block's rows.
        const AlongRows<Pass, float> steps(width, count);
        steps.multiply(state, row_at, [&](int r, int64_t at) __attribute__((always_inline)) {
          if (at == 0 && call.grad_v.data) grad_v.prefetch_row(block.nodes[r]);
        });
        scalar_stage(shared.params, state);
        steps.combine(state, row_at, [&](int r, int64_t at) __attribute__((always_inline)) {
          if (at == 0) v.prefetch_row(block.nodes[count + r]);
        });
        grad_v.scatter(block.nodes, count);
        for (int i = 0; i < param_count; ++i) {
          d_params[i] += select(lane_numbers<float>() < float(count), state.d_params[i], V{});
        }
      });
      for (int i = 0; i < param_count; ++i) param_sums.of(task)[i] = lane_sum(d_params[i]);
    }
  });
  if (call.grad_k) param_sums.total(0, M, call.grad_k);
  write_fusion_weight_gradients(call.grad_lam, M, param_sums);
  if (call.grad_bias.data) bias_sums.write_totals(call.grad_bias, 1, width);
}

// With a vector for each manifold, the factors cost M times the arithmetic at each edge, and for a
// mean M times the bytes. That pays only where a row is gathered a few times. For a half dtype it
// also spares states of twice the size.
bool gathering_with_factors_pays(const Call& call) {
  constexpr int64_t kMostEdgesPerSource = lanes == 16 ? 16 : 4;
  if (call.manifolds_or_1 == 1 || (call.v.dtype != DType::float32 && !call.averages)) return true;
  return call.edges <= (call.averages ? 6 : kMostEdgesPerSource) * call.sources;
}

template <int M, int FromX>
void run_in_one_pass(const Call& call, int threads) {
  if (call.grad.data) return run_backward<M, FromX>(call, threads);
  if (call.averages) return run_forward<M, 1, FromX>(call, threads);
  run_forward<M, M, FromX>(call, threads);
}

void run(const Call& call, int threads) {
  // The row kernel has a layout of its own for narrow rows.
  if (call.v.dtype == DType::float64 || call.width < 16 ||
      !(call.grad.data || gathering_with_factors_pays(call))) {
    return run_in_two_passes(call, threads);
  }
  with_manifolds(call.manifolds, [&]<int M>() {
    if (call.manifolds_or_1 == 1) return run_in_one_pass<M, 1>(call, threads);
    run_in_one_pass<M, M>(call, threads);
  });
}

}  // namespace

void fuse_aggregate(const FuseAggregateCall& call, int threads) { run({call, false}, threads); }

// The two ops declare the same arguments, so their calls have the same fields.
void fuse_aggregate_mean(const FuseAggregateMeanCall& call, int threads) {
  run({std::bit_cast<FuseAggregateCall>(call), true}, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
