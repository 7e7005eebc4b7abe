// The reduction that keeps the nearest columns of each row.
//
// The tile only screens (pair_screen.h). The pairs that it passes are ordered by their value in
// double and then by index. So the result depends neither on the tile's rounding nor on how the
// pairs are cut up.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/pair_screen.h"
#include "cpu/pair_sweep.h"
#include "generated/calls/nearest.h"

namespace fmgnn::FMGNN_TARGET {

// The `count` best of the columns that it is offered. A short list stays sorted. A long one is
// sorted out whenever it holds twice as many, which costs the same for each entry at any count.
class Shortlist {
 public:
  // A NaN stands as infinity, with kNaN added to its column, so that it comes last.
  using Entry = std::pair<double, int64_t>;
  static constexpr int64_t kNaN = int64_t{1} << 62;

  static Entry entry(double value, int64_t column) {
    return value == value ? Entry{value, column} : Entry{INFINITY, column + kNaN};
  }

  explicit Shortlist(int64_t count) : count_(count) {}

  // Nothing after it can be among the best.
  const Entry& worst() const { return worst_; }

  // Takes an entry before `worst`, and returns whether that has changed.
  bool add(Entry entry) {
    if (count_ <= kShort) return insert(entry);
    entries_.push_back(entry);
    if (int64_t(entries_.size()) < 2 * count_) return false;
    keep_best();
    return true;
  }

  void add(const Shortlist& other) {
    for (const Entry& entry : other.entries_) {
      if (entry < worst_) add(entry);
    }
  }

  void write_columns(int64_t* out) {
    keep_best();
    std::sort(entries_.begin(), entries_.end());
    for (const Entry& entry : entries_) *out++ = entry.second % kNaN;
    std::fill_n(out, count_ - entries_.size(), -1);
  }

 private:
  static constexpr int64_t kShort = 64;

  bool insert(Entry entry) {
    if (entries_.empty()) entries_.reserve(count_);
    if (int64_t(entries_.size()) < count_) entries_.emplace_back();
    auto place = entries_.end() - 1;
    for (; place != entries_.begin() && entry < place[-1]; --place) *place = place[-1];
    *place = entry;
    if (int64_t(entries_.size()) < count_) return false;
    worst_ = entries_.back();
    return true;
  }

  void keep_best() {
    if (int64_t(entries_.size()) <= count_) return;
    std::nth_element(entries_.begin(), entries_.begin() + (count_ - 1), entries_.end());
    entries_.resize(count_);
    worst_ = entries_.back();
  }

  int64_t count_;
  Entry worst_{INFINITY, INT64_MAX};
  std::vector<Entry> entries_;
};

// What is asked of a search. The fields are those of a NearestCall.
struct Search {
  int64_t columns, count;
  const int64_t *offsets, *excluded;
  int64_t* out;
};

template <class S>
class TopK : public Reduction {
 public:
  std::vector<Shortlist> lists;  // one for each row

  TopK(const Search& search, Span rows)
      : lists(rows.size(), Shortlist(search.count)),
        search_(search),
        first_row_(rows.first),
        limits_(rows.size(), INFINITY) {}

  ProductForm form() const { return form_; }

  template <class Sweep>
  void take(Sweep& sweep, Span rows, Span columns, Prefetcher&) {
    Shortlist* const of_rows = &lists[rows.first - first_row_];
    S* const limits = &limits_[rows.first - first_row_];
    sweep.tile().screen(limits, sweep.bias(), [&](const PairBatch& pairs, Vec<double> values) {
      unsigned changed = 0;
      for (int i = 0; i < pairs.count; ++i) {
        const int64_t r = pairs.row[i], column = columns.first + pairs.column[i];
        const Shortlist::Entry entry = Shortlist::entry(values[i], column);
        if (entry > of_rows[r].worst()) {
          ++in_vain_;
        } else if (!is_excluded(rows.row_at(rows.first + r), column)) {
          changed |= of_rows[r].add(entry) << r;
        }
      }
      for (; changed; changed &= changed - 1) {
        const int r = std::countr_zero(changed);
        limits[r] = sweep.tile().limit_of(of_rows[r].worst().first, sweep.bias());
      }
    });
    // Points far closer to each other than to the origin all pass a screen of matrix products. One
    // pair in 32 costs as much as forming all differences; the first chunk passes a few anyway.
    pairs_ += rows.size() * columns.size();
    if (in_vain_ > pairs_ / 32 + 32 * std::ssize(lists)) form_ = ProductForm::direct;
  }

 private:
  bool is_excluded(int64_t row, int64_t column) const {
    if (!search_.offsets || !search_.excluded) return false;
    const int64_t* const span = search_.offsets + row;
    return std::binary_search(search_.excluded + span[0], search_.excluded + span[1], column);
  }

  const Search& search_;
  int64_t first_row_, pairs_ = 0, in_vain_ = 0;
  ProductForm form_ = ProductForm::by_matrices;
  std::vector<S> limits_;
};

// `all` is the rows, in the order in which they are swept. The sweep's tile gets `more`.
template <class Sweep, class S, class... More>
void top_k_in(const PairInputs& inputs, Span all, const Search& search, int threads,
              const More&... more) {
  const SearchTasks<S> cut(inputs, all.size(), search.columns, 2 * search.count, threads);
  const auto out_at = [&](int64_t place) { return search.out + all.row_at(place) * search.count; };
  // The lists wait for a merge only where the columns are cut, which is where rows are few.
  std::vector<std::vector<Shortlist>> of_task(cut.parts > 1 ? cut.tasks : 0);

  in_parallel(threads, cut.tasks, [&](TaskQueue& queue) {
    Sweep sweep(inputs, cut.chunk, more...);
    for (int64_t task; queue.next(task);) {
      const Span rows = cut.rows_of(task, all.index);
      TopK<S> best(search, rows);
      sweep.run(rows, cut.columns_of(task), best);
      if (cut.parts > 1) {
        of_task[task] = std::move(best.lists);
        continue;
      }
      for (int64_t r = 0; r < rows.size(); ++r) {
        best.lists[r].write_columns(out_at(rows.first + r));
      }
    }
  });

  if (cut.parts == 1) return;
  in_parallel(threads, all.size(), [&](TaskQueue& queue) {
    for (int64_t row; queue.next(row);) {
      const int64_t first_task = row / cut.rows_each * cut.parts, r = row % cut.rows_each;
      Shortlist& merged = of_task[first_task][r];
      for (int64_t part = 1; part < cut.parts; ++part) merged.add(of_task[first_task + part][r]);
      merged.write_columns(out_at(row));
    }
  });
}

template <template <class> class Function>
void top_k(const NearestCall& call, int threads) {
  const PairInputs inputs{call.x, call.y, call.bias, call.k, call.width};
  const Search search{call.columns, call.count, call.offsets, call.excluded, call.out};
  const auto run = [&]<class S>(S) {
    using Sweep = PairSweep<Function, S, PairScreen<Function, S>>;
    top_k_in<Sweep, S>(inputs, {0, call.rows}, search, threads);
  };
  call.x.dtype == DType::float64 ? run(double{}) : run(float{});
}

}  // namespace fmgnn::FMGNN_TARGET
