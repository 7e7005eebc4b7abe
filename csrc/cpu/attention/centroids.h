// The centroids of a head's values, under the weights of a panel of queries.
//
// A sum's squared length cancels by the centroid's cosh². That is large where one far value has
// most of the weight, so such a pair is summed in double. If the rest still cancels, as among
// values that crowd together far out, a panel in float gives up.
#pragma once

#include "cpu/attention/weights.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {

// Float then keeps a centroid to about 5e-6.
inline constexpr double kMostCancellation = 32;

// sum += factor · row
template <class To, class From>
FMGNN_INLINE void add_multiple(To* sum, double factor, const From* row, int64_t width) {
  for (int64_t c = 0; c < width; c += kLanes<double>) {
    store(sum + c, load<double>(sum + c) + factor * load<double>(row + c));
  }
}

FMGNN_INLINE double inner_product(const double* a, const auto* b, int64_t width) {
  Vec<double> sum{};
  for (int64_t c = 0; c < width; c += kLanes<double>) {
    sum += load<double>(a + c) * load<double>(b + c);
  }
  return lane_sum(sum);
}

// A weighted sum of points for each query of a panel. A few chunks at a time are summed in S, and
// those sums in double, so the error does not grow with the number of keys.
template <class S>
class QuerySums {
  static constexpr int kRunChunks = 4;

 public:
  QuerySums(int64_t queries, int64_t width)
      : pitch_(padded<S>(width)), run_(queries * pitch_), totals_(queries * pitch_) {}

  double* row(int query) const { return totals_ + query * pitch_; }

  void clear(int64_t queries) {
    queries_ = queries, pending_ = 0;
    std::fill_n(row(0), queries * pitch_, 0);
  }

  // `factors` has a row for each point of the chunk.
  void add(Matrix<S> factors, const HeadPoints<S>& points, Span chunk) {
    Prefetcher idle;
    const Matrix<S> rows{points.row(chunk.first), pitch_}, run{run_, pitch_};
    Product<S>{factors.transposed(), rows, run, queries_, chunk.size(), pitch_, pending_ > 0}.run(
        idle);
    if (++pending_ == kRunChunks) flush();
  }

  // Call it before the rows are read.
  void flush() {
    if (std::exchange(pending_, 0)) add_multiple<double, S>(totals_, 1, run_, queries_ * pitch_);
  }

 private:
  int64_t pitch_, queries_ = 0;
  int pending_ = 0;
  Buffer<S> run_;
  Buffer<double> totals_;
};

template <class S>
class PanelCentroids {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>, N = kGroup;
  static constexpr int64_t kPanel = PanelWeights<S>::kPanel;
  // Past this cosh, a weight that float's exponential cuts to 0 would still move a centroid.
  static constexpr double kFarthest = 0x1p20;

 public:
  PanelWeights<S> panel;
  HeadPoints<S> values;
  QuerySums<S> sums;  // `find` leaves the centroids in it
  Centroid centroids[kPanel];

  explicit PanelCentroids(const Call& call)
      : panel(call),
        values(call.value, call.columns, call.value_width),
        sums(panel.pitch, call.value_width),
        call_(call) {}

  void select_head(int64_t head) {
    if (std::exchange(head_, head) == head) return;
    panel.select_head(head);
    values.read(head, panel.costs->k);
  }

  // Returns false, and has changed nothing outside, if the panel needs tiles in double.
  bool find(Span rows) {
    if ((!kIsDouble<S> && values.largest_cosh > kFarthest) || !panel.weigh(rows)) return false;
    if (!kIsDouble<S> && values.largest_cosh > 4) panel.list_dominant();
    sum_times();
    return take_results(rows) || sum_values();
  }

  bool forward(Span rows) {
    if (!find(rows)) return false;
    const Rows out = rows_of_head(call_.out, head_, values.width);
    for (int i = 0; i < rows.size(); ++i) {
      write_row<double>(out, rows.first + i, 0, values.width, sums.row(i));
    }
    return true;
  }

 private:
  __attribute__((noinline)) void sum_times() {
    std::fill_n(strip_times_, kPanel, 0);
    const int64_t stride = panel.pitch;
    for (const Span chunk : panel.chunks) {
      for (int first = 0; first < panel.queries.count; first += lanes) {
        const S* weights = panel.weights(chunk).data + first;
        Bundle<V, N> parts{};
        for (int64_t j = chunk.first; j < chunk.end; j += N, weights += N * stride) {
          parts = parts + FMGNN_EACH(load<S>(weights + i * stride) * values.cosh[j + i]);
        }
        V sum{};
        add_parts(sum, parts);
        add_lanes(strip_times_ + first, sum);
      }
    }
    std::copy_n(strip_times_, kPanel, times_);
    for (const ExactPair& pair : panel.exact) {
      times_[pair.query] += pair.weight * std::sqrt(1 - panel.costs->k * values.norm2[pair.key]);
    }
  }

  // Backward takes the centroids from forward's result, if that has enough digits.
  bool take_results(Span rows) {
    if (!call_.grad.data || !call_.result.data) return false;
    if (element_size(call_.result.dtype) < int64_t{sizeof(S)}) return false;
    const Rows result = rows_of_head(call_.result, head_, values.width);
    for (int i = 0; i < rows.size(); ++i) {
      double* const point = sums.row(i);
      read_row(result, rows.first + i, 0, values.width, point);
      const double norm2 = inner_product(point, point, values.width);
      centroids[i] = Centroid::of_result(times_[i], norm2, panel.costs->k);
      if (!(centroids[i].cosh * centroids[i].cosh <= kMostCancellation)) return false;
    }
    return true;
  }

  bool sum_values() {
    const int64_t width = values.width;
    sums.clear(panel.queries.count);
    for (const Span chunk : panel.chunks) sums.add(panel.weights(chunk), values, chunk);
    sums.flush();
    for (const ExactPair& pair : panel.exact) {
      add_multiple(sums.row(pair.query), pair.weight, values.row(pair.key), width);
    }
    for (int i = 0; i < panel.queries.count; ++i) {
      double* const sum = sums.row(i);
      const double space2 = inner_product(sum, sum, width);
      centroids[i] = Centroid::of_sum(panel.mass[i], times_[i], space2, panel.costs->k);
      const double inverse = centroids[i].inverse_length;
      const double cancellation = strip_times_[i] * inverse * centroids[i].cosh;
      if (!kIsDouble<S> && !(cancellation <= kMostCancellation)) return false;
      for (int64_t c = 0; c < width; c += kLanes<double>) {
        store(sum + c, inverse * load<double>(sum + c));
      }
    }
    return true;
  }

  const Call& call_;
  int64_t head_ = -1;
  double strip_times_[kPanel], times_[kPanel];  // Σ weight · cosh, without and with the exact pairs
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention
