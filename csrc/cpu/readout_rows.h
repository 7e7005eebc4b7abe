// The readout of a block of nodes with a row of distances for each. It takes any points, in float32
// or float64, and gives every gradient. readout_lanes.h is quicker for the usual ones.
#pragma once

#include <optional>

#include "cpu/lane_block.h"
#include "cpu/pair_tile.h"
#include "generated/calls/coreset_readout.h"
#include "math/attention.h"
#include "math/point_ops.h"

namespace fmgnn::FMGNN_TARGET {

using Lift = Radial<LiftMap>;

// One manifold's part of the readout: from tangent rows to distances, and back.
template <class S>
class ManifoldDistances {
 public:
  ManifoldDistances(const CoresetReadoutCall& call, int index)
      : params_(make_params<S>(call.k + index, 1, call.v.dtype)),
        tile_(call.landmarks, call.width, call.k + index),
        coreset_(call.coreset, 1, call.width),
        lift_(call.width),
        lift_adjoint_(call.width),
        points_(kLanes<S> * lift_.pitch),
        d_points_(kLanes<S> * lift_.pitch) {
    // Landmarks and nodes share this code, so a node on a landmark is at distance exactly 0.
    for (int64_t index = 0; index < tile_.y.blocks; ++index) {
      const Block<S> landmarks = tile_.y.block(index);
      lift_.x = coreset_.read(index * kLanes<S>, landmarks.count);
      lift_.run(params_, landmarks);
    }
    tile_.pack();
  }

  void forward(const Block<S>& v, const Block<S>& distances, Prefetcher& ahead) {
    const Block<S> points = Block<S>::strided(points_, lift_.pitch, v.count);
    lift_.x = v;
    lift_.run(params_, points);
    tile_.multiply(points, ahead);
    tile_.write_values(distances);
  }

  // For the block of the last `forward`. `d_landmarks` and `d_k` may be null.
  void backward(const Block<S>& d_distances, const Block<S>& d_v, S* d_landmarks, double* d_k,
                Prefetcher& ahead) {
    const Block<S> d_points = Block<S>::strided(d_points_, lift_.pitch, d_v.count);
    tile_.backward(d_distances, d_points, d_landmarks, d_k, ahead);
    lift_back(lift_.x, d_points, d_v, d_k);
  }

  // Completes the task's gradients, and takes `d_landmarks` back through the lift, in place.
  void finish_task(S* d_landmarks, double* d_k) {
    if (!d_landmarks) return;
    tile_.finish_task(d_landmarks, d_k);
    for (int64_t index = 0; index < tile_.y.blocks; ++index) {
      const int64_t first = index * kLanes<S>;
      const int count = tile_.y.block(index).count;
      const auto grad = Block<S>::strided(d_landmarks + first * lift_.pitch, lift_.pitch, count);
      lift_back(coreset_.read(first, count), grad, grad, d_k);
    }
  }

 private:
  void lift_back(const Block<S>& tangent, const Block<S>& grad, const Block<S>& to, double* d_k) {
    lift_adjoint_.x = tangent;
    lift_adjoint_.grad = grad;
    lift_adjoint_.run(params_, to);
    if (d_k) *d_k += lane_sum(lift_adjoint_.d_param(0));
  }

  Params<S> params_;
  PairTile<Geodesic, S> tile_;
  Stage<S> coreset_;
  RowBlock<Forward<Lift>, S> lift_;
  RowBlock<Backward<Lift>, S> lift_adjoint_;
  Buffer<S> points_, d_points_;
};

// Zeroes the padding of rows of `size` numbers, and subtracts each row's mean if `centered`.
template <class S>
void center_and_pad(const Block<S>& rows, int64_t size, bool centered) {
  using V = Vec<S>;
  const int64_t last = padded<S>(size) - kLanes<S>;
  const auto inside = lane_numbers<S>() < S(size - last);
  V means{};
  if (centered) {
    // Summing from the row's first number keeps the digits that centering is about to expose.
    V parts[kLanes<S>];
    for (int r = 0; r < kLanes<S>; ++r) {
      const S* row = rows.row[r];
      parts[r] = select(inside, load<S>(row + last) - row[0], V{});
      for (int64_t c = 0; c < last; c += kLanes<S>) parts[r] += load<S>(row + c) - row[0];
    }
    means = sum_parts(parts) / S(size);
  }
  for (int r = 0; r < rows.count; ++r) {
    S* row = rows.row[r];
    const S origin = centered ? row[0] : 0, mean = means[r];
    for (int64_t c = 0; centered && c < last; c += kLanes<S>) {
      store(row + c, load<S>(row + c) - origin - mean);
    }
    store(row + last, select(inside, load<S>(row + last) - origin - mean, V{}));
  }
}

// Where a task sums the gradients of the landmarks, [M][count][pitch], and of k. Both may be null.
template <class S>
struct CoresetGradients {
  S* landmarks;
  double* k;
};

template <int M, class S>
class RowReadout {
 public:
  explicit RowReadout(const CoresetReadoutCall& call)
      : size_(call.landmarks),
        pitch_(padded<S>(call.width)),
        columns_(padded<S>(size_)),
        centered_(call.attention == Attention::centered),
        buffer_(kLanes<S> * M * columns_),
        attend_(size_),
        attend_back_(size_) {
    params_.temperature = attention_temperature<S>(call.attention, size_);
    for (int m = 0; m < M; ++m) manifolds_[m].emplace(call, m);
  }

  // Finds the distances, and writes the embeddings unless `e` is null.
  void forward(const Block<S>& v, const Block<S>* e, Prefetcher& ahead) {
    distances_ = Block<S>::strided(buffer_, M * columns_, v.count);
    for (int m = 0; m < M; ++m) {
      manifolds_[m]->forward(v.shifted(m * pitch_), distances_of(m), ahead);
      center_and_pad(distances_of(m), size_, centered_);
    }
    attend_.x = distances_;
    if (e) attend_.run(params_, *e);
  }

  // For the block of the last `forward`.
  void backward(const Block<S>& d_e, const Block<S>& d_v, CoresetGradients<S> sums,
                Prefetcher& ahead) {
    attend_back_.x = distances_, attend_back_.grad = d_e;
    attend_back_.run(params_, distances_);
    for (int m = 0; m < M; ++m) {
      center_and_pad(distances_of(m), size_, centered_);  // centering is its own transpose
      const auto [d_landmarks, d_k] = of_manifold(sums, m);
      manifolds_[m]->backward(distances_of(m), d_v.shifted(m * pitch_), d_landmarks, d_k, ahead);
    }
  }

  void finish_task(CoresetGradients<S> sums) {
    for (int m = 0; m < M; ++m) {
      const auto [d_landmarks, d_k] = of_manifold(sums, m);
      manifolds_[m]->finish_task(d_landmarks, d_k);
    }
  }

 private:
  Block<S> distances_of(int m) const { return distances_.shifted(m * columns_); }

  CoresetGradients<S> of_manifold(CoresetGradients<S> sums, int m) const {
    return {sums.landmarks ? sums.landmarks + m * size_ * pitch_ : nullptr,
            sums.k ? sums.k + m : nullptr};
  }

  int64_t size_, pitch_, columns_;
  bool centered_;
  Params<S> params_{};
  std::optional<ManifoldDistances<S>> manifolds_[M];
  Buffer<S> buffer_;
  Block<S> distances_;
  RowBlock<Forward<Attend<M>>, S> attend_;
  RowBlock<Backward<Attend<M>>, S> attend_back_;
};

}  // namespace fmgnn::FMGNN_TARGET
