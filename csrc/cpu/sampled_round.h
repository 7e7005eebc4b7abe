// The sampled loss's backward pass works in rounds of anchors. A round first finds two coefficients
// for each candidate and factor. Then each thread adds them to the rows that it owns, in the order
// of the candidates, so the gradient's bits do not depend on the number of threads.
#pragma once

#include "cpu/sampled_scores.h"

namespace fmgnn::FMGNN_TARGET::sampled {

inline constexpr int kOwnedRunBits = 6;  // runs of 64 rows, so that few cache lines are shared

// Calls `run(start, count)` for each vector's worth of `width` elements.
template <class Run>
FMGNN_INLINE void for_vectors(int64_t width, Run run) {
  int64_t start = 0;
  for (; start + lanes <= width; start += lanes) run(start, lanes);
  if (start < width) run(start, width - start);
}

template <class E>
FMGNN_INLINE const E* row_of(const Rows& x, int64_t row) {
  return static_cast<const E*>(x.data) + row * x.stride;
}

// That is all of a narrow row. Along a wide one the processor's own prefetcher takes over.
template <class E>
FMGNN_INLINE void prefetch_ends(const E* row, int64_t size) {
  __builtin_prefetch(row), __builtin_prefetch(row + size - 1);
}

// What a round's first half leaves for its second. A candidate c of the anchor a adds
// `of_difference (c - a) + of_self c` to its own gradient, in each factor.
struct Round {
  int64_t anchors, padded_candidates, row_size;
  Buffer<int64_t> candidates;             // [anchors][padded_candidates]
  Buffer<double> of_difference, of_self;  // [anchors][factors][padded_candidates]
  Buffer<double> anchor_gradients;        // [anchors][factors * width]

  Round(const SampledLossCall& call, int64_t anchors)
      : anchors(anchors),
        padded_candidates(padded<double>(call.positives_each + call.negatives_each)),
        row_size(call.factors * call.width),
        candidates(anchors * padded_candidates),
        of_difference(anchors * call.factors * padded_candidates),
        of_self(anchors * call.factors * padded_candidates),
        anchor_gradients(anchors * row_size) {}
};

// A partial vector is added lane by lane, since AVX2 has no quick masked store.
FMGNN_INLINE void add_first(double* to, V term, int64_t count) {
  if (count == lanes) return add_to(to, term);
  if constexpr (lanes > 4) return store(to, load<double>(to, count) + term, count);
  FMGNN_UNROLL
  for (int lane = 0; lane < lanes - 1; ++lane) {
    if (lane < count) to[lane] += term[lane];
  }
}

// Adds a round's first `anchors` anchors and their candidates to the rows of `sums` that this owner
// has.
template <class E>
void add_owned(const SampledLossCall& call, const Round& round, const int64_t* anchor_rows,
               int64_t anchors, int64_t owner, int64_t owners, double* sums) {
  const int64_t size = round.padded_candidates, width = call.width, row_size = round.row_size;
  const auto owns = [=](int64_t row) { return (row >> kOwnedRunBits & (owners - 1)) == owner; };
  // The places of an anchor's owned candidates, and those of the next anchor, whose rows are on
  // their way from memory meanwhile.
  Buffer<int64_t> lists(2 * size);
  const auto list_owned = [&](int64_t slot) {
    int64_t count = 0, *const places = lists + slot % 2 * size;
    for (int64_t i = 0; slot < anchors && i < size; ++i) {  // a branch could not be predicted
      const int64_t row = round.candidates[slot * size + i];
      places[count] = i;
      count += owns(row) & (row != anchor_rows[slot]);
    }
    for (int64_t n = 0; n < count; ++n) {
      const int64_t row = round.candidates[slot * size + places[n]];
      prefetch_ends(sums + row * row_size, row_size);
      prefetch_ends(row_of<E>(call.x, row), row_size);
    }
    return count;
  };

  for (int64_t slot = 0, next_count = list_owned(0); slot < anchors; ++slot) {
    const int64_t count = std::exchange(next_count, list_owned(slot + 1));
    const int64_t anchor = anchor_rows[slot], *const places = lists + slot % 2 * size;
    for (int64_t factor = 0; factor < call.factors; ++factor) {
      const int64_t first = factor * width, entry = (slot * call.factors + factor) * size;
      const E* const x = row_of<E>(call.x, anchor) + first;
      for (int64_t n = 0; n < count; ++n) {
        const int64_t i = places[n], row = round.candidates[slot * size + i];
        const double of_difference = round.of_difference[entry + i];
        const double of_self = round.of_self[entry + i];
        const E* const y = row_of<E>(call.x, row) + first;
        double* const to = sums + row * row_size + first;
        for_vectors(width, [&](int64_t c, int64_t filled) __attribute__((always_inline)) {
          const V a = load<double>(x + c, filled), b = load<double>(y + c, filled);
          add_first(to + c, of_difference * (b - a) + of_self * b, filled);
        });
      }
    }
    if (!owns(anchor)) continue;
    for_vectors(row_size, [&](int64_t c, int64_t filled) {
      const V term = load<double>(round.anchor_gradients + slot * row_size + c, filled);
      add_first(sums + anchor * row_size + c, term, filled);
    });
  }
}

}  // namespace fmgnn::FMGNN_TARGET::sampled
