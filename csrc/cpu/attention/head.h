// One head's operands, as a tile in S reads them.
#pragma once

#include <optional>

#include "cpu/pair_sweep.h"
#include "generated/calls/lorentz_space_attention.h"
#include "math/lorentz_attention.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {

using Call = LorentzSpaceAttentionCall;

inline constexpr int64_t kChunk = 64;  // keys in a tile, which then fits the L1 cache
inline constexpr int kGroup = 4;       // keys that go through a formula side by side

// A row of the op's operands is a whole head. This gives the rows within one.
inline Rows rows_of_head(const Rows& all, int64_t head, int64_t width) {
  if (!all.data) return {};
  char* const first = static_cast<char*>(all.data) + head * all.stride * element_size(all.dtype);
  return {first, all.dtype, width};
}

// The keys or the values of a head, and the numbers that follow from each one's norm.
template <class S>
class HeadPoints {
  static constexpr int lanes = kLanes<S>;

 public:
  const int64_t count, width, pitch;
  S* rows = nullptr;
  Buffer<double> norm2;
  Buffer<S> rise, cosh, half_secant;  // the last is 1/(2 cosh), the rise's slope in ‖x‖²
  double largest_cosh = 1;

  HeadPoints(const Rows& all, int64_t count, int64_t width)
      : count(count),
        width(width),
        pitch(padded<S>(width)),
        norm2(padded<float>(count)),
        rise(padded<float>(count)),
        cosh(padded<float>(count)),
        half_secant(padded<float>(count)),
        all_(all),
        is_in_place_(element_size(all.dtype) == sizeof(S) && pitch == width),
        copy_(is_in_place_ ? 0 : count * pitch) {}

  S* row(int64_t j) const { return rows + j * pitch; }

  void read(int64_t head, double k) {
    const Rows from = rows_of_head(all_, head, width);
    rows = is_in_place_ ? static_cast<S*>(from.data) : copy_;
    for (int64_t j = 0; !is_in_place_ && j < count; ++j) read_row(from, j, 0, width, row(j));
    const Geodesic<S> geodesic(&k);
    Vec<double> largest = splat<Vec<double>>(1);
    for (int64_t j = 0; j < count; j += lanes) {
      BlockTerms<S> terms;
      terms.measure(Block<S>::strided(row(j), pitch, smaller(lanes, count - j)), width, geodesic);
      store(rise + j, load<S>(terms.term));
      store(half_secant + j, load<S>(terms.by_norm2));
      for (int c = 0; c < lanes; c += kLanes<double>) {
        const Vec<double> squares = load<double>(terms.exact_norm2 + c);
        const Vec<double> times = root(1 - k * squares);
        store(norm2 + j + c, squares), store(cosh + j + c, times);
        largest = select(times > largest, times, largest);
      }
    }
    largest_cosh = 1;
    for (int c = 0; c < kLanes<double>; ++c) largest_cosh = std::max(largest_cosh, largest[c]);
  }

 private:
  Rows all_;
  bool is_in_place_;
  Buffer<S> copy_;
};

// Writes <points_j, panel_i> to row j - `chunk.first` of `to`.
template <class S>
void multiply_chunk(const HeadPoints<S>& points, Span chunk, const Landmarks<S>& panel,
                    Matrix<S> to) {
  Prefetcher idle;
  for (int64_t j = 0; j < chunk.size(); j += kLanes<S>) {
    const int count = smaller(kLanes<S>, chunk.size() - j);
    const Block<S> block = Block<S>::strided(points.row(chunk.first + j), points.pitch, count);
    multiply_panel(block, panel, 0, {to.row(j), to.row_stride}, idle);
  }
}

// The costs of a head's pairs that fit, as functions of their rise.
template <class S>
class Costs {
 public:
  using Group = Bundle<Vec<S>, kGroup>;

  const Score score;
  const double k, scale;
  const Geodesic<S> geodesic;
  const RiseFit<S> fits;

  // Adding k - k turns an infinite one into NaN.
  Costs(const Call& call, int64_t head)
      : score(call.score),
        k(call.k[head] + (call.k[head] - call.k[head])),
        scale(call.scale[head]),
        geodesic(&k),
        fits(score, k, scale, element_size(call.query.dtype) < int64_t{sizeof(S)} && kIsDouble<S>),
        arcs_(Metric<float>(k, false)) {}

  FMGNN_INLINE Group at(Group rise) const {
    if (score == Score::minkowski) return rise;
    const Group distance = distance_at(rise);
    return score == Score::distance ? distance : distance * distance;
  }

  struct Slopes {
    Group cost, by_rise, by_k;
  };

  // Without `WithScalars` only `by_rise` is set.
  template <bool WithScalars>
  FMGNN_INLINE Slopes slopes_at(Group rise) const {
    if (score == Score::minkowski) return {rise, Group{} + 1, {}};
    const Metric<S>& metric = geodesic.metric();
    const Group by_sin2 = lorentz_space::arc_of(rise, metric.k).by_sin2_if_fitting(metric);
    if (!WithScalars && score == Score::distance) return {{}, S(0.5) * by_sin2, {}};
    const Group distance = distance_at(rise);
    const Group by_k = WithScalars ? arc_by_k(S(0.5) * rise * by_sin2, distance, metric) : Group{};
    if (score == Score::distance) return {distance, S(0.5) * by_sin2, by_k};
    return {distance * distance, distance * by_sin2, 2 * distance * by_k};
  }

 private:
  FMGNN_INLINE Group distance_at(Group rise) const {
    if constexpr (!kIsDouble<S>) {
      if (__builtin_expect(geodesic.variant(), true)) {
        Group distance;
        arcs_.write(0.5f * rise, distance);
        return distance;
      }
    }
    return geodesic.value_at(rise);
  }

  BallArcs arcs_;
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention
