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
    find_losses();
    for (int64_t place = 0; place < call_.rows; ++place) {
      write_column(call_.out, pass_.queries.order[place], 1, splat<V>(losses_[place]));
    }
  }

  // `result` is what forward returned, or absent.
  void backward(const Rows& result) {
    const Buffer<S> grads(call_.rows);
    read_by_place(call_.grad, grads);
    // A half has too few digits for an exponent.
    const int64_t least_size = larger(element_size(call_.inputs.x.dtype), sizeof(float));
    const bool is_kept = result.data && element_size(result.dtype) >= least_size;
    is_kept ? read_by_place(result, losses_) : find_losses();

    const EntityGradients<S> gradients(pass_);
    gradients.sweep([&](Span rows, Span columns) { return Softmax{*this, grads, rows, columns}; });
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

  // The gradients of a tile's scores, but for those of the targets.
  struct Softmax {
    const EntityLoss& loss;
    const S* grads;
    Span rows, columns;

    // At huge scores, rounding could take a share past 1.
    __attribute__((noinline)) void of_row(int r, S* scores) const {
      loss.hide_target(rows, r, columns, scores);
      const S grad = grads[rows.first + r], whole = log_of_sum(r);
      for (const S* end = scores + columns.size(); scores < end;) {
        FMGNN_UNROLL
        for (int i = 0; i < kTileVectors; ++i, scores += lanes) {
          store(scores, grad * softmax_exp(at_most(load<S>(scores) - whole, 0)));
        }
      }
    }

    double of_pair(int r, int64_t column, double score) const {
      const int64_t place = rows.first + r;
      if (columns.row_at(columns.first + column) == loss.targets_[rows.row_at(place)]) return 0;
      return grads[place] * exp_nonpositive(at_most(score - log_of_sum(r), 0));
    }

    double log_of_sum(int r) const {
      return loss.matched_[rows.first + r] + loss.losses_[rows.first + r];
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

  void find_losses() {
    const int64_t blocks = ceil_div(call_.rows, lanes), parts = pass_.column_parts;
    const Buffer<ExpSum<V>> sums(parts * blocks);
    std::fill_n(&sums[0], parts * blocks, ExpSum<V>::empty());
    pass_.sweep([&](int64_t, int64_t part) { return LogSumExp{{}, *this, sums + part * blocks}; });
    for (int64_t block = 0; block < blocks; ++block) {
      for (int64_t part = 1; part < parts; ++part) sums[block].join(sums[part * blocks + block]);
      S matched[lanes];
      std::copy_n(&matched_[block * lanes], lanes, matched);
      store(losses_ + block * lanes, sums[block].loss(load<S>(matched)));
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
