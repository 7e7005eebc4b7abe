// For each pair of a query and a target, 1 + the number of points that lie closer to the query.
//
// Adjacent pairs with one query form a run, which measures every point once. A point that is closer
// than some of the run's targets adds 1 at the nearest of those, and an excluded point takes 1 away
// again; running sums then give the ranks. Targets, points and exclusions are all measured by one
// function, in double, so equal points tie exactly.
#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/parallel.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<double>;
constexpr int lanes = kLanes<double>;
constexpr int kVectors = 4;                // side by side, for the latency of an addition
constexpr int kPanel = kVectors * lanes;   // points
constexpr int64_t kChunkBytes = 16 << 10;  // of panels, which stay in L1 for all of a task's runs
constexpr int64_t kRunsPerTask = 32;

// Points with their coordinates across the lanes: [panels][factors][width + 2][kPanel]. The two
// numbers after a factor's coordinates are ‖y‖² and 1/(1 + k‖y‖²).
class Panels {
 public:
  Panels(const RanksCall& call, int64_t points)
      : call_(call),
        panel_size_(call.factors * (call.width + 2) * kPanel),
        numbers_(ceil_div(points, kPanel) * panel_size_) {}

  int64_t panel_bytes() const { return panel_size_ * sizeof(double); }
  const double* panel(int64_t index) const { return numbers_ + index * panel_size_; }

  // `scratch` holds one factor, padded to whole vectors.
  void set(int64_t place, const Rows& rows, int64_t row, double* scratch) {
    double* to = start_of(place);
    for (int64_t factor = 0; factor < call_.factors; ++factor) {
      read_row<double>(rows, row, factor * call_.width, call_.width, scratch);
      double square = 0;
      for (int64_t c = 0; c < call_.width; ++c, to += kPanel) {
        *to = scratch[c], square += scratch[c] * scratch[c];
      }
      const double k = call_.k[factor];
      to[0] = square, to[kPanel] = Conformal<double>((k + (k - k)) * square).inverse;
      to += 2 * kPanel;
    }
  }

  void copy(int64_t place, const Panels& from, int64_t point) {
    for (int64_t at = 0; at < panel_size_; at += kPanel) {
      start_of(place)[at] = from.start_of(point)[at];
    }
  }

  double* start_of(int64_t place) const {
    return numbers_ + place / kPanel * panel_size_ + place % kPanel;
  }

 private:
  const RanksCall& call_;
  int64_t panel_size_;
  Buffer<double> numbers_;
};

// For the points of `count` panels, keys that are in the order of their distances from x. In one
// ball or flat space that is ‖x - y‖²/(1 + k‖y‖²), which needs no logarithm; else it is the squared
// distance. `x` is a point in a panel of its own.
__attribute__((noinline)) void write_keys(const RanksCall& call, const double* x, const double* y,
                                          int64_t count, double* keys) {
  const int64_t width = call.width, factors = call.factors, step = (width + 2) * kPanel;
  if (factors == 1 && !(call.k[0] > 0)) {
    for (; count > 0; --count, y += step, keys += kPanel) {
      V difference2[kVectors] = {};
      for (int64_t at = 0; at < width * kPanel; at += kPanel) {
        FMGNN_UNROLL
        for (int i = 0; i < kVectors; ++i) {
          const V difference = x[at] - load<double>(y + at + i * lanes);
          difference2[i] += difference * difference;
        }
      }
      FMGNN_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        store(keys + i * lanes, difference2[i] * load<double>(y + step - kPanel + i * lanes));
      }
    }
    return;
  }
  std::fill_n(keys, count * kPanel, 0.0);
  for (int64_t factor = 0; factor < factors; ++factor, x += step, y += step) {
    const double k = call.k[factor];
    const Metric<double> metric(k + (k - k), false);
    for (int64_t first = 0; first < count * kPanel; first += lanes) {
      const double* const points = y + first / kPanel * factors * step + first % kPanel;
      const int64_t end = width * kPanel;
      PairProducts<V> products{splat<V>(x[end]), V{}, load<double>(points + end), V{}};
      for (int64_t at = 0; at < end; at += kPanel) {
        const V b = load<double>(points + at);
        products.xy += x[at] * b, products.difference2 += (x[at] - b) * (x[at] - b);
      }
      const V distance = Distance<V>(products, metric).value();
      add_to(keys + first, distance * distance);
    }
  }
}

// The pairs `first` to `end`, which share a query.
class Run {
 public:
  Run(const RanksCall& call, const Panels& y, int64_t first, int64_t end, const double* query,
      Panels& gathered)
      : call_(call), first_(first), query_(query), own_keys_(end - first) {
    const auto measure = [&](const int64_t* points, int64_t count, auto use) {
      alignas(kCacheLine) double keys[kPanel];
      for (int64_t done = 0; done < count; done += kPanel) {
        const int64_t some = smaller(kPanel, count - done);
        for (int64_t i = 0; i < some; ++i) gathered.copy(i, y, points[done + i]);
        write_keys(call, query, gathered.panel(0), 1, keys);
        for (int64_t i = 0; i < some; ++i) use(done + i, keys[i]);
      }
    };
    measure(call.targets + first, end - first, [&](int64_t i, double key) {
      own_keys_[i] = key;
      if (key == key) thresholds_.push_back(key);
    });
    std::sort(thresholds_.begin(), thresholds_.end());
    farthest_ = thresholds_.empty() ? -1 : thresholds_.back();
    closer_.resize(thresholds_.size());
    const int64_t* const span = call.offsets + call.queries[first];
    const int64_t* const excluded = call.excluded + span[0];
    measure(excluded, span[1] - span[0], [&](int64_t i, double key) {
      if (i == 0 || excluded[i] != excluded[i - 1]) add(key, -1);
    });
  }

  // `keys` is as long as whole panels.
  void count_closer(const double* panels, int64_t points, double* keys) {
    const int64_t count = ceil_div(points, kPanel);
    write_keys(call_, query_, panels, count, keys);
    std::fill(keys + points, keys + count * kPanel, INFINITY);
    for (int64_t first = 0; first < points; first += lanes) {
      if (all_lanes(load<double>(keys + first) >= farthest_)) continue;
      for (int lane = 0; lane < lanes; ++lane) add(keys[first + lane], 1);
    }
  }

  void write_ranks() {
    std::partial_sum(closer_.begin(), closer_.end(), closer_.begin());
    for (size_t i = 0; i < own_keys_.size(); ++i) {
      const double key = own_keys_[i];
      const auto place = std::lower_bound(thresholds_.begin(), thresholds_.end(), key);
      const double rank = key == key ? 1 + closer_[place - thresholds_.begin()] : key;
      write_column(call_.out, first_ + i, 1, splat<V>(rank));
    }
  }

 private:
  FMGNN_INLINE void add(double key, int64_t weight) {
    if (!(key < farthest_)) return;
    const auto nearest_beyond = std::upper_bound(thresholds_.begin(), thresholds_.end(), key);
    closer_[nearest_beyond - thresholds_.begin()] += weight;
  }

  const RanksCall& call_;
  int64_t first_;
  const double* query_;
  std::vector<double> own_keys_, thresholds_;  // the targets' keys: as they came, and ascending
  std::vector<int64_t> closer_;
  double farthest_;
};

void write_zero_gradients(const RanksCall& call) {
  const auto clear = [](const Rows& rows, int64_t count) {
    if (rows.data) memset(rows.data, 0, count * rows.stride * element_size(rows.dtype));
  };
  clear(call.grad_x, call.rows), clear(call.grad_y, call.columns);
  if (call.grad_k) std::fill_n(call.grad_k, call.factors, 0.0);
}

}  // namespace

void ranks(const RanksCall& call, int threads) {
  if (call.grad.data) return write_zero_gradients(call);
  Panels y(call, call.columns);
  Buffer<double> row(padded<double>(call.width));
  for (int64_t j = 0; j < call.columns; ++j) y.set(j, call.y, j, row);

  std::vector<int64_t> starts;
  for (int64_t pair = 0; pair < call.count; ++pair) {
    if (pair == 0 || call.queries[pair] != call.queries[pair - 1]) starts.push_back(pair);
  }
  const int64_t run_count = starts.size();
  starts.push_back(call.count);
  const int64_t each = smaller(kRunsPerTask, ceil_div(run_count, 4 * larger(threads, 1)));
  const int64_t chunk = ceil_div(kChunkBytes, y.panel_bytes()) * kPanel;

  in_parallel(threads, ceil_div(run_count, each), [&](TaskQueue& queue) {
    Panels queries(call, each), gathered(call, kPanel);
    Buffer<double> keys(chunk), scratch(padded<double>(call.width));
    for (int64_t task; queue.next(task);) {
      std::vector<Run> runs;
      for (int64_t i = 0, run = task * each; i < each && run < run_count; ++i, ++run) {
        queries.set(i, call.x, call.queries[starts[run]], scratch);
        runs.emplace_back(call, y, starts[run], starts[run + 1], queries.start_of(i), gathered);
      }
      for (int64_t first = 0; first < call.columns; first += chunk) {
        const int64_t points = smaller(chunk, call.columns - first);
        for (Run& run : runs) run.count_closer(y.panel(first / kPanel), points, keys);
      }
      for (Run& run : runs) run.write_ranks();
    }
  });
}

}  // namespace fmgnn::FMGNN_TARGET
