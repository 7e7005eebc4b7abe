// The tile of the ops on entities: the scores bias - d² of a block of queries, each with its own
// curvature, against a chunk of tangent vectors v. See math/entity_distance.h for the distance.
//
// Past the matrix product, a pair's sin_k(d/2)² takes two multiply-adds (entity_queries.h). A pair
// for which that sum cancels, or is out of range, does not *fit*, and goes to entity_pairs.h.
//
// For each block, call `multiply` and then one of `estimate`, `write_scores`, `screen` and
// `backward`. Each uses up the products.
#pragma once

#include <optional>

#include "cpu/entity_queries.h"

namespace fmgnn::FMGNN_TARGET {

// Where a backward pass adds up. The first two go by place, and the others by column of the chunk.
template <class S>
struct EntitySums {
  S* queries;
  double* k;  // null if it is not wanted, as may be the next two
  S *table, *bias;
};

template <class S>
class EntityTile {
  using V = Vec<S>;
  using W = Vec<double>;
  static constexpr int lanes = kLanes<S>, N = kTileVectors;
  using Group = Bundle<V, N>;  // a panel's part of a row

 public:
  static constexpr int64_t kPanel = Landmarks<S>::kPanel;
  // An estimate errs by far less than this share of d² and of the score.
  static constexpr S kError = kIsDouble<S> ? 0x1p-20 : 0x1p-13;

  Landmarks<S> y;

  EntityTile(int64_t chunk, int64_t width, const double*, const Queries<S>& queries)
      : y(chunk, width),
        queries_(queries),
        stride_(ceil_div(chunk, kPanel) * kPanel + lanes),  // rows in different sets of the cache
        grid_(lanes * stride_),
        panels_(ceil_div(chunk, kPanel)) {}

  // Call when `y.rows` has changed.
  void pack(ProductForm) {
    y.pack(OnlyNorms{});
    padded_ = ceil_div(y.count, kPanel) * kPanel;
    for (int64_t block = 0; block * lanes < padded_; ++block) {
      panels_[block / N].norm2.part[block % N] =
          block < y.blocks ? load<S>(y.terms[block].norm2) : V{};
    }
    k_ = NAN, has_bias_ = false;
  }

  // `rows` are places of the queries.
  void multiply(Span rows, Prefetcher& ahead) {
    first_ = rows.first, count_ = rows.size();
    for (int64_t block = 0; block < y.blocks; block += kTileVectors) {
      multiply_panel(scaled_rows(), y, block, {grid_, stride_}, ahead);
    }
    for (int r = 0; r < count_; ++r) std::fill(row(r) + y.blocks * lanes, row(r) + padded_, 0);
  }

  // A row of the grid, and its length. Its scores are padded with -inf.
  FMGNN_INLINE S* row(int r) const { return grid_ + r * stride_; }
  int64_t padded_columns() const { return padded_; }

  // Fills the grid with the scores, and with NaN for the pairs that do not fit. Returns a bit for
  // each row that may have those. `bias` may be null.
  unsigned estimate(const S* bias) {
    take_bias(bias);
    unsigned unfit = 0;
    for (int r = 0; r < count_; ++r) unfit |= !estimate_row<false>(r, row(r)) << r;
    return unfit;
  }

  // An estimate that is farther than this from a score lies on the right side of it.
  FMGNN_INLINE S doubt_about(S score) const { return kError * (most_bias_ + 2 * magnitude(score)); }

  // Calls `run(batch, scores)`, with the scores in double, on the pairs that `for_chosen` chooses.
  template <class IsChosen, class Run>
  FMGNN_INLINE void measure(unsigned rows, IsChosen is_chosen, Run run) const {
    for_chosen(rows, y.count, lanes, is_chosen, [&](const PairBatch& batch) {
      run(batch, bias_of(batch) - pairs_of(batch).measure().value());
    });
  }

  // Fills the grid with the scores of all pairs.
  void write_scores(const S* bias) {
    const auto is_nan = [&](int r, int64_t block) { return at(r, block) != at(r, block); };
    measure(estimate(bias), is_nan, [&](const PairBatch& batch, W scores) {
      for (int i = 0; i < batch.count; ++i) row(batch.row[i])[batch.column[i]] = S(scores[i]);
    });
  }

  // These two are as in PairScreen, with the negated scores as values.
  template <class Run>
  void screen(const S* limits, const S* bias, Run run) {
    estimate(bias);
    const auto is_near = [=, this](int r, int64_t block) {
      return ~(at(r, block) < -limits[r] - doubt_about(limits[r]));
    };
    measure(first_rows(count_), is_near, [&](const PairBatch& batch, W of) { run(batch, -of); });
  }
  S limit_of(double value, bool) const { return S(value); }

  // `weights.of_row(r, scores)` replaces a row of `estimate` by the scores' gradients, with 0 as
  // padding. `weights.of_pair(r, column, score)` gives that of a pair that does not fit.
  template <class Weights>
  void backward(const S* bias, const Weights& weights, const EntitySums<S>& sums,
                Prefetcher& ahead) {
    take_bias(bias);
    if (!row_weights_) row_weights_.emplace(stride_);
    V d_norms2[lanes] = {}, d_k[lanes] = {};
    unsigned unfit = 0;
    for (int r = 0; r < count_; ++r) {
      const bool all_fit = estimate_row<true>(r, *row_weights_);
      weights.of_row(r, *row_weights_);
      unfit |= !all_fit << r;
      const bool is_flat = terms_of(r).metric.flat;
      (this->*row_back_for(is_flat, sums.k, all_fit))(r, d_norms2[r], d_k[r]);
    }
    multiply_back(lane_sums(d_norms2), lane_sums(d_k), sums, ahead);
    const auto is_marked = [&](int r, int64_t block) {
      return bit_cast<Bits<V>>(at(r, block)) == bit_cast<Bits<V>>(-V{});
    };
    for_chosen(unfit, y.count, lanes, is_marked,
               [&](const PairBatch& batch) { add_exact_gradients(batch, weights, sums); });
  }

  // Adds what `backward` has only summed up by column. Call it after a chunk's last block.
  void finish_chunk(const EntitySums<S>& sums) {
    for (int64_t j = 0; j < y.count; ++j) {
      const Panel& panel = panels_[j / kPanel];
      if (sums.bias) sums.bias[j] += lane_at(panel.d_bias, j);
      const S scale = 2 * lane_at(panel.d_norm2, j);
      for (int64_t c = j * y.pitch; sums.table && c < (j + 1) * y.pitch; c += lanes) {
        add_to(sums.table + c, scale * load<S>(y.rows + c));
      }
    }
    for (int64_t p = 0; p * kPanel < padded_; ++p) panels_[p].d_bias = panels_[p].d_norm2 = {};
  }

 private:
  struct OnlyNorms {
    PointTerms<W> terms(W norm2) const { return {norm2, norm2, norm2}; }
  };

  // All that is kept for the entities of a panel. r is the length of one.
  struct Panel {
    Group sin2, sine;  // sin_k(r)², and sin_k(2r)/2r, which is its slope in r²
    Group bias, norm2;
    Group sin2_by_k, sine_by_k, sine_by_norm2;
    Group pair_sin2, pair_length;  // of the row that is in work, for backward
    Group d_norm2, d_bias;
  };

  // Beside those of arcs.h: for any distance in double, and for flat space, where d² is 4 sin2.
  struct AnyArcs {
    Metric<S> metric;

    FMGNN_INLINE bool write(Group sin2, Group& distances) const {
      distances = Arc<Group>(sin2, 1 - metric.k * sin2).value(metric);
      return false;
    }
  };
  struct NoArcs {};

  // Whether all lanes are positive and finite, for one instruction a vector.
  static FMGNN_INLINE bool all_positive(Group numbers) {
    AllPositive<S> all;
    FMGNN_UNROLL
    for (int i = 0; i < N; ++i) all.add(numbers.part[i]);
    return all_lanes(all.lanes());
  }
  static FMGNN_INLINE S lane_at(const Group& group, int64_t column) {
    return group.part[column % kPanel / lanes][column % lanes];
  }

  FMGNN_INLINE V at(int r, int64_t block) const { return load<S>(row(r) + block * lanes); }
  FMGNN_INLINE const QueryTerms<S>& terms_of(int r) const { return queries_.terms[first_ + r]; }
  Block<S> scaled_rows() const {
    return Block<S>::strided(queries_.scaled + first_ * y.pitch, y.pitch, count_);
  }

  FMGNN_INLINE EntityPairs<S> pairs_of(const PairBatch& batch) const {
    return queries_.paired(
        batch.count, [&](int i) { return first_ + batch.row[i]; },
        [&](int i) { return y.rows + batch.column[i] * y.pitch; });
  }

  FMGNN_INLINE W bias_of(const PairBatch& batch) const {
    W bias{};
    for (int i = 0; i < batch.count; ++i) {
      bias[i] = lane_at(panels_[batch.column[i] / kPanel].bias, batch.column[i]);
    }
    return bias;
  }

  // Once for each chunk.
  void take_bias(const S* bias) {
    if (std::exchange(has_bias_, true)) return;
    most_bias_ = 1e-30;
    for (int64_t j = 0; j < padded_; ++j) {
      const S own = j >= y.count ? -INFINITY : bias ? bias[j] : 0;
      panels_[j / kPanel].bias.part[j % kPanel / lanes][j % lanes] = own;
      if (own > most_bias_) most_bias_ = own;
    }
  }

  // Works out the entities' terms at a query's curvature. Those of an entity that is out of range
  // are 0, but for its sin2, which is NaN so that none of its pairs fits.
  template <bool WithSlopes>
  __attribute__((noinline)) void take_curvature(const QueryTerms<S>& query) {
    const S k = query.metric.k;
    const S longest = at_most((k < 0 ? 400 : 16) / magnitude(k), 1e16);  // as r²
    k_ = query.k;
    if constexpr (!kIsDouble<S>) {
      if (k < 0) ball_.emplace(query.metric);
      if (k > 0) sphere_.emplace(query.metric);
    }
    Panel* panel = panels_;
    for (int64_t c = 0, end = padded_; c < end; c += kPanel, ++panel) {
      const Group norm2 = panel->norm2, z = k * norm2;
      const auto ray = Ray<Group>::at(z);
      const Group sine = norm2 * ray.ratio;
      panel->sin2 = sine * ray.ratio, panel->sine = ray.cos * ray.ratio;
      if (WithSlopes) {
        const Group by_z = ray.cos * ray.slope - S(0.5) * ray.ratio * ray.ratio;
        panel->sin2_by_k = (sine + sine) * (norm2 * ray.slope);
        panel->sine_by_k = norm2 * by_z, panel->sine_by_norm2 = k * by_z;
      }
      const Group room = longest - norm2;
      if (all_positive(room)) [[likely]]
        continue;
      panel->sin2 = select(room > 0, panel->sin2, splat<Group>(NAN));
      for (Group* term :
           {&panel->sine, &panel->sin2_by_k, &panel->sine_by_k, &panel->sine_by_norm2}) {
        *term = select(room > 0, *term, Group{});
      }
    }
  }

  // Returns whether all pairs fit.
  template <bool ForBackward>
  FMGNN_INLINE bool estimate_row(int r, S* scores) {
    const QueryTerms<S>& query = terms_of(r);
    if (query.k != k_) take_curvature<ForBackward>(query);
    bool all_fit;
    if (query.metric.flat || query.k != query.k) {
      all_fit = estimate_with<ForBackward>(NoArcs{}, r, scores);
    } else if constexpr (kIsDouble<S>) {
      all_fit = estimate_with<ForBackward>(AnyArcs{query.metric}, r, scores);
    } else if (query.k < 0) {
      all_fit = estimate_with<ForBackward>(*ball_, r, scores);
    } else {
      all_fit = estimate_with<ForBackward>(*sphere_, r, scores);
    }
    if (!all_fit) std::fill(scores + y.count, scores + padded_, -INFINITY);
    return all_fit;
  }

  // The loop is for panels whose pairs plainly fit. It has no registers to spare for the others.
  template <bool ForBackward, class Arcs>
  __attribute__((noinline)) bool estimate_with(const Arcs& arcs, int r, S* scores) {
    const QueryTerms<S>& query = terms_of(r);
    const S own = query.own, across = query.across, least_margin = query.least_margin;
    const S closest = queries_.closest, *products = row(r);
    Panel* panel = panels_;
    bool all_fit = true;
    for (int64_t c = 0, end = padded_; c < end; c += kPanel, ++panel) {
      const Group sum = own + across * panel->sin2;
      const Group sin2 = sum + panel->sine * load_bundle<N>(products + c);
      const Group margin = sin2 - closest * sum - least_margin;
      if (ForBackward) panel->pair_sin2 = sin2;
      if constexpr (std::is_same_v<Arcs, NoArcs>) {
        if (all_positive(margin)) {
          store_bundle(scores + c, panel->bias - 4 * sin2);
          continue;
        }
      } else if constexpr (requires { arcs.covers(sin2); }) {
        if (all_positive(margin) && arcs.covers(sin2)) {
          const Group length = arcs.of_covered(sin2);
          if (ForBackward) panel->pair_length = length;
          store_bundle(scores + c, panel->bias - length * length);
          continue;
        }
      }
      all_fit &= estimate_with_care(arcs, query.metric.k, sin2, margin, *panel, scores + c);
    }
    return all_fit;
  }

  template <class Arcs>
  __attribute__((noinline)) static bool estimate_with_care(const Arcs& arcs, S k, Group sin2,
                                                           Group margin, Panel& panel, S* scores) {
    Group score = panel.bias - 4 * sin2;
    if constexpr (!std::is_same_v<Arcs, NoArcs>) {
      Group length;
      arcs.write(sin2, length);
      score = panel.bias - length * length, panel.pair_length = length;
    }
    const Group cos2 = 1 - k * sin2, room = S(1e30) - sin2 * cos2, to_antipode = cos2 - S(1.0 / 64);
    const bool all_fit = all_positive(margin) && all_positive(room) && all_positive(to_antipode);
    if (!all_fit) {
      const auto fit = FMGNN_EACH(
          AllPositive<S>().add(margin.part[i]).add(room.part[i]).add(to_antipode.part[i]).lanes());
      score = select(fit, score, splat<Group>(NAN));
      panel.pair_sin2 = select(fit, sin2, splat<Group>(NAN));
    }
    store_bundle(scores, score);
    return all_fit;
  }

  using RowBack = void (EntityTile::*)(int, V&, V&);

  static RowBack row_back_for(bool is_flat, bool with_k, bool all_fit) {
    if (!all_fit) {
      return is_flat ? &EntityTile::row_back<true, true, false>
                     : &EntityTile::row_back<false, true, false>;
    }
    if (is_flat) {
      return with_k ? &EntityTile::row_back<true, true, true>
                    : &EntityTile::row_back<true, false, true>;
    }
    return with_k ? &EntityTile::row_back<false, true, true>
                  : &EntityTile::row_back<false, false, true>;
  }

  // Replaces a row's products by their gradients, and gives those of its ‖q‖² and k, lane by lane.
  // A pair that does not fit gets -0, which adds nothing and marks it.
  template <bool IsFlat, bool WithK, bool AllFit>
  __attribute__((noinline)) void row_back(int r, V& d_norm2, V& d_k) {
    const QueryTerms<S> query = terms_of(r);
    const Metric<S>& metric = query.metric;
    const S long_sin2 = S(0.25) * magnitude(metric.inverse_k);
    const S* const d_scores = *row_weights_;
    S* const products = row(r);
    Panel* panel = panels_;
    // With g as the negated gradient of sin2, the sums of g, of g times the two sin2, and of the
    // terms that k has through the entity's sin2 and in other ways, some of them times k.
    V of_one{}, of_sin2{}, through_sin2{}, directly{}, times_k{};
    for (int64_t c = 0, end = padded_; c < end; c += kPanel, ++panel) {
      const Group sin2 = panel->pair_sin2;
      const auto fit = sin2 == sin2;
      const auto kept = [&](Group x) __attribute__((always_inline)) {
        return AllFit ? x : select(fit, x, Group{});
      };
      const Group d_score = kept(load_bundle<N>(d_scores + c));
      Group g;
      if constexpr (IsFlat) {
        g = 4 * d_score;
        if (WithK) add_parts(directly, kept(g * sin2 * sin2 * S(1.0 / 3)));
      } else {
        const Group length = panel->pair_length, half_d_length = d_score * length;
        const Group twice_by_sin2 = twice_inverse_root(sin2 * (1 - metric.k * sin2));
        g = kept(half_d_length * twice_by_sin2);
        if (WithK && all_positive(sin2 - long_sin2)) {  // `arc_by_k`, with what is at hand
          add_parts(times_k, g * sin2 - half_d_length * length);
        } else if (WithK) {
          const Group by_k = arc_by_k(S(0.5) * sin2 * twice_by_sin2, length, metric);
          add_parts(directly, kept(2 * half_d_length * by_k));
        }
      }
      const Group with_product = kept(g * load_bundle<N>(products + c)),
                  d_product = -g * panel->sine;
      store_bundle(products + c, AllFit ? d_product : select(fit, d_product + 0, -Group{}));
      panel->d_bias = panel->d_bias + d_score;
      panel->d_norm2 =
          panel->d_norm2 + query.across * d_product - with_product * panel->sine_by_norm2;
      add_parts(of_one, g);
      if (IsFlat && !WithK) continue;
      add_parts(of_sin2, g * kept(sin2 + panel->sin2));
      if (!WithK) continue;
      add_parts(through_sin2, g * panel->sin2_by_k);
      add_parts(directly, with_product * panel->sine_by_k);
    }
    d_norm2 = S(query.lambda * query.k) * of_sin2 - S(query.lambda) * of_one;
    d_k = query.own * of_sin2 - query.across * through_sin2 - directly;
    if (!IsFlat) d_k -= metric.inverse_k * times_k;
  }

  void multiply_back(V d_norms2, V d_k, const EntitySums<S>& sums, Prefetcher& ahead) {
    const int64_t pitch = y.pitch;
    if (!d_scaled_) d_scaled_.emplace(lanes * pitch);
    const Matrix<S> weights{grid_, stride_}, d_scaled{*d_scaled_, pitch};
    Product<S>{weights, {y.rows, pitch}, d_scaled, count_, y.count, pitch}.run(ahead);
    for (int r = 0; r < count_; ++r) {
      const int64_t start = (first_ + r) * pitch;
      const S of_point = 2 * d_norms2[r], of_scaled = -2 * terms_of(r).lambda;
      // None of the pairs of a query without terms fits, and its point may not be finite.
      for (int64_t c = 0; of_scaled != 0 && c < pitch; c += lanes) {
        add_to(sums.queries + start + c, of_point * load<S>(queries_.points + start + c) +
                                             of_scaled * load<S>(d_scaled.row(r) + c));
      }
      if (sums.k) sums.k[first_ + r] += d_k[r];
    }
    if (!sums.table) return;
    const Matrix<S> rows = Matrix<S>::of(scaled_rows()), to{sums.table, pitch};
    Product<S>{weights.transposed(), rows, to, y.count, count_, pitch, true}.run(ahead);
  }

  template <class Weights>
  void add_exact_gradients(const PairBatch& batch, const Weights& weights,
                           const EntitySums<S>& sums) const {
    const EntityPairs<S> pairs = pairs_of(batch);
    const EntitySquare<W> squares = pairs.measure();
    const W scores = bias_of(batch) - squares.value();
    W d_scores{};
    S *d_query[kLanes<double>], *d_entity[kLanes<double>];
    for (int i = 0; i < batch.count; ++i) {
      d_scores[i] = weights.of_pair(batch.row[i], batch.column[i], scores[i]);
      d_query[i] = sums.queries + (first_ + batch.row[i]) * y.pitch;
      d_entity[i] = sums.table ? sums.table + batch.column[i] * y.pitch : nullptr;
      if (sums.bias) sums.bias[batch.column[i]] += d_scores[i];
    }
    const W d_k = pairs.add_gradients(squares, -d_scores, d_query, d_entity);
    for (int i = 0; sums.k && i < batch.count; ++i) sums.k[first_ + batch.row[i]] += d_k[i];
  }

  const Queries<S>& queries_;
  int64_t stride_, padded_ = 0, first_ = 0;
  int count_ = 0;
  Buffer<S> grid_;
  Buffer<Panel> panels_;
  std::optional<Buffer<S>> row_weights_, d_scaled_;
  double k_ = NAN;  // at which the panels' terms and the arcs hold
  std::optional<BallArcs> ball_;
  std::optional<SphereArcs> sphere_;
  S most_bias_ = 0;
  bool has_bias_ = false;
};

}  // namespace fmgnn::FMGNN_TARGET
