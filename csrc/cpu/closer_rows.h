// The reduction that counts, for each pair of a query and a target, the points that lie closer.
//
// Adjacent pairs with one query form a run, which is one row of the sweep. A point that is closer
// than some of the run's targets adds 1 at the nearest of those, and an excluded point takes 1 away
// again; running sums then give the ranks. Targets and exclusions are measured in a sweep of their
// own, by the same code and in double, so equal points tie exactly.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>
#include <vector>

#include "cpu/pair_sweep.h"
#include "generated/calls/ranks.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {

// The base of a reduction of keys, which are in the order of a row's distances plus the bias.
class OfKeys : public Reduction {
 public:
  OfKeys(const PairInputs& inputs, int64_t chunk)
      : in_one_ball_(inputs.factors == 1 && !(inputs.k[0] > 0)),
        stride_(padded<double>(chunk)),
        keys_(kLanes<double> * stride_) {}

  ProductForm form() const { return ProductForm::direct; }

 protected:
  // Calls `use(row, keys)` for each row of the tile, where `keys(block)` is a vector of them. In
  // one ball or flat space a key needs no logarithm, and never leaves the registers.
  template <class Use>
  FMGNN_INLINE void for_rows(const PairSweep<Geodesic, double>& sweep, Span rows, Use use) const {
    if (in_one_ball_ && !sweep.bias()) {
      for (int r = 0; r < rows.size(); ++r) use(r, sweep.tile().keys_of(r));
      return;
    }
    const Block<double> keys = Block<double>::strided(keys_, stride_, rows.size());
    sweep.bias() ? sweep.write_values(keys) : sweep.write_squares(keys);
    for (int r = 0; r < rows.size(); ++r) {
      use(r, [row = keys.row[r]](int64_t at) { return load<double>(row + at * kLanes<double>); });
    }
  }

 private:
  bool in_one_ball_;
  int64_t stride_;
  Buffer<double> keys_;
};

// The keys of a list of columns, each with one row of a block.
class ListedKeys : public OfKeys {
 public:
  std::vector<int64_t> columns;
  std::vector<int> rows;
  std::vector<double> keys;

  using OfKeys::OfKeys;

  void add(int row, int64_t column) { rows.push_back(row), columns.push_back(column); }
  void clear() { columns.clear(), rows.clear(), keys.clear(); }

  void take(PairSweep<Geodesic, double>& sweep, Span block, Span places, Prefetcher&) {
    keys.resize(places.end);
    for_rows(sweep, block, [&](int r, auto keys_at) {
      for (int64_t j = 0; j < places.size(); ++j) {
        if (rows[places.first + j] != r) continue;
        keys[places.first + j] = keys_at(j / kLanes<double>)[j % kLanes<double>];
      }
    });
  }
};

// The ascending keys of a run's targets. `steps[i]` counts the points that are closer than target
// i, and not closer than the one before it.
struct Thresholds {
  const double *begin, *end;
  int64_t* steps;

  FMGNN_INLINE void add(double key, int64_t weight) const {
    if (key < end[-1]) steps[std::upper_bound(begin, end, key) - begin] += weight;
  }

  FMGNN_INLINE void add(Vec<double> keys) const {
    if (end - begin > 8 * kLanes<double>) {  // from here on, a search for each key costs less
      for (int lane = 0; lane < kLanes<double>; ++lane) add(keys[lane], 1);
      return;
    }
    for (int64_t i = 0, before = 0; i < end - begin; ++i) {
      const int64_t closer = std::popcount(lane_bits(keys < begin[i]));
      steps[i] += closer - before, before = closer;
    }
  }
};

class Ranks {
  using Sweep = PairSweep<Geodesic, double>;
  static constexpr int lanes = kLanes<double>;

 public:
  explicit Ranks(const RanksCall& call)
      : call_(call),
        inputs_{call.x, call.y, call.bias, call.k, call.width, call.factors},
        own_keys_(call.count),
        thresholds_(call.count),
        steps_(call.count) {
    for (int64_t pair = 0; pair < call.count; ++pair) {
      if (pair > 0 && call.queries[pair] == call.queries[pair - 1]) continue;
      starts_.push_back(pair), queries_.push_back(call.queries[pair]);
    }
    starts_.push_back(call.count);
  }

  void write(int threads) {
    const SearchTasks<double> cut(inputs_, queries_.size(), call_.columns, 1, threads);
    const Split by_run(cut.rows, call_.count / cut.rows * call_.factors * (call_.width + 64));
    in_parallel(threads, by_run.tasks, [&](TaskQueue& queue) {
      Sweep sweep(inputs_, kListChunk);
      ListedKeys listed(inputs_, kListChunk);
      for (int64_t task; queue.next(task);) {
        by_run.for_blocks<double>(task, [&](int64_t first, int count) {
          measure_listed({first, first + count, queries_.data()}, sweep, listed);
        });
      }
    });
    in_parallel(threads, cut.tasks, [&](TaskQueue& queue) {
      Sweep sweep(inputs_, cut.chunk);
      for (int64_t task; queue.next(task);) {
        const Span runs = cut.rows_of(task);
        CloserRows closer(*this, runs, cut.chunk);
        sweep.run({runs.first, runs.end, queries_.data()}, cut.columns_of(task), closer);
        closer.add_steps_to(steps_);
      }
    });
    in_parallel(threads, by_run.tasks, [&](TaskQueue& queue) {
      for (int64_t task; queue.next(task);) {
        const Span runs = Span{0, cut.rows}.part(task, by_run.rows_per_task);
        for (int64_t run = runs.first; run < runs.end; ++run) write_ranks(run);
      }
    });
  }

 private:
  static constexpr int64_t kListChunk = 4 * lanes;

  class CloserRows : public OfKeys {
   public:
    CloserRows(const Ranks& ranks, Span runs, int64_t chunk)
        : OfKeys(ranks.inputs_, chunk),
          ranks_(ranks),
          first_pair_(ranks.starts_[runs.first]),
          steps_(ranks.starts_[runs.end] - first_pair_) {}

    void take(Sweep& sweep, Span runs, Span columns, Prefetcher&) {
      for_rows(sweep, runs, [&](int r, auto keys_at) {
        Thresholds thresholds = ranks_.thresholds_of(runs.first + r);
        thresholds.steps = &steps_[ranks_.starts_[runs.first + r] - first_pair_];
        const double farthest = thresholds.end[-1];
        for (int64_t block = 0, left = columns.size(); left > 0; ++block, left -= lanes) {
          const Vec<double> keys = keys_at(block);
          if (!lane_bits(keys < farthest)) continue;
          const auto exists = lane_numbers<double>() < double(left);
          thresholds.add(select(exists, keys, splat<Vec<double>>(INFINITY)));
        }
      });
    }

    // Other tasks may have the same runs. Sums of integers do not depend on their order.
    void add_steps_to(int64_t* all) const {
      for (size_t i = 0; i < steps_.size(); ++i) {
        __atomic_fetch_add(all + first_pair_ + i, steps_[i], __ATOMIC_RELAXED);
      }
    }

   private:
    const Ranks& ranks_;
    int64_t first_pair_;
    std::vector<int64_t> steps_;
  };

  Thresholds thresholds_of(int64_t run) const {
    return {thresholds_ + starts_[run], thresholds_ + starts_[run + 1], steps_ + starts_[run]};
  }

  // Sets the thresholds of a block of runs, and takes away their exclusions.
  void measure_listed(Span runs, Sweep& sweep, ListedKeys& listed) {
    const int64_t first = starts_[runs.first], targets = starts_[runs.end] - first;
    listed.clear();
    for (int r = 0; r < runs.size(); ++r) {
      const int64_t* const pairs = &starts_[runs.first + r];
      for (int64_t pair = pairs[0]; pair < pairs[1]; ++pair) listed.add(r, call_.targets[pair]);
    }
    for (int r = 0; r < runs.size(); ++r) {
      const int64_t* const span = call_.offsets + queries_[runs.first + r];
      for (int64_t at = span[0]; at < span[1]; ++at) {
        const bool repeats = at > span[0] && call_.excluded[at] == call_.excluded[at - 1];
        if (!repeats) listed.add(r, call_.excluded[at]);
      }
    }
    sweep.run(runs, {0, int64_t(listed.columns.size()), listed.columns.data()}, listed);

    for (int64_t i = 0; i < targets; ++i) {
      const double key = own_keys_[first + i] = listed.keys[i];
      thresholds_[first + i] = key == key ? key : -INFINITY;
    }
    for (int64_t run = runs.first; run < runs.end; ++run) {
      std::sort(thresholds_ + starts_[run], thresholds_ + starts_[run + 1]);
    }
    for (size_t i = targets; i < listed.keys.size(); ++i) {
      thresholds_of(runs.first + listed.rows[i]).add(listed.keys[i], -1);
    }
  }

  void write_ranks(int64_t run) const {
    const auto [begin, end, closer] = thresholds_of(run);
    std::partial_sum(closer, closer + (end - begin), closer);
    for (int64_t pair = starts_[run]; pair < starts_[run + 1]; ++pair) {
      const double key = own_keys_[pair];
      const double rank = key == key ? 1 + closer[std::lower_bound(begin, end, key) - begin] : key;
      write_column(call_.out, pair, 1, splat<Vec<double>>(rank));
    }
  }

  const RanksCall& call_;
  PairInputs inputs_;
  std::vector<int64_t> starts_, queries_;  // of each run: its first pair, and its row of x
  Buffer<double> own_keys_, thresholds_;   // the targets' keys: as they came, and sorted by run
  Buffer<int64_t> steps_;
};

}  // namespace fmgnn::FMGNN_TARGET
