// The softmax's terms exp(logit - peak), for one panel of queries against all keys of a head.
//
// The queries lie across the lanes. So their peaks and sums take no step across a vector, and the
// keys are read where they lie. The terms fill a *strip*, with a row for each key, which is about
// as large as the keys themselves. With it backward needs nothing that forward would have to save.
//
// The few pairs that S would get wrong have 0 in the strip, and are listed to be taken in double.
#pragma once

#include <vector>

#include "cpu/attention/mask.h"
#include "cpu/log_sum_exp.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {

struct ExactPair {
  int64_t key;
  int query;      // within the panel
  double weight;  // its logit, until the peaks are known
};

// Adds the lanes to as many doubles.
template <class V>
FMGNN_INLINE void add_lanes(double* sums, V terms) {
  Scalar<V> numbers[kLanes<Scalar<V>>];
  store(numbers, terms);
  for (int c = 0; c < kLanes<Scalar<V>>; c += kLanes<double>) {
    add_to(sums + c, load<double>(numbers + c));
  }
}

template <class S>
class PanelWeights {
  using V = Vec<S>;
  using W = Vec<double>;
  using Group = Bundle<V, kGroup>;
  static constexpr int lanes = kLanes<S>, N = kGroup;

  // Past this size a logit in float errs by about 1e-5. Those that count are then taken in double,
  // and past the second size float cannot even tell which they are.
  static constexpr S kLargeLogit = 64, kHugeLogit = 0x1p22;
  static constexpr S kCounting = 25;  // how far below its peak a logit still counts

 public:
  static constexpr int64_t kPanel = Landmarks<S>::kPanel;

  const int64_t pitch;  // of the strip
  Landmarks<S> queries;
  HeadPoints<S> keys;
  std::optional<Costs<S>> costs;
  std::vector<Span> chunks;  // of keys, without those that are closed to the whole panel
  std::vector<ExactPair> exact;
  double mass[kPanel];  // each query's sum of weights

  explicit PanelWeights(const Call& call)
      : pitch(smaller(kPanel, padded<S>(call.rows))),
        queries(pitch, call.width),
        keys(call.key, call.columns, call.width),
        call_(call),
        mask_(call),
        weights_(ceil_div(call.columns, kChunk) * kChunk * pitch),
        rises_((call.grad.data ? ceil_div(call.columns, kChunk) : 1) * kChunk * pitch),
        unfit_(kChunk * kPanel + lanes) {}

  Matrix<S> weights(Span chunk) const { return {weights_ + chunk.first * pitch, pitch}; }
  // Only backward keeps those of all chunks.
  Matrix<S> rises(Span chunk) const {
    return {rises_ + (call_.grad.data ? chunk.first : 0) * pitch, pitch};
  }

  void select_head(int64_t head) {
    costs.emplace(call_, head);
    keys.read(head, costs->k);
    mask_.select_head(head);
    all_queries_ = rows_of_head(call_.query, head, call_.width);
  }

  // Returns false if so many pairs are exact that a tile in double would cost less.
  bool weigh(Span rows) {
    pack(rows);
    const Span seen{0, mask_.end_of_keys(rows)};
    const size_t most_exact = kIsDouble<S> ? SIZE_MAX : rows.size() * (2 + seen.size() / 16);
    for (int64_t number = 0; number * kChunk < seen.size(); ++number) {
      const Span chunk = seen.part(number, kChunk);
      const TileKind kind = mask_.write(rows, chunk, weights(chunk));
      if (kind == TileKind::closed) continue;
      chunks.push_back(chunk);
      multiply_chunk(keys, chunk, queries, rises(chunk));
      write_logits(chunk, kind == TileKind::biased);
      if (exact.size() > most_exact) return false;
    }
    measure_exact(rows, 0);
    if constexpr (!kIsDouble<S>) {
      const size_t measured = exact.size();
      if (!list_large_logits() || exact.size() > most_exact) return false;
      measure_exact(rows, measured);
    }
    write_weights();
    return true;
  }

  // Lists the pair that holds over half of a query's mass, if there is one.
  void list_dominant() {
    S floors[kPanel];
    for (int i = 0; i < pitch; ++i) {
      floors[i] = i < queries.count && mass[i] < 2 ? mass[i] / 2 : INFINITY;
    }
    list_above(floors, 0);
  }

  // Calls `run(pairs, count, their products)` on the exact pairs from `first`, a vector at a time.
  template <class Run>
  void for_exact(size_t first, Run run) {
    for (; first < exact.size(); first += kLanes<double>) {
      const int count = smaller(kLanes<double>, exact.size() - first);
      run(&exact[first], count, products_of(&exact[first], count));
    }
  }

 private:
  void pack(Span rows) {
    queries.resize(rows.size());
    for (int64_t i = 0; i < rows.size(); ++i) {
      read_row(all_queries_, rows.first + i, 0, queries.width, queries.rows + i * queries.pitch);
    }
    queries.pack(costs->geodesic);
    chunks.clear(), exact.clear();
    std::fill_n(peaks_, kPanel, -INFINITY), std::fill_n(mass, kPanel, 0);
  }

  // Turns the products into rises, and any bias into logits. It lists the pairs that do not fit.
  __attribute__((noinline)) void write_logits(Span chunk, bool is_biased) {
    const Costs<S> of = *costs;  // stores to the strip could alias the member
    const S scale = of.scale;
    const int64_t stride = pitch, count = chunk.size();
    const S* const of_keys = keys.rise + chunk.first;
    const Group closed = FMGNN_EACH(splat<V>(-INFINITY));
    int32_t* unfit = unfit_;
    for (int64_t block = 0; block < queries.blocks; ++block) {
      const V of_query = load<S>(queries.terms[block].term);
      S *rises_at = rises(chunk).data + block * lanes,
        *logits = weights(chunk).data + block * lanes;
      V peak = load<S>(peaks_ + block * lanes);
      for (int64_t j = 0; j < count; j += N, rises_at += N * stride, logits += N * stride) {
        const Group upright =
            of.geodesic.key(Group{}, FMGNN_EACH(of_query), FMGNN_EACH(splat<V>(of_keys[j + i])));
        Group rise = upright - FMGNN_EACH(load<S>(rises_at + i * stride)), bias{};
        if (is_biased) bias = FMGNN_EACH(load<S>(logits + i * stride));
        const auto fit = of.fits(rise, upright);
        if (__builtin_expect(!all_lanes(fit), false)) {
          FMGNN_UNROLL
          for (int i = 0; i < N; ++i) {
            const Bits<V> is_wanted = ~fit.part[i] & (bias.part[i] != closed.part[i]);
            unfit = append_lanes(unfit, is_wanted, (j + i) * kPanel + block * lanes);
          }
          rise = select(fit, rise, Group{} + 1), bias = select(fit, bias, closed);
        }
        rise = at_least(rise, RiseFit<S>::kLeastRise);
        const Group logit = bias - scale * of.at(rise);
        FMGNN_UNROLL
        for (int i = 0; i < N; ++i) {
          store(rises_at + i * stride, rise.part[i]), store(logits + i * stride, logit.part[i]);
          peak = select(logit.part[i] > peak, logit.part[i], peak);
        }
      }
      store(peaks_ + block * lanes, peak);
    }
    for (const int32_t* place = unfit_; place < unfit; ++place) {
      const int query = *place % kPanel;
      if (query < queries.count) exact.push_back({chunk.first + *place / kPanel, query, 0});
    }
  }

  bool list_large_logits() {
    S floors[kPanel];
    for (int i = 0; i < pitch; ++i) {
      const S size = i < queries.count && std::isfinite(peaks_[i]) ? std::abs(peaks_[i]) : 0;
      if (size > kHugeLogit) return false;
      floors[i] = size > kLargeLogit ? peaks_[i] - kCounting : INFINITY;
    }
    list_above(floors, -INFINITY);
    return true;
  }

  // Lists the entries of the strip that lie above their query's floor, and puts `rest` there.
  __attribute__((noinline)) void list_above(const S* floors, S rest) {
    for (int first = 0; first < queries.count; first += lanes) {
      const V floor = load<S>(floors + first);
      if (all_lanes(floor == S(INFINITY))) continue;
      for (const Span chunk : chunks) {
        for (int64_t j = chunk.first; j < chunk.end; ++j) {
          S* const entries = weights_ + j * pitch + first;
          for (unsigned bits = lane_bits(load<S>(entries) > floor); bits; bits &= bits - 1) {
            const int lane = std::countr_zero(bits);
            exact.push_back({j, first + lane, std::exchange(entries[lane], rest)});
          }
        }
      }
    }
  }

  __attribute__((noinline)) PairProducts<W> products_of(const ExactPair* pairs, int count) const {
    PairBatch batch;
    Block<S> points;
    BlockTerms<S> terms;
    for (int i = 0; i < kLanes<double>; ++i) {
      const ExactPair& pair = pairs[smaller(i, count - 1)];
      batch.row[i] = i, batch.column[i] = pair.query;
      points.row[i] = keys.row(pair.key), terms.exact_norm2[i] = keys.norm2[pair.key];
    }
    return batch_products<true>(batch, points, terms, queries);
  }

  // Gives the exact pairs from `first` their logits.
  void measure_exact(Span rows, size_t first) {
    for_exact(first, [&](ExactPair* pairs, int count, const PairProducts<W>& products) {
      const W cost = exact_cost<0>(costs->score, products, costs->k).value;
      for (int i = 0; i < count; ++i) {
        ExactPair& pair = pairs[i];
        pair.weight = mask_.at(rows.first + pair.query, pair.key) - costs->scale * cost[i];
        peaks_[pair.query] = std::max(peaks_[pair.query], S(pair.weight));
      }
    });
  }

  __attribute__((noinline)) void write_weights() {
    // An infinite peak gives no weight to a query that sees no key, nor to the lanes that hold
    // none.
    for (int i = 0; i < pitch; ++i) {
      if (i >= queries.count || peaks_[i] == -INFINITY) peaks_[i] = INFINITY;
    }
    const int64_t stride = pitch;
    for (const Span chunk : chunks) {
      for (int first = 0; first < queries.count; first += lanes) {
        const V peak = load<S>(peaks_ + first);
        S* entries = weights(chunk).data + first;
        V sum{};
        for (int64_t j = 0; j < chunk.size(); j += N, entries += N * stride) {
          const Group weight = softmax_exp(FMGNN_EACH(load<S>(entries + i * stride) - peak));
          FMGNN_UNROLL
          for (int i = 0; i < N; ++i) store(entries + i * stride, weight.part[i]);
          add_parts(sum, weight);
        }
        add_lanes(mass + first, sum);
      }
    }
    for (ExactPair& pair : exact) {
      mass[pair.query] += pair.weight = std::exp(pair.weight - peaks_[pair.query]);
    }
  }

  const Call& call_;
  Rows all_queries_;
  HeadMask<S> mask_;
  Buffer<S> weights_, rises_;
  Buffer<int32_t> unfit_;  // of one tile, as key · kPanel + query
  S peaks_[kPanel];
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention
