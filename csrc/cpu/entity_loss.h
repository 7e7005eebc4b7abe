// The softmax cross-entropy of each query's target, log(1 + Σ exp(score - target's score)), where
// the sum leaves out the target. That one is measured apart, in double.
#pragma once

#include "cpu/entity_sweep.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
class EntityLoss {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;

 public:
  EntityLoss(const EntityPass<S>& pass, const int64_t* targets)
      : pass_(pass),
        call_(pass.call),
        targets_(targets),
        matched_(pass.target_scores(targets)),
        losses_(padded<S>(call_.rows)) {}

  void forward() {
    find_losses([](int64_t, ExpSum<V>, V) {});
    for (int64_t place = 0; place < call_.rows; ++place) {
      write_column(call_.out, pass_.queries.order[place], 1, splat<V>(losses_[place]));
    }
  }

  // `result` is what forward returned, or absent.
  void backward(const Rows& result) {
    const Buffer<S> grads(call_.rows), peaks(padded<S>(call_.rows)), scales(padded<S>(call_.rows));
    read_by_place(call_.grad, grads);
    if (!take_losses(result)) {
      find_losses([&](int64_t first, ExpSum<V> sum, V matched) {
        sum.join({matched, splat<V>(1)});
        store(peaks + first, sum.peak), store(scales + first, 1 / sum.sum);
      });
    } else {
      for (int64_t at = 0; at < call_.rows; ++at) {
        const double log_of_sum = matched_[at] + losses_[at];
        peaks[at] = S(log_of_sum), scales[at] = S(1 + (peaks[at] - log_of_sum));
      }
    }
    for (int64_t at = 0; at < call_.rows; ++at) scales[at] *= grads[at];

    const EntityGradients<S> gradients(pass_);
    gradients.sweep([&](Span rows, Span columns) {
      return Softmax{*this, peaks + rows.first, scales + rows.first, rows, columns};
    });
    gradients.add_targets(targets_,
                          [&](int64_t at) { return grads[at] * std::expm1(-losses_[at]); });
    gradients.write();
  }

 private:
  struct LogSumExp : Reduction {
    const EntityLoss& loss;
    ExpSum<V>* by_row;

    void take(EntitySweep<S>& sweep, Span rows, Span columns, Prefetcher&) const {
      EntityTile<S>& tile = sweep.tile();
      tile.write_scores(sweep.bias());
      for (int r = 0; r < rows.size(); ++r) loss.hide_target(rows, r, columns, tile.row(r));
      const int64_t stride = tile.row(1) - tile.row(0);
      const Block<S> scores = Block<S>::strided(tile.row(0), stride, rows.size());
      by_row[rows.first / lanes].template add_rows<kTileVectors>(scores, tile.padded_columns());
    }
  };

  // The gradients of a tile's scores, scale · exp(score - peak), but for those of the targets.
  struct Softmax {
    const EntityLoss& loss;
    const S *peaks, *scales;
    Span rows, columns;

    __attribute__((noinline)) void of_row(int r, S* scores) const {
      loss.hide_target(rows, r, columns, scores);
      const S peak = peaks[r], scale = scales[r];
      for (int64_t c = 0, end = columns.size(); c < end; c += kTileVectors * lanes) {
        store_bundle(scores + c, softmax_exp(load_bundle<kTileVectors>(scores + c) - peak, scale));
      }
    }

    // The score is rounded as it was for the sum.
    double of_pair(int r, int64_t column, double score) const {
      const int64_t target = loss.targets_[rows.row_at(rows.first + r)];
      if (columns.row_at(columns.first + column) == target) return 0;
      return scales[r] * exp_nonpositive(S(score) - peaks[r]);
    }
  };

  FMGNN_INLINE void hide_target(Span rows, int r, Span columns, S* scores) const {
    const int64_t target = targets_[rows.row_at(rows.first + r)], count = columns.size();
    if (!columns.index) {
      if (uint64_t(target - columns.first) < uint64_t(count))
        scores[target - columns.first] = -INFINITY;
      return;
    }
    const int64_t* const candidates = columns.index + columns.first;
    int64_t found = 0;
#pragma omp simd reduction(| : found)
    for (int64_t j = 0; j < count; ++j) found |= -int64_t(candidates[j] == target);
    for (int64_t j = 0; found && j < count; ++j) {
      if (candidates[j] == target) scores[j] = -INFINITY;
    }
  }

  // Returns whether the result has digits enough for an exponent. A half has not, nor has a loss
  // whose rounding would change the softmax.
  bool take_losses(const Rows& result) {
    const int64_t least_size = larger(element_size(call_.inputs.x.dtype), sizeof(float));
    if (!result.data || element_size(result.dtype) < least_size) return false;
    read_by_place(result, losses_);
    for (int64_t at = 0; at < call_.rows; ++at) {
      if (!(losses_[at] < 256 && std::abs(matched_[at]) < 1e4)) return false;
    }
    return true;
  }

  // Also calls `use(first place, the sums without the targets, the targets' scores)` by block.
  template <class Use>
  void find_losses(Use use) {
    const int64_t blocks = ceil_div(call_.rows, lanes), parts = pass_.column_parts;
    const Buffer<ExpSum<V>> sums(parts * blocks);
    std::fill_n(&sums[0], parts * blocks, ExpSum<V>::empty());
    pass_.sweep([&](int64_t, int64_t part) { return LogSumExp{{}, *this, sums + part * blocks}; });
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t part = 1; part < parts; ++part) sums[block].join(sums[part * blocks + block]);
      S matched[lanes];
      std::copy_n(&matched_[block * lanes], lanes, matched);
      store(losses_ + block * lanes, sums[block].loss(load<S>(matched)));
      use(block * lanes, sums[block], load<S>(matched));
    }
  }

  void read_by_place(const Rows& from, S* to) const {
    for (int64_t place = 0; place < call_.rows; ++place) {
      to[place] = read_column<S>(from, pass_.queries.order[place], 1)[0];
    }
  }

  const EntityPass<S>& pass_;
  const EntityCall& call_;
  const int64_t* targets_;
  std::vector<double> matched_;  // the targets' scores; like the next, by place
  Buffer<S> losses_;
};

}  // namespace fmgnn::FMGNN_TARGET
