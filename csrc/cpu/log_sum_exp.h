// The reduction to a log-sum-exp by row and by column, which is the contrastive loss.
//
// With the logits L_ij = -scale · (d(x_i, y_j) + bias_j), pair i has two losses:
//
//     log(1 + Σ_{j ≠ i} exp(L_ij - L_ii))        log(1 + Σ_{j ≠ i} exp(L_ji - L_ii))
//
// The rows of x and of y are cut into as many bands. In round s, task t takes band t of y and band
// t + s of x. So no two tasks of a round add to the same sums, and none needs a copy of them.
#pragma once

#include <optional>
#include <vector>

#include "cpu/pair_sweep.h"
#include "math/elementary.h"

namespace fmgnn::FMGNN_TARGET {

// scale · `exp_nonpositive`, for a softmax's terms. AVX-512 multiplies by a power of two in one
// instruction, and a minimax polynomial for the rest errs by 1e-7.
template <class V, int N>
FMGNN_INLINE Bundle<V, N> softmax_exp(Bundle<V, N> x, Scalar<V> scale = 1) {
#ifdef __AVX512F__
  if constexpr (!kIsDouble<V>) {
    const auto power = x * float(1 / kLn2);
    const auto whole = FMGNN_EACH(V(_mm512_maskz_roundscale_ps(0xffff, power.part[i], 8)));
    const auto f = power - whole;
    auto rest = f * (scale * 0.00132647269f) + scale * 0.00967151266f;
    FMGNN_UNROLL
    for (const float term : {0.0555073374f, 0.240222421f, 0.693146978f, 1.0f}) {
      rest = rest * f + scale * term;
    }
    const auto kept = FMGNN_EACH(_mm512_cmp_ps_mask(x.part[i], splat<V>(-50), _CMP_NLT_UQ));
    return FMGNN_EACH(V(_mm512_maskz_scalef_ps(kept.part[i], rest.part[i], whole.part[i])));
  }
#endif
  return scale * exp_nonpositive(x);
}

// Σ exp(logit) for each lane, as exp(peak) · sum.
template <class V>
struct ExpSum {
  static constexpr int lanes = kLanes<Scalar<V>>;
  V peak, sum;

  static ExpSum empty() { return {splat<V>(-1e30), V{}}; }

  __attribute__((noinline)) void add(const V (&logits)[lanes]) {
    V top = peak;
    for (const V& logit : logits) top = select(logit > top, logit, top);
    V added{};
    for (const V& logit : logits) added += exp_nonpositive(logit - top);
    sum = sum * exp_nonpositive(peak - top) + added, peak = top;
  }

  // Lane r takes row r. The rows are `columns` long, which is a multiple of `Vectors` vectors.
  template <int Vectors>
  __attribute__((noinline)) void add_rows(const Block<Scalar<V>>& logits, int64_t columns) {
    using S = Scalar<V>;
    V parts[lanes], top = peak;
    FMGNN_UNROLL
    for (int r = 0; r < lanes; ++r) parts[r] = load<S>(logits.row[r]);
    for (int64_t c = lanes; c < columns; c += lanes) {
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r) {
        const V some = load<S>(logits.row[r] + c);
        parts[r] = select(parts[r] > some, parts[r], some);
      }
    }
    transpose(parts);
    for (const V& part : parts) top = select(part > top, part, top);
    for (int r = 0; r < logits.count; ++r) {
      const S *const row = logits.row[r], own_top = top[r];
      V added{};
      for (int64_t c = 0; c < columns; c += Vectors * lanes) {
        add_parts(added, softmax_exp(load_bundle<Vectors>(row + c) - own_top));
      }
      parts[r] = added;
    }
    join({top, lane_sums(parts)});
  }

  void join(const ExpSum& other) {
    const V top = select(other.peak > peak, other.peak, peak);
    sum = sum * exp_nonpositive(peak - top) + other.sum * exp_nonpositive(other.peak - top);
    peak = top;
  }

  // log(1 + Σ exp(logit - matched)). The sum is at least 1 unless it is empty.
  V loss(V matched) const {
    const V lead = peak - matched, small = exp_nonpositive(-magnitude(lead));
    return at_least(lead, 0) + log_one_plus(select(lead > 0, sum - 1 + small, sum * small));
  }
};

// A gradient that is summed in S: in its own place if it has that type and no ragged rows.
template <class S>
class GradientSums {
 public:
  GradientSums(const Rows& gradient, int64_t rows, int64_t width)
      : gradient_(gradient),
        width_(width),
        pitch_(padded<S>(width)),
        staged_(gradient.data && (element_size(gradient.dtype) != sizeof(S) || pitch_ != width)),
        buffer_(staged_ ? rows * pitch_ : 0) {}

  // Null if the gradient is not wanted.
  S* row(int64_t r) const {
    return gradient_.data ? (staged_ ? buffer_ : static_cast<S*>(gradient_.data)) + r * pitch_
                          : nullptr;
  }
  Prefetcher::Range range(Span rows) const {
    return {reinterpret_cast<char*>(row(rows.first)), reinterpret_cast<char*>(row(rows.end))};
  }
  void clear(Span rows) const {
    if (gradient_.data) memset(row(rows.first), 0, rows.size() * pitch_ * sizeof(S));
  }
  void flush(int64_t rows) const {
    for (int64_t r = 0; staged_ && r < rows; ++r) write_row<S>(gradient_, r, 0, width_, row(r));
  }

 private:
  Rows gradient_;
  int64_t width_, pitch_;
  bool staged_;
  Buffer<S> buffer_;
};

// `Call` has the fields of a LorentzSpaceContrastiveLossCall.
template <template <class> class Function, class S, class Call>
class ContrastiveLoss {
  using V = Vec<S>;
  using Sweep = PairSweep<Function, S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int64_t kChunk = 128;  // rows of y in a tile; at d = 512 it about fills an L2

 public:
  ContrastiveLoss(const Call& call, const PairInputs& inputs, int threads)
      : call_(call),
        inputs_(inputs),
        threads_(threads),
        pitch_(padded<S>(call.width)),
        padded_rows_(padded<S>(call.rows)),
        scale_(S(*call.scale)),
        matched_(padded_rows_),
        losses_(2 * padded_rows_) {
    // Up to 8 bands are one chunk high. Past that they grow, which spreads the cost of packing.
    const int64_t chunks = ceil_div(call.rows, kChunk);
    band_rows_ = kChunk * smaller(ceil_div(chunks, 8), larger(4, ceil_div(chunks, kMaxTasks)));
    bands_ = ceil_div(call.rows, band_rows_);
    measure_matched();
  }

  void forward() {
    find_losses();
    for (int64_t i = 0; i < call_.rows; ++i) {
      const S both[lanes + 1] = {losses_[i], losses_[padded_rows_ + i]};
      write_row(call_.out, i, 0, 2, both);
    }
  }

  void backward() {
    const Buffer<S> grads(2 * padded_rows_);
    read_both(call_.grad, grads);
    // A half has too few digits for an exponent.
    const int64_t least_size = larger(element_size(call_.x.dtype), sizeof(float));
    const bool is_kept = call_.result.data && element_size(call_.result.dtype) >= least_size;
    is_kept ? read_both(call_.result, losses_) : find_losses();

    const GradientSums<S> d_x(call_.grad_x, call_.rows, call_.width);
    const GradientSums<S> d_y(call_.grad_y, call_.rows, call_.width);
    const TaskSums<double> d_scalars(bands_, 2);
    for_bands([&](Sweep& sweep, Span rows, Span columns, int64_t band) {
      if (rows == columns) d_x.clear(rows), d_y.clear(columns);  // in the first round
      LogSumExpBack back{{}, *this, grads, d_x, d_y, d_scalars.of(band), Buffer<S>(lanes * pitch_)};
      sweep.run(rows, columns, back);
    });
    d_x.flush(call_.rows), d_y.flush(call_.rows);
    if (call_.grad_k) d_scalars.total(0, 1, call_.grad_k);
    if (call_.grad_scale) d_scalars.total(1, 1, call_.grad_scale);
  }

 private:
  struct LogSumExp : Reduction {
    const ContrastiveLoss& loss;
    ExpSum<V>*by_row, *by_column;

    void take(Sweep& sweep, Span rows, Span columns, Prefetcher&) const {
      alignas(kCacheLine) S values[lanes * kChunk];
      const Block<S> distances = Block<S>::strided(values, kChunk, rows.size());
      sweep.write_values(distances);
      for (int64_t c = 0; c < columns.size(); c += lanes) {
        V logits[lanes];
        for (int r = 0; r < lanes; ++r) {
          const V some = load<S>(distances.row[r] + c);
          logits[r] = loss.logits_at(some, rows.first + r, columns.first + c);
        }
        by_column[(columns.first + c) / lanes].add(logits);
        transpose(logits);
        by_row[rows.first / lanes].add(logits);
      }
    }
  };

  struct LogSumExpBack : Reduction {
    const ContrastiveLoss& loss;
    const S* grads;
    const GradientSums<S>&d_x, &d_y;
    double* d_scalars;  // of k and of the scale
    Buffer<S> d_block;  // one tile's share of d_x

    double* d_k() const { return loss.call_.grad_k ? d_scalars : nullptr; }

    void take(Sweep& sweep, Span rows, Span columns, Prefetcher&) const {
      alignas(kCacheLine) S values[lanes * kChunk];
      const Block<S> distances = Block<S>::strided(values, kChunk, rows.size());
      sweep.write_values(distances);
      d_scalars[1] +=
          loss.to_gradients(distances, rows.first, columns.first, columns.size(), grads);
      S* const sums = d_x.row(rows.first);
      Prefetcher ahead(d_x.range(rows));
      sweep.tile().backward(distances, Block<S>::strided(d_block, loss.pitch_, distances.count),
                            d_y.row(columns.first), d_k(), ahead);
      for (int64_t c = 0; sums && c < distances.count * loss.pitch_; c += lanes) {
        add_to(sums + c, load<S>(d_block + c));
      }
    }

    void finish_chunk(Sweep& sweep, Span columns) const {
      sweep.tile().finish_task(d_y.row(columns.first), d_k());
    }
  };

  void measure_matched() {
    const Function<S> function(call_.k);
    const Split split(call_.rows, 2 * (call_.width + 64));
    in_parallel(threads_, split.tasks, [&](TaskQueue& queue) {
      Stage<S> x(call_.x, 1, call_.width), y(call_.y, 1, call_.width);
      for (int64_t task; queue.next(task);) {
        split.for_blocks<S>(task, [&](int64_t first, int count) {
          const Block<S> a = x.read(first, count), b = y.read(first, count);
          const V bias = inputs_.bias.data ? read_column<S>(inputs_.bias, first, count) : V{};
          for (int r = 0; r < count; ++r) {
            const double distance = function.exact_value(pair_products(a.row[r], b.row[r], pitch_));
            matched_[first + r] = S(distance) + bias[r];
          }
        });
      }
    });
  }

  void find_losses() {
    const int64_t blocks = padded_rows_ / lanes;
    const Buffer<ExpSum<V>> sums(2 * blocks);  // by row, then by column
    for (int64_t i = 0; i < 2 * blocks; ++i) sums[i] = ExpSum<V>::empty();
    const LogSumExp reduction{{}, *this, sums, sums + blocks};
    for_bands([&](Sweep& sweep, Span rows, Span columns, int64_t) {
      sweep.run(rows, columns, reduction);
    });
    for (int64_t i = 0; i < 2 * blocks; ++i) {
      store(losses_ + i * lanes, sums[i].loss(-scale_ * load<S>(matched_ + i % blocks * lanes)));
    }
  }

  // Replaces each distance by its gradient, and returns the block's share of that of the scale.
  __attribute__((noinline)) double to_gradients(const Block<S>& distances, int64_t row,
                                                int64_t column, int64_t columns,
                                                const S* grads) const {
    V d_scale{};
    for (int r = 0; r < distances.count; ++r) {
      const int64_t i = row + r;
      for (int64_t c = 0; c < columns; c += lanes) {
        const int64_t j = column + c, by_column = padded_rows_ + j;
        const V distance = load<S>(distances.row[r] + c);
        const V row_lead = matched_[i] - distance, column_lead = load<S>(matched_ + j) - distance;
        const V of_row = grads[i] * exp_nonpositive(scale_ * row_lead - losses_[i]);
        const V of_column = load<S>(grads + by_column) *
                            exp_nonpositive(scale_ * column_lead - load<S>(losses_ + by_column));
        const Bits<V> counts = are_negatives(i, j);
        d_scale += select(counts, of_row * row_lead + of_column * column_lead, V{});
        store(distances.row[r] + c, select(counts, -scale_ * (of_row + of_column), V{}));
      }
      if (i < column || i >= column + columns) continue;
      const auto share = [&](int64_t at) { return grads[at] * std::expm1(-losses_[at]); };
      distances.row[r][i - column] = -scale_ * (share(i) + share(padded_rows_ + i));
    }
    return lane_sum(d_scale);
  }

  // For the columns from j: whether their pairs with row i exist and are not matched.
  FMGNN_INLINE Bits<V> are_negatives(int64_t i, int64_t j) const {
    const V lane = lane_numbers<S>();
    return (lane != S(i - j)) & (lane < S(i < call_.rows ? call_.rows - j : 0));
  }

  FMGNN_INLINE V logits_at(V distances, int64_t i, int64_t j) const {
    return select(are_negatives(i, j), -scale_ * distances, splat<V>(-INFINITY));
  }

  // Calls `run(sweep, a band of x, a band of y, the number of that)` for each two bands.
  template <class Run>
  void for_bands(Run run) const {
    const auto band = [&](int64_t number) { return Span{0, call_.rows}.part(number, band_rows_); };
    std::vector<std::optional<Sweep>> sweeps(threads_);
    for (int64_t round = 0; round < bands_; ++round) {
      std::atomic<int> taken = 0;
      in_parallel(threads_, bands_, [&](TaskQueue& queue) {
        std::optional<Sweep>& sweep = sweeps[taken++];
        if (!sweep) sweep.emplace(inputs_, smaller(kChunk, call_.rows));
        for (int64_t task; queue.next(task);) {
          run(*sweep, band((task + round) % bands_), band(task), task);
        }
      });
    }
  }

  // From [rows][2] to [2][padded rows].
  void read_both(const Rows& from, S* to) const {
    for (int64_t i = 0; i < call_.rows; ++i) {
      S both[lanes + 1];
      read_row(from, i, 0, 2, both);
      to[i] = both[0], to[padded_rows_ + i] = both[1];
    }
  }

  const Call& call_;
  PairInputs inputs_;
  int threads_;
  int64_t pitch_, padded_rows_, band_rows_, bands_;
  S scale_;
  Buffer<S> matched_, losses_;  // d(x_i, y_i) + bias_i; the losses by row, then by column
};

template <template <class> class Function, class Call>
void contrastive_loss(const Call& call, int threads, const Rows& bias = {}) {
  const auto run = [&](auto&& loss) { call.grad.data ? loss.backward() : loss.forward(); };
  const PairInputs inputs{call.x, call.y, bias, call.k, call.width};
  if (needs_double<Function>(inputs, call.rows, call.rows)) {
    return run(ContrastiveLoss<Function, double, Call>(call, inputs, threads));
  }
  run(ContrastiveLoss<Function, float, Call>(call, inputs, threads));
}

}  // namespace fmgnn::FMGNN_TARGET
