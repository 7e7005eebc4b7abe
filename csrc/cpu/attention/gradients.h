// The backward pass of a panel. With (d_s, d_t, d_m) the gradient of a query's sums of weight ·
// (value, its cosh, 1), that of a pair's logit is
//
//     weight · (<d_s, value> + d_t cosh(value) + d_m)
//
// The softmax adds no term of its own, since a centroid does not change with its weights' scale.
#pragma once

#include "cpu/attention/centroids.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {

// The gradients of a head's keys or values: a row for each, and the gradient of its rise.
template <class S>
class PointGradients {
 public:
  PointGradients(int64_t count, int64_t width)
      : pitch_(padded<float>(width)),
        size_(count * pitch_ + padded<float>(count)),
        sums_(size_),
        of_rises_(sums_ + count * pitch_) {}

  Matrix<S> rows(int64_t first) const { return {sums_ + first * pitch_, pitch_}; }
  S* of_rises() const { return of_rises_; }

  void move_to(PointGradients<double>& wide) {
    add_multiple<double, S>(wide.rows(0).data, 1, sums_, size_);
    sums_.clear();
  }

  // Writes the whole gradients, if `to` is there, and starts anew.
  void write(const HeadPoints<S>& points, const Rows& to) {
    for (int64_t j = 0; to.data && j < points.count; ++j) {
      S* const row = rows(j).data;
      const S factor = 2 * points.half_secant[j] * of_rises_[j];
      for (int64_t c = 0; c < points.pitch; c += kLanes<S>) {
        add_to(row + c, factor * load<S>(points.row(j) + c));
      }
      write_row(to, j, 0, points.width, row);
    }
    sums_.clear();
  }

 private:
  int64_t pitch_, size_;
  Buffer<S> sums_;
  S* of_rises_;
};

// Where a task adds the gradients that are not its queries' own.
struct TaskGradients {
  Rows keys, values;
  double* scalars;  // of k and of the scale
  double* mask;     // [rows or 1][columns], or null
};

template <class S>
class PanelGradients {
  using V = Vec<S>;
  using W = Vec<double>;
  using Group = Bundle<V, kGroup>;
  static constexpr int lanes = kLanes<S>, N = kGroup;
  static constexpr int64_t kPanel = PanelWeights<S>::kPanel;

 public:
  PointGradients<S> d_keys, d_values;

  explicit PanelGradients(const Call& call)
      : d_keys(call.columns, call.width),
        d_values(call.columns, call.value_width),
        call_(call),
        forward_(call),
        panel_(forward_.panel),
        values_(forward_.values),
        d_spaces_(panel_.pitch, call.value_width),
        d_queries_(panel_.pitch, call.width),
        grad_(padded<double>(call.value_width)),
        tile_(kChunk * panel_.pitch) {}

  void select_head(int64_t head) { head_ = head, forward_.select_head(head); }

  // Returns false, and has changed nothing outside, if the panel needs tiles in double.
  bool backward(Span rows, const TaskGradients& to) {
    if (!forward_.find(rows)) return false;
    through_centroids(rows, to);
    d_queries_.clear(rows.size());
    std::fill_n(d_query_rises_, kPanel, 0);
    for (const Span chunk : panel_.chunks) through_tile(rows, chunk, to);
    d_queries_.flush();
    panel_.for_exact(0, [&](const ExactPair* pairs, int count, const PairProducts<W>& products) {
      const Dual<W, 5> cost = exact_cost<5>(panel_.costs->score, products, panel_.costs->k);
      for (int i = 0; i < count; ++i) through_pair(rows, pairs[i], cost, i, to);
    });
    write_queries(rows);
    return true;
  }

  // After a task's last panel.
  void finish(const TaskGradients& to) {
    d_keys.write(panel_.keys, to.keys), d_values.write(values_, to.values);
  }

 private:
  const S* query(int i) const { return panel_.queries.rows + i * panel_.queries.pitch; }

  static FMGNN_INLINE V narrowed(const double* numbers) {
    S narrow[lanes];
    for (int c = 0; c < lanes; c += kLanes<double>) store(narrow + c, load<double>(numbers + c));
    return load<S>(narrow);
  }

  // Replaces each centroid by d_s.
  void through_centroids(Span rows, const TaskGradients& to) {
    const int64_t width = values_.width;
    const Rows grad = rows_of_head(call_.grad, head_, width);
    std::fill_n(d_times_, kPanel, 0), std::fill_n(d_masses_, kPanel, 0);
    d_spaces_.resize(rows.size());
    for (int i = 0; i < rows.size(); ++i) {
      double* const point = forward_.sums.row(i);
      const Centroid& centroid = forward_.centroids[i];
      read_row<double>(grad, rows.first + i, 0, width, grad_);
      const double along = inner_product(point, &grad_[0], width);
      const auto d = centroid.back(along, inner_product(point, point, width), panel_.costs->k);
      for (int64_t c = 0; c < width; c += kLanes<double>) {
        const W d_space = centroid.inverse_length * load<double>(grad_ + c) +
                          d.of_result * load<double>(point + c);
        store(point + c, d_space), store(d_spaces_.rows + i * d_spaces_.pitch + c, d_space);
      }
      d_times_[i] = d.time, d_masses_[i] = d.mass, to.scalars[0] += d.k;
    }
    d_spaces_.pack(panel_.costs->geodesic);
  }

  void through_tile(Span rows, Span chunk, const TaskGradients& to) {
    const Matrix<S> tile{tile_, panel_.pitch};
    multiply_chunk(values_, chunk, d_spaces_, tile);
    std::fill(tile.row(chunk.size()), tile.row(ceil_div(chunk.size(), N) * N), 0);
    call_.grad_k || call_.grad_scale ? through_logits<true>(chunk, to)
                                     : through_logits<false>(chunk, to);
    if (to.mask) add_to_mask(rows, chunk, to.mask);
    if (call_.grad_query.data) d_queries_.add(tile, panel_.keys, chunk);
    if (call_.grad_key.data) add_to_points(d_keys, chunk, tile, panel_.queries);
    if (call_.grad_value.data) add_to_points(d_values, chunk, panel_.weights(chunk), d_spaces_);
  }

  static void add_to_points(const PointGradients<S>& sums, Span chunk, Matrix<S> factors,
                            const Landmarks<S>& rows) {
    Prefetcher idle;
    const Matrix<S> right{rows.rows, rows.pitch}, to = sums.rows(chunk.first);
    Product<S>{factors, right, to, chunk.size(), rows.count, rows.pitch, true}.run(idle);
  }

  // Turns the tile's <d_s, value> into the gradients of <query, key>, and adds to those of the
  // points' rises. It leaves the logits' gradients in the place of the pairs' rises.
  template <bool WithScalars>
  __attribute__((noinline)) void through_logits(Span chunk, const TaskGradients& to) {
    const Costs<S> of = *panel_.costs;  // stores to the tile could alias the member
    const S scale = of.scale, k = of.k;
    const bool keeps_logits = to.mask;
    const int64_t stride = panel_.pitch, count = chunk.size();
    const HeadPoints<S>& keys = panel_.keys;
    const S *const key_cosh = keys.cosh + chunk.first, *const value_cosh =
                                                           values_.cosh + chunk.first;
    const S* const weights = panel_.weights(chunk).data;
    S *const rises = panel_.rises(chunk).data, *const tile = tile_;
    V of_keys[kChunk], of_values[kChunk], d_k{}, d_scale{};
    std::fill_n(of_keys, padded<float>(count), V{});
    std::fill_n(of_values, padded<float>(count), V{});
    for (int first = 0; first < panel_.queries.count; first += lanes) {
      const BlockTerms<S>& terms = panel_.queries.terms[first / lanes];
      const V query_rise = load<S>(terms.term), query_cosh = 1 - k * query_rise;
      const V d_time = narrowed(d_times_ + first), d_mass = narrowed(d_masses_ + first);
      V of_query{}, by_gap{};
      for (int64_t j = 0, at = first; j < count; j += N, at += N * stride) {
        const Group weight = FMGNN_EACH(load<S>(weights + at + i * stride));
        const Group d_logit = weight * FMGNN_EACH(load<S>(tile + at + i * stride) +
                                                  (d_time * value_cosh[j + i] + d_mass));
        const auto slopes =
            of.template slopes_at<WithScalars>(FMGNN_EACH(load<S>(rises + at + i * stride)));
        const Group d_product = scale * d_logit * slopes.by_rise;
        FMGNN_UNROLL
        for (int i = 0; i < N; ++i) {
          store(tile + at + i * stride, d_product.part[i]);
          if (keeps_logits) store(rises + at + i * stride, d_logit.part[i]);
          of_keys[j + i] -= d_product.part[i] * query_cosh;
          of_values[j + i] += weight.part[i] * d_time;
        }
        add_parts(of_query, FMGNN_EACH(d_product.part[i] * key_cosh[j + i]));
        if constexpr (WithScalars) {
          // The rise's slope in k is gap²/(2 cosh(query) cosh(key)), with the points' gap in rise.
          const int64_t key = chunk.first + j;
          const Group gap = FMGNN_EACH(query_rise - keys.rise[key + i]);
          add_parts(by_gap, d_product * gap * FMGNN_EACH(gap.part[i] * keys.half_secant[key + i]));
          add_parts(d_k, -scale * d_logit * slopes.by_k);
          add_parts(d_scale, -d_logit * slopes.cost);
        }
      }
      add_lanes(d_query_rises_ + first, -of_query);
      d_k -= 2 * by_gap * load<S>(terms.by_norm2);
    }
    for (int64_t j = 0, key = chunk.first; j < count; j += lanes, key += lanes) {
      const V d_cosh = lane_sums(of_values + j);
      add_to(d_keys.of_rises() + key, lane_sums(of_keys + j));
      add_to(d_values.of_rises() + key, -k * d_cosh);
      d_k -= d_cosh * narrowed(values_.norm2 + key) * load<S>(values_.half_secant + key);
    }
    if constexpr (WithScalars) to.scalars[0] += lane_sum(d_k), to.scalars[1] += lane_sum(d_scale);
  }

  double* mask_row(double* mask, int64_t query) const {
    return mask + (call_.rows_or_1 == 1 ? 0 : query * call_.columns);
  }

  void add_to_mask(Span rows, Span chunk, double* mask) const {
    const Matrix<S> d_logits = panel_.rises(chunk);
    for (int i = 0; i < rows.size(); ++i) {
      double* const sums = mask_row(mask, rows.first + i) + chunk.first;
      for (int64_t j = 0; j < chunk.size(); ++j) sums[j] += d_logits.row(j)[i];
    }
  }

  // `cost` has the pair in this lane, with the key as x and the query as y.
  void through_pair(Span rows, const ExactPair& pair, const Dual<W, 5>& cost, int lane,
                    const TaskGradients& to) {
    const auto [j, i, weight] = pair;
    if (weight == 0) return;
    const double k = panel_.costs->k, norm2 = values_.norm2[j], cosh = std::sqrt(1 - k * norm2);
    const double* const d_space = forward_.sums.row(i);
    const S *const value = values_.row(j), *const key = panel_.keys.row(j);
    const double d_logit =
        weight * (inner_product(d_space, value, values_.width) + d_times_[i] * cosh + d_masses_[i]);
    const double d_cost = -panel_.costs->scale * d_logit, of_value = weight * d_times_[i] / cosh;

    S *const d_value = d_values.rows(j).data, *const d_key = d_keys.rows(j).data;
    for (int64_t c = 0; c < values_.width; c += kLanes<double>) {
      const W term = weight * load<double>(d_space + c) - k * of_value * load<double>(value + c);
      store(d_value + c, load<double>(d_value + c) + term);
    }
    const auto slope = [&](int direction) { return d_cost * cost.slopes[direction][lane]; };
    const double d_xx = 2 * slope(0), d_xy = slope(1), d_yy = 2 * slope(2), d_step = 2 * slope(3);
    for (int64_t c = 0; c < call_.width; c += kLanes<double>) {
      const W x = load<double>(key + c), y = load<double>(query(i) + c), step = d_step * (x - y);
      store(d_key + c, load<double>(d_key + c) + (d_xx * x + d_xy * y + step));
      add_to(d_queries_.row(i) + c, d_yy * y + d_xy * x - step);
    }
    to.scalars[0] += slope(4) - 0.5 * of_value * norm2;
    to.scalars[1] -= d_logit * cost.value[lane];
    if (to.mask) mask_row(to.mask, rows.first + i)[j] += d_logit;
  }

  void write_queries(Span rows) const {
    const Rows to = rows_of_head(call_.grad_query, head_, call_.width);
    for (int i = 0; to.data && i < rows.size(); ++i) {
      const double secant = 2 * panel_.queries.terms[i / lanes].by_norm2[i % lanes];
      add_multiple(d_queries_.row(i), secant * d_query_rises_[i], query(i), call_.width);
      write_row<double>(to, rows.first + i, 0, call_.width, d_queries_.row(i));
    }
  }

  const Call& call_;
  int64_t head_ = 0;
  PanelCentroids<S> forward_;
  PanelWeights<S>& panel_;
  const HeadPoints<S>& values_;
  Landmarks<S> d_spaces_;
  QuerySums<S> d_queries_;
  Buffer<double> grad_;  // one row of it
  Buffer<S> tile_;
  double d_times_[kPanel], d_masses_[kPanel], d_query_rises_[kPanel];
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention
