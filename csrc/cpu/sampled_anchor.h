// The distances from one anchor of the sampled loss to its candidates, and the way back.
#pragma once

#include <algorithm>
#include <vector>

#include "cpu/sampled_round.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET::sampled {

// Where a task sums the gradients that all anchors share. Those that are not wanted are null, the
// last two together.
struct SharedGradients {
  V *k, *scale, *margin;
};

// One anchor at a time: `measure`, and then `write_losses` or `write_coefficients`.
class AnchorLoss {
 public:
  explicit AnchorLoss(const SampledLossCall& call)
      : call_(call),
        scale_(*call.scale),
        margin_(*call.margin),
        size_(padded<double>(call.positives_each + call.negatives_each)),
        blocks_(size_ / lanes),
        candidates_(size_),
        factor_lengths_(call.factors * size_),
        lengths_(size_),
        scores_(call, size_) {}

  void measure(int64_t index) {
    index_ = index, anchor_ = call_.anchors[index];
    const int64_t positives = call_.positives_each, negatives = call_.negatives_each;
    std::copy_n(call_.positives + index * positives, positives, +candidates_);
    std::copy_n(call_.negatives + index * negatives, negatives, candidates_ + positives);
    std::fill(candidates_ + positives + negatives, candidates_ + size_, anchor_);
    geodesics_.clear();
    with_element(call_.x.dtype, [&]<class E>() {
      if (index + 1 < call_.count) prefetch_candidates<E>(index + 1);
      for (int64_t factor = 0; factor < call_.factors; ++factor) {
        call_.k[factor] > 0 ? multiply<E, true>(factor) : multiply<E, false>(factor);
      }
    });
    for (int64_t at = 0; at < size_; at += lanes) {
      V sum{};
      for (int64_t factor = 0; factor < call_.factors; ++factor) {
        const V length = geodesics_[factor * blocks_ + at / lanes].value();
        store(factor_lengths_ + factor * size_ + at, length);
        sum += length * length;
      }
      const V length = call_.squared ? sum : call_.factors > 1 ? root(sum) : factor_length(0, at);
      store(lengths_ + at, length);
      scores_.set(at, scale_ * length, margin_,
                  load_first<Bits<V>>(candidates_ + at, lanes) != anchor_);
    }
  }

  void write_losses() { scores_.write_losses(index_); }

  void write_coefficients(const Round& round, int64_t slot, const SharedGradients& shared) {
    V* const d_k = shared.k;
    scores_.find_gradients(index_);
    std::copy_n(+candidates_, size_, round.candidates + slot * size_);
    for (int64_t factor = 0; factor < call_.factors; ++factor) {
      const int64_t first = (slot * call_.factors + factor) * size_;
      double* const of_difference = round.of_difference + first;
      double* const of_self = round.of_self + first;
      const double of_anchor = d_k ? factor_back<true>(factor, of_difference, of_self, d_k)
                                   : factor_back<false>(factor, of_difference, of_self, d_k);
      double* const to = round.anchor_gradients + slot * round.row_size + factor * call_.width;
      with_element(call_.x.dtype, [&]<class E>() {
        write_anchor_gradient<E>(factor, of_difference, of_anchor, to);
      });
    }
    for (int64_t at = 0; shared.scale && at < size_; at += lanes) {
      const V d_score = scores_.gradient(at);
      *shared.scale += d_score * load<double>(lengths_ + at);
      *shared.margin += select(scores_.is_positive(at), d_score, V{});
    }
  }

 private:
  template <class E>
  FMGNN_INLINE void prefetch_candidates(int64_t index) const {
    const auto fetch = [&](const int64_t* rows, int64_t count) {
      for (int64_t i = index * count; i < (index + 1) * count; ++i) {
        prefetch_ends(row_of<E>(call_.x, rows[i]), call_.factors * call_.width);
      }
    };
    fetch(call_.anchors, 1);
    fetch(call_.positives, call_.positives_each), fetch(call_.negatives, call_.negatives_each);
  }

  // Only a sphere's distance needs <x, y>.
  template <class E, bool Sphere>
  __attribute__((flatten)) void multiply(int64_t factor) {
    const int64_t width = call_.width, first = factor * width;
    const double k = call_.k[factor];
    const Metric<double> metric(k + (k - k), false);  // an infinite k becomes NaN
    const E* const x = row_of<E>(call_.x, anchor_) + first;
    V squares{};
    for_vectors(width, [&](int64_t c, int64_t count) {
      const V a = load<double>(x + c, count);
      squares += a * a;
    });
    const V xx = splat<V>(lane_sum(squares));
    for (int64_t block = 0; block < blocks_; ++block) {
      V xy[lanes] = {}, yy[lanes] = {}, difference2[lanes] = {};
      for_vectors(width, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
        const V a = load<double>(x + c, count);
        FMGNN_UNROLL
        for (int r = 0; r < lanes; ++r) {
          const E* const y = row_of<E>(call_.x, candidates_[block * lanes + r]) + first;
          const V b = load<double>(y + c, count);
          yy[r] += b * b, difference2[r] += (a - b) * (a - b);
          if (Sphere) xy[r] += a * b;
        }
      });
      const V inner = Sphere ? lane_sums(xy) : V{};
      geodesics_.emplace_back(PairProducts<V>{xx, inner, lane_sums(yy), lane_sums(difference2)},
                              metric);
    }
  }

  FMGNN_INLINE V factor_length(int64_t factor, int64_t at) const {
    return load<double>(factor_lengths_ + factor * size_ + at);
  }

  // Returns the multiple of the anchor that its own norm adds to its gradient.
  template <bool WithK>
  double factor_back(int64_t factor, double* of_difference, double* of_self, V* d_k) const {
    V d_xx{};
    for (int64_t at = 0; at < size_; at += lanes) {
      V d_length = scale_ * scores_.gradient(at);
      if (call_.squared) {
        d_length *= 2 * factor_length(factor, at);
      } else if (call_.factors > 1) {
        const V length = load<double>(lengths_ + at);
        d_length *= select(length == 0, V{}, factor_length(factor, at) / length);
      }
      const auto d = geodesics_[factor * blocks_ + at / lanes].back(d_length);
      store(of_difference + at, 2 * d.difference2);
      store(of_self + at, 2 * d.yy);
      d_xx += d.xx;
      if (WithK) d_k[factor] += d.k;
    }
    return 2 * lane_sum(d_xx);
  }

  template <class E>
  void write_anchor_gradient(int64_t factor, const double* of_difference, double of_anchor,
                             double* to) const {
    const int64_t first = factor * call_.width;
    for_vectors(call_.width, [&](int64_t c, int64_t count) __attribute__((always_inline)) {
      const V a = load<double>(row_of<E>(call_.x, anchor_) + first + c, count);
      V sums[2] = {of_anchor * a, V{}};  // two chains, for the latency of an addition
      for (int64_t i = 0; i < size_; i += 2) {
        FMGNN_UNROLL
        for (int chain = 0; chain < 2; ++chain) {
          const E* const y = row_of<E>(call_.x, candidates_[i + chain]) + first;
          sums[chain] += of_difference[i + chain] * (a - load<double>(y + c, count));
        }
      }
      store(to + c, sums[0] + sums[1], count);
    });
  }

  const SampledLossCall& call_;
  double scale_, margin_;
  int64_t size_, blocks_, index_ = 0, anchor_ = 0;
  Buffer<int64_t> candidates_;          // the padding names the anchor, so it is ignored
  std::vector<Distance<V>> geodesics_;  // [factors][blocks]
  Buffer<double> factor_lengths_, lengths_;
  Scores scores_;
};

}  // namespace fmgnn::FMGNN_TARGET::sampled
