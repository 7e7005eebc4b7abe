// The sum over a node's incoming edges, once or for several hops.
#include "generated/calls/aggregate.h"

#include "cpu/gather.h"
#include "generated/calls/diffuse.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class S>
void blend(const Block<S>& sums, const Block<S>& starts, int64_t width, double self_weight) {
  const S of_sum = S(1 - self_weight), of_start = S(self_weight);
  for (int r = 0; r < sums.count; ++r) {
    S *const sum = sums.row[r], *const start = starts.row[r];
    for (int64_t c = 0; c < width; c += kLanes<S>) {
      store(sum + c, of_sum * load<S>(sum + c) + of_start * load<S>(start + c));
    }
  }
}

template <class E, class S = SumOf<E>>
void multiply(const SparseProduct& product, int threads) {
  const int64_t width = product.width;
  const Split split = product.csr.split(width);
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> out(product.out, 1, width), start(product.start, product.start.data ? 1 : 0, width);
    for (int64_t task; queue.next(task);) {
      product.csr.for_blocks<S>(split, task, [&](const Neighborhoods<S>& block) {
        const Block<S> sums = out.scattered_target(block.nodes, block.count);
        sum_neighbors<E>(product.x, width, block, sums, product.csr.order ? &out : nullptr);
        if (product.start.data) {
          blend(sums, start.gather(block.nodes, block.count), width, product.self_weight);
        }
        out.scatter(block.nodes, block.count);
      });
    }
  });
}

// grad_weights[e] = <grad[i], x[neighbors[e]]> for each edge e of row i.
template <class E, class S = SumOf<E>>
void differentiate_weights(const AggregateCall& call, int threads) {
  constexpr int lanes = kLanes<S>;
  const int64_t width = call.features;
  const Csr csr = Csr::incoming(call);
  const Split split = csr.split(width);
  S* const grad_weights = static_cast<S*>(call.grad_weights);
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> stage(call.grad, 1, width);
    for (int64_t task; queue.next(task);) {
      csr.for_blocks<S>(split, task, [&](const Neighborhoods<S>& block) {
        const NeighborRows<E> rows(call.x, width, block);
        const Block<S> grads = stage.gather(block.nodes, block.count);
        for (int r = 0; r < block.count; ++r) {
          for (int64_t edge = block.offsets[r]; edge < block.offsets[r + 1]; ++edge) {
            prefetch(rows.row_ahead_of(edge), width * sizeof(E));
            const E* const from = rows.row_of(edge);
            const S* const grad = grads.row[r];
            Vec<S> dot{};
            int64_t c = 0;
            for (; c + lanes <= width; c += lanes) dot += load<S>(grad + c) * load<S>(from + c);
            if (c < width) dot += load<S>(grad + c) * load<S>(from + c, width - c);
            grad_weights[edge] = S(lane_sum(dot));
          }
        }
      });
    }
  });
}

}  // namespace

void SparseProduct::run(int threads) const {
  with_element(x.dtype, [&]<class E>() { multiply<E>(*this, threads); });
}

// The result is a polynomial in the graph's matrix, applied to x. So backward is the same on the
// reversed graph, and needs none of the states.
void diffuse(const DiffuseCall& call, int threads) {
  const bool backward = call.grad.data;
  const Rows &start = backward ? call.grad : call.x, &last = backward ? call.grad_x : call.out;
  if (!last.data) return;
  SparseProduct hop{.csr = backward ? Csr::outgoing(call, call.rows) : Csr::incoming(call),
                    .width = call.features,
                    .x = start,
                    .start = call.self_weight ? start : Rows{},
                    .self_weight = call.self_weight};
  // The states alternate between two places. The result is one of them, unless it would round them.
  const DType working = States::for_operands_of(start.dtype);
  const bool rounds = working != start.dtype;
  const States odd(call.hops > 1 ? call.rows : 0, call.features, working);
  const States even(call.hops > 2 && rounds ? call.rows : 0, call.features, working);
  for (int64_t left = call.hops - 1; left >= 0; --left, hop.x = hop.out) {
    hop.out = left % 2 ? Rows(odd) : left && rounds ? Rows(even) : last;
    hop.run(threads);
  }
}

void aggregate(const AggregateCall& call, int threads) {
  if (call.out.data) {
    SparseProduct{Csr::incoming(call), call.features, call.x, call.out}.run(threads);
  }
  if (call.grad_weights) {
    with_element(call.x.dtype, [&]<class E>() { differentiate_weights<E>(call, threads); });
  }
  if (call.grad_x.data) {  // the forward pass, on the reversed graph
    const Csr reversed = Csr::outgoing(call, call.sources);
    SparseProduct{reversed, call.features, call.grad, call.grad_x}.run(threads);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
