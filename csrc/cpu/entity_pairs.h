// Pairs of a query and an entity, measured in double with one pair in each lane. Every op on
// entities settles its close calls here, so they all agree, and equal entities tie exactly.
#pragma once

#include "cpu/stage.h"
#include "math/entity_distance.h"

namespace fmgnn::FMGNN_TARGET {

// The rows are padded with zeros to whole vectors. Lanes past `count` must be safe to read.
template <class S>
struct EntityPairs {
  using W = Vec<double>;
  static constexpr int lanes = kLanes<double>;

  int count;
  int64_t width;
  const S *query[lanes], *entity[lanes];
  W k;

  __attribute__((noinline)) EntitySquare<W> measure() const {
    W xx[lanes] = {}, xy[lanes] = {}, yy[lanes] = {}, difference2[lanes] = {};
    for (int64_t c = 0; c < width; c += lanes) {
      FMGNN_UNROLL
      for (int i = 0; i < lanes; ++i) {
        const W q = load<double>(query[i] + c), v = load<double>(entity[i] + c);
        xx[i] += q * q, xy[i] += q * v, yy[i] += v * v;
      }
    }
    const W finite_k = k + (k - k), norms2 = lane_sums(yy);
    const Ray<W> ray = Ray<W>::at(finite_k * norms2);
    for (int64_t c = 0; c < width; c += lanes) {
      FMGNN_UNROLL
      for (int i = 0; i < lanes; ++i) {
        const W w = difference(ray, i, c);
        difference2[i] += w * w;
      }
    }
    return {{lane_sums(xx), lane_sums(xy), norms2, lane_sums(difference2)}, ray, finite_k};
  }

  // Adds to those rows of `d_query` and `d_entity` that are not null. Returns the gradients of k.
  __attribute__((noinline)) W add_gradients(const EntitySquare<W>& squares, W d_squares,
                                            S* const* d_query, S* const* d_entity) const {
    const auto d = squares.back(d_squares);
    const W to_query = d.difference * squares.ray.cos, to_entity = d.difference * squares.ray.ratio;
    const auto add = [](S* to, W more) { store(to, load<double>(to) + more); };
    for (int i = 0; i < count; ++i) {
      for (int64_t c = 0; c < width; c += lanes) {
        const W q = load<double>(query[i] + c), v = load<double>(entity[i] + c);
        const W w = difference(squares.ray, i, c);
        if (d_query[i]) add(d_query[i] + c, d.query[i] * q + to_query[i] * w);
        if (d_entity[i]) add(d_entity[i] + c, d.entity[i] * v - to_entity[i] * w);
      }
    }
    return d.k;
  }

 private:
  FMGNN_INLINE W difference(const Ray<W>& ray, int i, int64_t c) const {
    return ray.cos[i] * load<double>(query[i] + c) - ray.ratio[i] * load<double>(entity[i] + c);
  }
};

}  // namespace fmgnn::FMGNN_TARGET
