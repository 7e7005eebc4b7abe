// The few pairs of a tile that are measured again in double. They are gathered into batches with
// one pair in each lane, so that the formula runs on whole vectors wherever they lie.
#pragma once

#include "cpu/landmarks.h"

namespace fmgnn::FMGNN_TARGET {

// The lanes past `count` name some earlier pair, so they are safe to read.
struct PairBatch {
  int count = 0;
  int row[kLanes<double>] = {};
  int64_t column[kLanes<double>] = {};
};

FMGNN_INLINE unsigned first_rows(int count) { return (1u << count) - 1; }

// Calls `run(batch)` on the pairs whose lanes are set in the masks `is_chosen(row, block)`, where a
// block is `lanes` columns. `rows` has a bit for each row to look at.
template <class IsChosen, class Run>
FMGNN_INLINE void for_chosen(unsigned rows, int64_t columns, int lanes, IsChosen is_chosen,
                             Run run) {
  PairBatch batch;
  for (; rows; rows &= rows - 1) {
    const int r = __builtin_ctz(rows);
    for (int64_t block = 0; block * lanes < columns; ++block) {
      for (unsigned bits = lane_bits(is_chosen(r, block)); bits; bits &= bits - 1) {
        const int64_t column = block * lanes + __builtin_ctz(bits);
        if (column >= columns) break;
        batch.row[batch.count] = r, batch.column[batch.count] = column;
        if (++batch.count == kLanes<double>) run(batch), batch.count = 0;
      }
    }
  }
  if (batch.count) run(batch);
}

// <x, y> is summed in the order of the norms, so that for equal points all three are equal.
template <bool HasExactNorms, class S>
FMGNN_INLINE PairProducts<Vec<double>> batch_products(const PairBatch& pairs, const Block<S>& x,
                                                      const BlockTerms<S>& x_terms,
                                                      const Landmarks<S>& y) {
  using W = Vec<double>;
  constexpr int n = kLanes<double>;
  W xx, yy, xy[n] = {}, difference2[n] = {}, squares[n] = {};
  const S *points[n], *landmarks[n];
  FMGNN_UNROLL
  for (int i = 0; i < n; ++i) {
    const uint64_t j = pairs.column[i];
    points[i] = x.row[pairs.row[i]], landmarks[i] = y.rows + j * y.pitch;
    xx[i] = x_terms.exact_norm2[pairs.row[i]];
    if (HasExactNorms) yy[i] = y.terms[j / kLanes<S>].exact_norm2[j % kLanes<S>];
  }
  for (int64_t c = 0; c < y.width; c += n) {
    FMGNN_UNROLL
    for (int i = 0; i < n; ++i) {
      const W a = load<double>(points[i] + c), b = load<double>(landmarks[i] + c);
      xy[i] += a * b, difference2[i] += (a - b) * (a - b), squares[i] += b * b;
    }
  }
  return {xx, lane_sums(xy), HasExactNorms ? yy : lane_sums(squares), lane_sums(difference2)};
}

// Of one pair.
template <class S>
PairProducts<double> pair_products(const S* x, const S* y, int64_t pitch) {
  Vec<double> xx{}, xy{}, yy{}, difference2{};
  for (int64_t c = 0; c < pitch; c += kLanes<double>) {
    const Vec<double> a = load<double>(x + c), b = load<double>(y + c);
    xx += a * a, xy += a * b, yy += b * b, difference2 += (a - b) * (a - b);
  }
  return {lane_sum(xx), lane_sum(xy), lane_sum(yy), lane_sum(difference2)};
}

}  // namespace fmgnn::FMGNN_TARGET
