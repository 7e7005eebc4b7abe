// What the ops on entities share around their sweeps: the choice of a tile's number type, the
// tasks, listed pairs, and the sums of a backward pass.
#pragma once

#include "cpu/entity_tile.h"
#include "cpu/log_sum_exp.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
using EntitySweep = PairSweep<Geodesic, S, EntityTile<S>>;

// The fields that the calls of these ops have in common.
struct EntityCall {
  PairInputs inputs;
  int64_t rows, entities;
  Span columns;  // the rows of the table that the queries meet
  Rows out, grad, grad_queries, grad_table, grad_bias;
  double* grad_k = nullptr;

  template <class Call>
  explicit EntityCall(const Call& call)
      : inputs{call.queries, call.table, call.bias, call.k, call.width},
        rows(call.rows),
        entities(call.columns),
        columns{0, call.columns} {
    if constexpr (requires { call.candidates; }) columns = {0, call.samples, call.candidates};
    if constexpr (requires { call.grad; }) {
      out = call.out, grad = call.grad, grad_queries = call.grad_queries;
      grad_table = call.grad_table, grad_bias = call.grad_bias, grad_k = call.grad_k;
    }
  }
};

// Whether so many pairs would not fit a tile in float that one in double costs less, by an even
// sample. It is false for a call that is too small for a sample to pay.
inline bool is_crowded(const EntityCall& call, const Queries<float>& queries) {
  constexpr int64_t kRuns = 4, kRows = 4, kColumns = 64, kSample = kRuns * kRows * kColumns;
  const int64_t columns = call.columns.size();
  if (call.rows < kRuns * kRows || columns < kColumns || call.rows * columns < 64 * kSample) {
    return false;
  }
  int64_t chosen[kColumns];
  for (int64_t j = 0; j < kColumns; ++j) chosen[j] = call.columns.row_at(j * columns / kColumns);
  struct : Reduction {
    int64_t unfit = 0;

    void take(EntitySweep<float>& sweep, Span rows, Span, Prefetcher&) {
      sweep.tile().estimate(nullptr);
      for (int r = 0; r < rows.size(); ++r) {
        const float* const scores = sweep.tile().row(r);
        unfit += std::count_if(scores, scores + kColumns, [](float s) { return s != s; });
      }
    }
  } count;
  EntitySweep<float> sweep(call.inputs, kColumns, queries);
  for (int64_t run = 0; run < kRuns; ++run) {
    const int64_t first = run * (call.rows / kRuns);
    sweep.run({first, first + kRows, queries.order.data()}, {0, kColumns, chosen}, count);
  }
  return count.unfit > kMostUnfit * kSample;
}

// Calls `run(queries)` with the queries in the number type that suits the call.
template <class Run>
void with_queries(const EntityCall& call, int threads, Run run) {
  // An entity's gradient adds the queries one by one, and float32 would lose a long sum's digits.
  constexpr int64_t kMostQueriesInFloat = 1 << 14;
  const bool is_long_sum = call.grad.data && call.rows > kMostQueriesInFloat;
  if (call.inputs.x.dtype != DType::float64 && !is_long_sum) {
    const Queries<float> queries(call.inputs, call.rows, threads);
    if (!is_crowded(call, queries)) return run(queries);
  }
  run(Queries<double>(call.inputs, call.rows, threads));
}

// One pass over a call's pairs. Its tasks are cut by columns first, so that each owns its rows of
// the table's gradient, and by rows too where the columns are few.
template <class S>
class EntityPass {
  using W = Vec<double>;
  static constexpr int64_t kMostTasks = 32, kLeastRows = 64, kTaskPairs = 1 << 16;

 public:
  const EntityCall& call;
  const Queries<S>& queries;
  int threads;
  int64_t chunk, columns_each, column_parts, rows_each, row_parts;

  EntityPass(const EntityCall& call, const Queries<S>& queries, int threads)
      : call(call), queries(queries), threads(threads) {
    const int64_t columns = larger(call.columns.size(), 1), row_bytes = queries.pitch * sizeof(S);
    chunk = chunk_for<S>(columns, queries.width);
    const int64_t wanted = std::clamp<int64_t>(call.rows * columns / kTaskPairs, 1, kMostTasks);
    // Each part of the columns keeps sums for all rows, and each part of the rows for all columns.
    const int64_t most = smaller(wanted, larger(1, (16 << 20) / (call.rows * row_bytes)));
    columns_each = ceil_div(ceil_div(columns, most), chunk) * chunk;
    column_parts = ceil_div(columns, columns_each);
    const int64_t runs = smaller(wanted / column_parts, max_tasks_keeping(columns * row_bytes));
    rows_each = padded<S>(larger(kLeastRows, ceil_div(call.rows, runs)));
    row_parts = ceil_div(call.rows, rows_each);
  }

  // Sweeps each task with the reduction `make(its part of the rows, its part of the columns)`.
  template <class Make>
  void sweep(Make make) const {
    in_parallel(threads, row_parts * column_parts, [&](TaskQueue& queue) {
      EntitySweep<S> sweep(call.inputs, chunk, queries);
      for (int64_t task; queue.next(task);) {
        const int64_t of_rows = task / column_parts, of_columns = task % column_parts;
        auto reduction = make(of_rows, of_columns);
        sweep.run(queries.all().part(of_rows, rows_each),
                  call.columns.part(of_columns, columns_each), reduction);
      }
    });
  }

  // The pairs of the queries at `places` with the table's rows `entities`, up to a vector of them.
  EntityPairs<S> listed(const int64_t* places, const int64_t* entities, int count,
                        Stage<S>& table) const {
    const Block<S> rows = table.gather(entities, count);
    return queries.paired(
        count, [&](int i) { return places[i]; }, [&](int i) { return rows.row[i]; });
  }

  W scores_of(const EntitySquare<W>& squares, const int64_t* entities, int count) const {
    W bias{};
    for (int i = 0; call.inputs.bias.data && i < count; ++i) {
      bias[i] = read_column<double>(call.inputs.bias, entities[i], 1)[0];
    }
    return bias - squares.value();
  }

  // Calls `run(first place, entities, pairs)` on the pairs of these places with their targets.
  template <class Run>
  void for_targets(Span places, const int64_t* targets, Run run) const {
    Stage<S> table(call.inputs.y, 1, queries.width);
    for (int64_t first = places.first; first < places.end; first += kLanes<double>) {
      const int count = smaller(kLanes<double>, places.end - first);
      int64_t own[kLanes<double>], entities[kLanes<double>];
      for (int i = 0; i < count; ++i)
        own[i] = first + i, entities[i] = targets[places.row_at(own[i])];
      run(first, entities, listed(own, entities, count, table));
    }
  }

  // Calls `run(span)` in parallel on runs of places, each of which costs about `work` elements.
  template <class Run>
  void for_places(int64_t work, Run run) const {
    const Split split(call.rows, work);
    in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
      for (int64_t task; queue.next(task);) run(queries.all().part(task, split.rows_per_task));
    });
  }

  // By place, and padded to whole vectors of S.
  std::vector<double> target_scores(const int64_t* targets) const {
    std::vector<double> scores(padded<S>(call.rows));
    for_places(2 * (queries.width + 32), [&](Span places) {
      for_targets(places, targets, [&](int64_t first, const int64_t* entities, const auto& pairs) {
        store(&scores[first], scores_of(pairs.measure(), entities, pairs.count), pairs.count);
      });
    });
    return scores;
  }
};

// The sums of a backward pass. Call `sweep`, perhaps `add_targets`, and then `write`.
template <class S>
class EntityGradients {
 public:
  explicit EntityGradients(const EntityPass<S>& pass)
      : pass_(pass),
        call_(pass.call),
        pitch_(pass.queries.pitch),
        queries_(pass.column_parts, call_.rows * pitch_),
        k_(pass.column_parts, call_.grad_k ? call_.rows : 0),
        table_(call_.grad_table, call_.entities, pass.queries.width),
        bias_(call_.grad_bias, 1, call_.entities),
        // Candidates may repeat, so with those no part adds straight to the table's gradient.
        in_place_(!call_.columns.index),
        table_copies_(pass.row_parts - in_place_, table_.row(0) ? columns() * pitch_ : 0),
        bias_copies_(pass.row_parts - in_place_, bias_.row(0) ? columns() : 0) {
    const Split split(call_.entities, pitch_ / 8);
    in_parallel(pass.threads, split.tasks, [&](TaskQueue& queue) {
      for (int64_t task; queue.next(task);) {
        table_.clear(Span{0, call_.entities}.part(task, split.rows_per_task));
      }
    });
    bias_.clear({0, 1});
  }

  // `weights_of(rows, columns)` gives the weights for `EntityTile::backward`.
  template <class WeightsOf>
  void sweep(WeightsOf weights_of) const {
    pass_.sweep([&](int64_t of_rows, int64_t of_columns) {
      return Back<WeightsOf>{{}, *this, weights_of, of_rows, of_columns};
    });
    for (int64_t copy = 0; copy < pass_.row_parts - in_place_; ++copy) {
      for (int64_t j = 0; j < columns(); ++j) {
        const int64_t entity = call_.columns.row_at(j);
        if (bias_.row(0)) bias_.row(0)[entity] += bias_copies_.of(copy)[j];
        for (int64_t c = 0; table_.row(0) && c < pitch_; c += kLanes<S>) {
          add_to(table_.row(entity) + c, load<S>(table_copies_.of(copy) + j * pitch_ + c));
        }
      }
    }
  }

  // `d_score(place)` is the gradient of the score of that query's target.
  template <class Gradient>
  void add_targets(const int64_t* targets, Gradient d_score) const {
    const auto add = [&](int64_t first, const int64_t* entities, const EntityPairs<S>& pairs) {
      Vec<double> d_scores{};
      S *d_query[kLanes<double>], *d_entity[kLanes<double>];
      for (int i = 0; i < pairs.count; ++i) {
        d_scores[i] = d_score(first + i);
        d_query[i] = queries_.of(0) + (first + i) * pitch_, d_entity[i] = table_.row(entities[i]);
        if (bias_.row(0)) bias_.row(0)[entities[i]] += d_scores[i];
      }
      const Vec<double> d_k = pairs.add_gradients(pairs.measure(), -d_scores, d_query, d_entity);
      for (int i = 0; call_.grad_k && i < pairs.count; ++i) k_.of(0)[first + i] += d_k[i];
    };
    pass_.for_targets(pass_.queries.all(), targets, add);
  }

  void write() const {
    table_.flush(call_.entities), bias_.flush(1);
    pass_.for_places(pass_.column_parts * pitch_, [&](Span places) {
      Buffer<double> total(pitch_);
      for (int64_t place = places.first; place < places.end; ++place) {
        const int64_t row = places.row_at(place), width = pass_.queries.width;
        if (call_.grad_k) k_.total(place, 1, call_.grad_k + row);
        if (!call_.grad_queries.data) continue;
        queries_.total(place * pitch_, width, total);
        write_row<double>(call_.grad_queries, row, 0, width, total);
      }
    });
  }

 private:
  template <class WeightsOf>
  struct Back : Reduction {
    const EntityGradients& gradients;
    const WeightsOf& weights_of;
    int64_t of_rows, of_columns;

    void take(EntitySweep<S>& sweep, Span rows, Span columns, Prefetcher& ahead) const {
      const EntitySums<S> sums = gradients.sums_of(of_rows, of_columns, columns.first);
      sweep.tile().backward(sweep.bias(), weights_of(rows, columns), sums, ahead);
    }

    void finish_chunk(EntitySweep<S>& sweep, Span columns) const {
      sweep.tile().finish_chunk(gradients.sums_of(of_rows, of_columns, columns.first));
    }
  };

  int64_t columns() const { return call_.columns.size(); }

  EntitySums<S> sums_of(int64_t of_rows, int64_t of_columns, int64_t column) const {
    const int64_t copy = of_rows - in_place_;
    EntitySums<S> sums{queries_.of(of_columns), call_.grad_k ? k_.of(of_columns) : nullptr};
    if (table_.row(0))
      sums.table = (copy < 0 ? table_.row(0) : table_copies_.of(copy)) + column * pitch_;
    if (bias_.row(0)) sums.bias = (copy < 0 ? bias_.row(0) : bias_copies_.of(copy)) + column;
    return sums;
  }

  const EntityPass<S>& pass_;
  const EntityCall& call_;
  int64_t pitch_;
  TaskSums<S> queries_;  // for each part of the columns, as is the next
  TaskSums<double> k_;
  GradientSums<S> table_, bias_;
  bool in_place_;  // whether the first part of the rows adds to those two, and needs no copies
  TaskSums<S> table_copies_, bias_copies_;
};

}  // namespace fmgnn::FMGNN_TARGET
