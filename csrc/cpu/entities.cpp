// Queries, each with its own curvature, against a table of tangent vectors with biases. The ops
// share one unit, since most of their code is that of the tile.
#include "cpu/entity_loss.h"
#include "cpu/entity_ranks.h"
#include "cpu/top_k.h"
#include "generated/calls/entity_loss.h"
#include "generated/calls/entity_ranks.h"
#include "generated/calls/entity_scores.h"
#include "generated/calls/entity_sqdist.h"
#include "generated/calls/sampled_entity_loss.h"
#include "generated/calls/top_entities.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class S>
struct StoreScores : Reduction {
  Rows out;

  void take(EntitySweep<S>& sweep, Span rows, Span columns, Prefetcher&) const {
    sweep.tile().write_scores(sweep.bias());
    for (int r = 0; r < rows.size(); ++r) {
      write_row(out, rows.row_at(rows.first + r), columns.first, columns.size(),
                sweep.tile().row(r));
    }
  }
};

template <class S>
struct StoredWeights {
  const Rows& grad;
  Span rows, columns;

  void of_row(int r, S* to) const {
    constexpr int64_t panel = EntityTile<S>::kPanel;
    std::fill(to + columns.size(), to + ceil_div(columns.size(), panel) * panel, 0);
    read_row(grad, rows.row_at(rows.first + r), columns.first, columns.size(), to);
  }

  double of_pair(int r, int64_t column, double) const {
    double one[kLanes<double>];
    read_row(grad, rows.row_at(rows.first + r), columns.first + column, 1, one);
    return one[0];
  }
};

void softmax_loss(const EntityCall& call, const int64_t* targets, const Rows& result, int threads) {
  with_queries(call, threads, [&]<class S>(const Queries<S>& queries) {
    const EntityPass<S> pass(call, queries, threads);
    EntityLoss<S> loss(pass, targets);
    call.grad.data ? loss.backward(result) : loss.forward();
  });
}

template <class S>
void sqdist_in(const EntitySqdistCall& call, int threads) {
  const Split split(call.rows, 2 * (call.width + 32));
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> queries(call.queries, 1, call.width), vectors(call.vectors, 1, call.width);
    Stage<S> d_queries(call.grad_queries, 1, call.width),
        d_vectors(call.grad_vectors, 1, call.width);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<double>(task, [&](int64_t first, int count) {
        EntityPairs<S> pairs{count, call.width, {}, {}, load<double>(call.k + first, count)};
        std::copy_n(queries.read(first, count).row, pairs.lanes, pairs.query);
        std::copy_n(vectors.read(first, count).row, pairs.lanes, pairs.entity);
        const auto squares = pairs.measure();
        if (!call.grad.data) return write_column(call.out, first, count, squares.value());

        const Block<S> d_q = d_queries.target(first, count), d_v = d_vectors.target(first, count);
        for (int r = 0; r < count; ++r) {
          for (S* sums : {d_q.row[r], d_v.row[r]}) std::fill_n(sums, padded<S>(call.width), 0);
        }
        const Vec<double> grad = read_column<double>(call.grad, first, count);
        const Vec<double> d_k = pairs.add_gradients(squares, grad, d_q.row, d_v.row);
        d_queries.flush(first, count), d_vectors.flush(first, count);
        if (call.grad_k) store(call.grad_k + first, d_k, count);
      });
    }
  });
}

}  // namespace

void entity_sqdist(const EntitySqdistCall& call, int threads) {
  const bool is_double = call.queries.dtype == DType::float64;
  is_double ? sqdist_in<double>(call, threads) : sqdist_in<float>(call, threads);
}

void entity_scores(const EntityScoresCall& given, int threads) {
  const EntityCall call(given);
  with_queries(call, threads, [&]<class S>(const Queries<S>& queries) {
    const EntityPass<S> pass(call, queries, threads);
    if (!call.grad.data) {
      return pass.sweep([&](int64_t, int64_t) { return StoreScores<S>{{}, call.out}; });
    }
    const EntityGradients<S> gradients(pass);
    gradients.sweep([&](Span rows, Span some) { return StoredWeights<S>{call.grad, rows, some}; });
    gradients.write();
  });
}

void entity_loss(const EntityLossCall& call, int threads) {
  softmax_loss(EntityCall(call), call.targets, call.result, threads);
}

void sampled_entity_loss(const SampledEntityLossCall& call, int threads) {
  softmax_loss(EntityCall(call), call.targets, call.result, threads);
}

void entity_ranks(const EntityRanksCall& given, int threads) {
  const EntityCall call(given);
  if (call.grad.data) {
    clear_rows(call.grad_queries, call.rows), clear_rows(call.grad_table, call.entities);
    clear_rows(call.grad_bias, call.entities);
    if (call.grad_k) std::fill_n(call.grad_k, call.rows, 0.0);
    return;
  }
  with_queries(call, threads, [&]<class S>(const Queries<S>& queries) {
    const EntityPass<S> pass(call, queries, threads);
    EntityRanks<S>(pass, given.targets).write(given.offsets, given.excluded);
  });
}

void top_entities(const TopEntitiesCall& given, int threads) {
  const EntityCall call(given);
  const Search search{given.columns, given.count, given.offsets, given.excluded, given.out};
  with_queries(call, threads, [&]<class S>(const Queries<S>& queries) {
    top_k_in<EntitySweep<S>, S>(call.inputs, queries.all(), search, threads, queries);
  });
}

}  // namespace fmgnn::FMGNN_TARGET
