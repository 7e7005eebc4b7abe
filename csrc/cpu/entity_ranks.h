// The rank of each query's target: 1, plus 1 for each entity that scores higher and 1/2 for each
// other one that ties. The tile counts those that are surely higher, and the rest are compared in
// double. An excluded entity is counted like any other, and then taken away again.
#pragma once

#include "cpu/entity_sweep.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
class EntityRanks {
  using V = Vec<S>;
  using W = Vec<double>;
  static constexpr int lanes = kLanes<S>;

 public:
  EntityRanks(const EntityPass<S>& pass, const int64_t* targets)
      : pass_(pass),
        targets_(targets),
        matched_(pass.target_scores(targets)),
        halves_(pass.column_parts, pass.call.rows) {}

  // `offsets` and `excluded` are a CSR by row, in which adjacent repeats count once.
  void write(const int64_t* offsets, const int64_t* excluded) const {
    pass_.sweep([&](int64_t, int64_t part) { return Higher{{}, *this, halves_.of(part)}; });
    const int64_t listed_each = 1 + offsets[pass_.call.rows] / pass_.call.rows;
    pass_.for_places(2 * listed_each * (pass_.queries.width + 32), [&](Span places) {
      take_away(places, offsets, excluded);
      for (int64_t place = places.first; place < places.end; ++place) {
        double halves;
        halves_.total(place, 1, &halves);
        const double rank = std::isnan(matched_[place]) ? NAN : 1 + halves / 2;
        write_column(pass_.call.out, places.row_at(place), 1, splat<W>(rank));
      }
    });
  }

 private:
  struct Higher : Reduction {
    const EntityRanks& ranks;
    double* halves;

    void take(EntitySweep<S>& sweep, Span rows, Span columns, Prefetcher&) const {
      EntityTile<S>& tile = sweep.tile();
      tile.estimate(sweep.bias());
      S low[lanes], high[lanes];
      unsigned in_doubt = 0;
      for (int r = 0; r < rows.size(); ++r) {
        const S own = ranks.matched_[rows.first + r];
        if (own != own) continue;
        const S least = low[r] = own - tile.doubt_about(own);
        const S most = high[r] = own + tile.doubt_about(own);
        int64_t above = 0, below = 0;
        for (int64_t c = 0, end = tile.padded_columns(); c < end; c += lanes) {
          const V scores = load<S>(tile.row(r) + c);
          above += std::popcount(lane_bits(scores > most));
          below += std::popcount(lane_bits(scores < least));
        }
        halves[rows.first + r] += 2 * above;
        in_doubt |= (above + below < tile.padded_columns()) << r;
      }
      const auto is_near = [&](int r, int64_t block) {
        const V scores = load<S>(tile.row(r) + block * lanes);
        return ~((scores > high[r]) | (scores < low[r]));
      };
      tile.measure(in_doubt, is_near, [&](const PairBatch& batch, W scores) {
        for (int i = 0; i < batch.count; ++i) {
          const int64_t place = rows.first + batch.row[i];
          halves[place] += ranks.halves_of(place, columns.first + batch.column[i], scores[i]);
        }
      });
    }
  };

  // Twice what an entity with this score adds to the rank.
  int halves_of(int64_t place, int64_t entity, double score) const {
    if (entity == targets_[pass_.queries.order[place]]) return 0;
    return (score > matched_[place]) + (score >= matched_[place]);
  }

  void take_away(Span of_queries, const int64_t* offsets, const int64_t* excluded) const {
    Stage<S> table(pass_.call.inputs.y, 1, pass_.queries.width);
    int64_t places[kLanes<double>], entities[kLanes<double>];
    int count = 0;
    const auto flush = [&] {
      const EntitySquare<W> squares = pass_.listed(places, entities, count, table).measure();
      const W scores = pass_.scores_of(squares, entities, count);
      for (int i = 0; i < count; ++i) {
        halves_.of(0)[places[i]] -= halves_of(places[i], entities[i], scores[i]);
      }
      count = 0;
    };
    for (int64_t place = of_queries.first; place < of_queries.end; ++place) {
      const int64_t* const span = offsets + of_queries.row_at(place);
      for (int64_t at = span[0]; at < span[1]; ++at) {
        if (at > span[0] && excluded[at] == excluded[at - 1]) continue;
        places[count] = place, entities[count] = excluded[at];
        if (++count == kLanes<double>) flush();
      }
    }
    if (count) flush();
  }

  const EntityPass<S>& pass_;
  const int64_t* targets_;
  std::vector<double> matched_;  // the targets' scores, by place
  TaskSums<double> halves_;      // for each part of the columns
};

}  // namespace fmgnn::FMGNN_TARGET
