// A loss over the distances from each anchor to its candidates: its positives, then its negatives.
// All of it is done in double, with a candidate in each lane.
//
// Backward works in rounds of anchors. A round first finds two coefficients for each candidate and
// factor. Then each thread adds them to the rows that it owns, in the order of the candidates, so
// the gradient's bits do not depend on the number of threads.
#include <algorithm>
#include <bit>
#include <vector>

#include "cpu/parallel.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<double>;
constexpr int lanes = kLanes<double>;
constexpr int64_t kRoundEntries = 1
                                  << 16;  // candidates times factors, whose coefficients fit in L2
constexpr int64_t kMaxOwners = 16;        // every owner looks at all candidates
constexpr int kOwnedRunBits = 6;          // runs of 64 rows, so that few cache lines are shared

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

// One anchor at a time: `measure`, and then `write_losses` or `write_coefficients`.
class AnchorLoss {
 public:
  explicit AnchorLoss(const SampledLossCall& call)
      : call_(call),
        scale_(call.k[call.factors]),
        margin_(call.k[call.factors + 1]),
        size_(padded<double>(call.positives_each + call.negatives_each)),
        blocks_(size_ / lanes),
        candidates_(size_),
        factor_lengths_(call.factors * size_),
        lengths_(size_),
        positive_scores_(size_),
        negative_scores_(size_),
        losses_(size_),
        d_losses_(size_),
        d_scores_(size_) {}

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
      // An infinite score of the right sign takes no part in either loss.
      const auto counts = load_first<Bits<V>>(candidates_ + at, lanes) != anchor_;
      const auto is_positive = lane_numbers<double>() < double(positives - at);
      const V score = scale_ * length, infinity = splat<V>(INFINITY);
      store(positive_scores_ + at, select(counts & is_positive, score + margin_, -infinity));
      store(negative_scores_ + at, select(counts & ~is_positive, score, infinity));
    }
  }

  void write_losses() {
    call_.loss == Loss::softmax ? softmax<false>() : hinge<false>();
    write_row<double>(call_.out, index_, 0, call_.positives_each, losses_);
  }

  // `d_k` gains the gradients of the curvatures, the scale and the margin, unless it is null.
  void write_coefficients(const Round& round, int64_t slot, V* d_k) {
    read_row<double>(call_.grad, index_, 0, call_.positives_each, d_losses_);
    call_.loss == Loss::softmax ? softmax<true>() : hinge<true>();
    std::copy_n(+candidates_, size_, round.candidates + slot * size_);
    for (int64_t factor = 0; factor < call_.factors; ++factor) {
      const int64_t first = (slot * call_.factors + factor) * size_;
      double *const of_difference = round.of_difference + first, *const of_self =
                                                                     round.of_self + first;
      const double of_anchor = d_k ? factor_back<true>(factor, of_difference, of_self, d_k)
                                   : factor_back<false>(factor, of_difference, of_self, d_k);
      double* const to = round.anchor_gradients + slot * round.row_size + factor * call_.width;
      with_element(call_.x.dtype, [&]<class E>() {
        write_anchor_gradient<E>(factor, of_difference, of_anchor, to);
      });
    }
    for (int64_t at = 0; d_k && at < size_; at += lanes) {
      const V d_score = load<double>(d_scores_ + at);
      d_k[call_.factors] += d_score * load<double>(lengths_ + at);
      d_k[call_.factors + 1] +=
          select(lane_numbers<double>() < double(call_.positives_each - at), d_score, V{});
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

  // log(1 + Σ_n exp(s_p - s_n)) = softplus(s_p - least + log Σ_n exp(least - s_n))
  template <bool Backward>
  void softmax() {
    const int64_t first_negative = call_.positives_each / lanes * lanes;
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
    for (int64_t at = 0; at < call_.positives_each; at += lanes) {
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
    for (int64_t p = 0; p < call_.positives_each; ++p) {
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

  // Returns the multiple of the anchor that its own norm adds to its gradient.
  template <bool WithK>
  double factor_back(int64_t factor, double* of_difference, double* of_self, V* d_k) const {
    V d_xx{};
    for (int64_t at = 0; at < size_; at += lanes) {
      V d_length = scale_ * load<double>(d_scores_ + at);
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
  Buffer<double> factor_lengths_, lengths_, positive_scores_, negative_scores_;
  Buffer<double> losses_, d_losses_, d_scores_;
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

// The anchors `first` to `first + count`, in tasks. Calls `finish(loss, task, place among them)`.
template <class Finish>
void measure_anchors(const SampledLossCall& call, int threads, int64_t first, const Split& split,
                     Finish finish) {
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    AnchorLoss loss(call);
    for (int64_t task; queue.next(task);) {
      const int64_t end = smaller(split.rows, (task + 1) * split.rows_per_task);
      for (int64_t place = task * split.rows_per_task; place < end; ++place) {
        loss.measure(first + place);
        finish(loss, task, place);
      }
    }
  });
}

int64_t entries_each(const SampledLossCall& call) {
  return call.factors * (call.positives_each + call.negatives_each);
}

Split split_anchors(const SampledLossCall& call, int64_t count) {
  return Split(count, entries_each(call) * (call.width + 16));
}

// `sums` is [rows][factors * width] and zero at first, or null if only k needs a gradient.
void backward(const SampledLossCall& call, int threads, double* sums) {
  const Round round(call, smaller(call.count, ceil_div(kRoundEntries, entries_each(call))));
  const int64_t scalars = call.factors + 2;
  const int64_t owners = std::bit_floor(uint64_t(smaller(larger(threads, 1), kMaxOwners)));
  Buffer<V> d_k(call.grad_k ? kMaxTasks * scalars : 0);

  for (int64_t first = 0; first < call.count; first += round.anchors) {
    const Split split = split_anchors(call, smaller(round.anchors, call.count - first));
    measure_anchors(call, threads, first, split, [&](AnchorLoss& loss, int64_t task, int64_t slot) {
      loss.write_coefficients(round, slot, call.grad_k ? d_k + task * scalars : nullptr);
    });
    if (!sums) continue;
    const int64_t parts = split.tasks > 1 ? owners : 1;
    in_parallel(threads, parts, [&](TaskQueue& queue) {
      for (int64_t owner; queue.next(owner);) {
        with_element(call.x.dtype, [&]<class E>() {
          add_owned<E>(call, round, call.anchors + first, split.rows, owner, parts, sums);
        });
      }
    });
  }
  for (int64_t i = 0; call.grad_k && i < scalars; ++i) {
    V total{};
    for (int64_t task = 0; task < kMaxTasks; ++task) total += d_k[task * scalars + i];
    call.grad_k[i] = lane_sum(total);
  }
}

}  // namespace

void sampled_loss(const SampledLossCall& call, int threads) {
  if (!call.grad.data) {
    return measure_anchors(call, threads, 0, split_anchors(call, call.count),
                           [](AnchorLoss& loss, int64_t, int64_t) { loss.write_losses(); });
  }
  const int64_t row_size = call.factors * call.width;
  if (!call.grad_x.data || call.grad_x.dtype == DType::float64) {
    double* const sums = static_cast<double*>(call.grad_x.data);
    if (sums) std::fill_n(sums, call.rows * row_size, 0.0);
    return backward(call, threads, sums);
  }
  Buffer<double> sums(call.rows * row_size + lanes);  // write_row reads whole vectors
  backward(call, threads, sums);
  for (int64_t row = 0; row < call.rows; ++row) {
    write_row<double>(call.grad_x, row, 0, row_size, sums + row * row_size);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
