// The queries of an op on entities, as its tiles take them. They are sorted by curvature, since a
// run of queries with one k shares all that depends only on k and on an entity.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/entity_pairs.h"
#include "cpu/pair_sweep.h"

namespace fmgnn::FMGNN_TARGET {

// With λ = 1/(1 + k‖q‖²) and the entity's terms from entity_tile.h,
//
//     sin_k(d/2)² = (own + across · sin2) + sine · <-2λq, v>
template <class S>
struct QueryTerms {
  double k, lambda, norm2;
  Metric<S> metric;
  S own, across;   // λ‖q‖² and λ(1 - k‖q‖²)
  S least_margin;  // that a pair needs to fit; infinite if none of this query's does
};

// A query's *place* is its position in the sorted order. Spans of them have `order` as their index.
template <class S>
class Queries {
 public:
  int64_t count, width, pitch;
  std::vector<int64_t> order;  // the row at each place
  Buffer<S> points, scaled;    // q and -2λq
  Buffer<QueryTerms<S>> terms;
  // The least share of the sum in brackets above that a pair's sin2 may be.
  S closest;

  Queries(const PairInputs& inputs, int64_t rows, int threads)
      : count(rows),
        width(inputs.width),
        pitch(padded<S>(width)),
        order(sorted_by(inputs.k, rows)),
        points(rows * pitch),
        scaled(rows * pitch),
        terms(rows),
        // A tile in double has digits to spare if its results are rounded to float.
        closest(kIsDouble<S> && inputs.x.dtype != DType::float64 ? 0x1p-24 : 1.0 / 16) {
    const Split split(rows, width + 16);
    in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
      for (int64_t task; queue.next(task);) {
        const Span places = all().part(task, split.rows_per_task);
        for (int64_t place = places.first; place < places.end; ++place) prepare(inputs, place);
      }
    });
  }

  Span all() const { return {0, count, order.data()}; }

  // The pairs of the query at `place(i)` and the row `entity(i)`, for each i below `pairs`.
  template <class Place, class Entity>
  FMGNN_INLINE EntityPairs<S> paired(int pairs, Place place, Entity entity) const {
    EntityPairs<S> found{pairs, width};
    for (int lane = 0; lane < found.lanes; ++lane) {
      const int i = lane < pairs ? lane : 0;
      found.query[lane] = points + place(i) * pitch, found.entity[lane] = entity(i);
      found.k[lane] = terms[place(i)].k;
    }
    return found;
  }

 private:
  // By the bits, which gives a NaN a place too.
  static std::vector<int64_t> sorted_by(const double* k, int64_t rows) {
    std::vector<std::pair<uint64_t, int64_t>> keys(rows);
    for (int64_t row = 0; row < rows; ++row) keys[row] = {bit_cast<uint64_t>(k[row]), row};
    if (!std::is_sorted(keys.begin(), keys.end())) std::sort(keys.begin(), keys.end());
    std::vector<int64_t> order(rows);
    for (int64_t place = 0; place < rows; ++place) order[place] = keys[place].second;
    return order;
  }

  void prepare(const PairInputs& inputs, int64_t place) {
    S* const point = points + place * pitch;
    read_row(inputs.x, order[place], 0, width, point);
    const double k = inputs.k[order[place]], norm2 = pair_products(point, point, pitch).xx;
    const double z = k * norm2, lambda = 1 / (1 + z);
    QueryTerms<S>& of_query = terms[place] = {k, 0, 0, Metric<S>(k, false), 0, 0, INFINITY};
    // Far out on the sphere the two parts of the gradient cancel. The rest is out of range.
    if (!(z < 16 && z > 1e-9 - 1 && norm2 < 1e20)) return;
    of_query.lambda = lambda, of_query.norm2 = norm2;
    of_query.own = lambda * norm2, of_query.across = lambda * (1 - z);
    // Past the sphere's equator the sum in brackets cancels too, by no more than `own`.
    of_query.least_margin = 1e-30 + (z > 1 ? 2 * closest * of_query.own : 0);
    for (int64_t c = 0; c < pitch; c += kLanes<double>) {
      store(scaled + place * pitch + c, -2 * lambda * load<double>(point + c));
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
