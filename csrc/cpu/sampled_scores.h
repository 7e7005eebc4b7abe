// The sampled loss of one anchor as a function of its candidates' scores, and its derivative.
#pragma once

#include "cpu/stage.h"
#include "generated/calls/sampled_loss.h"
#include "math/elementary.h"

namespace fmgnn::FMGNN_TARGET::sampled {

using V = Vec<double>;
inline constexpr int lanes = kLanes<double>;

// The positives come first, and `size` is a whole number of vectors.
class Scores {
 public:
  Scores(const SampledLossCall& call, int64_t size)
      : call_(call),
        positives_(call.positives_each),
        size_(size),
        positive_scores_(size),
        negative_scores_(size),
        losses_(size),
        d_losses_(size),
        d_scores_(size) {}

  FMGNN_INLINE auto is_positive(int64_t at) const {
    return lane_numbers<double>() < double(positives_ - at);
  }

  // A candidate that does not count gets an infinite score, of the sign that keeps it out of either
  // loss.
  FMGNN_INLINE void set(int64_t at, V score, double margin, Bits<V> counts) {
    const V infinity = splat<V>(INFINITY);
    store(positive_scores_ + at, select(counts & is_positive(at), score + margin, -infinity));
    store(negative_scores_ + at, select(counts & ~is_positive(at), score, infinity));
  }

  void write_losses(int64_t index) {
    call_.loss == Loss::softmax ? softmax<false>() : hinge<false>();
    write_row<double>(call_.out, index, 0, positives_, losses_);
  }

  void find_gradients(int64_t index) {
    read_row<double>(call_.grad, index, 0, positives_, d_losses_);
    call_.loss == Loss::softmax ? softmax<true>() : hinge<true>();
  }

  FMGNN_INLINE V gradient(int64_t at) const { return load<double>(d_scores_ + at); }

 private:
  // log(1 + Σ_n exp(s_p - s_n)) = softplus(s_p - least + log Σ_n exp(least - s_n))
  template <bool Backward>
  void softmax() {
    const int64_t first_negative = positives_ / lanes * lanes;
    V minima = splat<V>(INFINITY), sums{};
    for (int64_t at = first_negative; at < size_; at += lanes) {
      const V score = load<double>(negative_scores_ + at);
      minima = select(score < minima, score, minima);
    }
    double least = 1e300;  // if there is no negative, this makes every loss 0
    for (int lane = 0; lane < lanes; ++lane) least = minima[lane] < least ? minima[lane] : least;
    for (int64_t at = 0; at < size_; at += lanes) {
      const V weight =
          at < first_negative ? V{} : exp_nonpositive(least - load<double>(negative_scores_ + at));
      store(d_scores_ + at, weight);
      sums += weight;
    }
    const double sum = at_least(lane_sum(sums), 1), shift = log_one_plus(sum - 1) - least;
    V d_shift{};
    for (int64_t at = 0; at < positives_; at += lanes) {
      const V score = load<double>(positive_scores_ + at);
      const V logit = select(score == -INFINITY, score, score + shift);
      const V small = exp_nonpositive(-magnitude(logit));
      if constexpr (Backward) {
        const V sigmoid = select(logit < 0, small, splat<V>(1)) / (1 + small);
        const V d_score = select(logit == -INFINITY, V{}, sigmoid * load<double>(d_losses_ + at));
        store(losses_ + at, d_score);
        d_shift += d_score;
      } else {
        store(losses_ + at, at_least(logit, 0) + log_one_plus(small));
      }
    }
    const double of_weight = -lane_sum(d_shift) / sum;
    for (int64_t at = 0; Backward && at < size_; at += lanes) {
      store(d_scores_ + at, of_weight * load<double>(d_scores_ + at) + load<double>(losses_ + at));
    }
  }

  // Σ_n max(0, s_p - s_n)
  template <bool Backward>
  void hinge() {
    if (Backward) d_scores_.clear();
    for (int64_t p = 0; p < positives_; ++p) {
      V sum{};
      for (int64_t at = p / lanes * lanes; at < size_; at += lanes) {
        const V negative = load<double>(negative_scores_ + at);
        const V excess = select(negative == INFINITY, V{}, positive_scores_[p] - negative);
        const V term =
            Backward ? select(excess > 0, splat<V>(d_losses_[p]), V{}) : at_least(excess, 0);
        if (Backward) add_to(d_scores_ + at, -term);
        sum += term;
      }
      (Backward ? d_scores_ : losses_)[p] = lane_sum(sum);
    }
  }

  const SampledLossCall& call_;
  int64_t positives_, size_;
  Buffer<double> positive_scores_, negative_scores_, losses_, d_losses_, d_scores_;
};

}  // namespace fmgnn::FMGNN_TARGET::sampled
