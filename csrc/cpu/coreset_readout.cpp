// Lift, distances, centering and attention for one block of nodes at a time, so that [N, M, K]
// never exists. Backward recomputes the block.
#include <optional>

#include "cpu/lane_block.h"
#include "cpu/pair_tile.h"
#include "cpu/parallel.h"
#include "math/attention.h"
#include "math/point_ops.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using Lift = Radial<LiftMap>;

// One manifold's part of the readout: from tangent rows to distances, and back.
template <class S>
class Manifold {
 public:
  Manifold(const CoresetReadoutCall& call, int index)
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

template <int M, class S>
void run(const CoresetReadoutCall& call, int threads) {
  const int64_t width = call.width, size = call.landmarks;
  const int64_t pitch = padded<S>(width), columns = padded<S>(size);
  const bool backward = call.grad.data, centered = call.attention == Attention::centered;
  // k acts through the landmarks' lift too.
  const int64_t landmark_size = call.grad_coreset.data || call.grad_k ? size * pitch : 0;
  const Split split(call.rows, M * size * (width + 16) / 128,
                    max_tasks_keeping(M * landmark_size * sizeof(S)));
  const TaskSums<S> landmark_sums(split.tasks * M, landmark_size);
  const TaskSums<double> k_sums(split.tasks, M);
  Params<S> params{};
  params.temperature = call.attention == Attention::mean ? 0 : 1 / root(S(size));

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> v(call.v, M, width), grad_v(call.grad_v, backward * M, width);
    Stage<S> result(backward ? call.grad : call.out, 1, size);
    std::optional<Manifold<S>> manifolds[M];
    for (int m = 0; m < M; ++m) manifolds[m].emplace(call, m);
    Buffer<S> buffer(kLanes<S> * M * columns);
    RowBlock<Forward<Attend<M>>, S> attend(size);
    RowBlock<Backward<Attend<M>>, S> attend_back(size);

    for (int64_t task; queue.next(task);) {
      const auto d_landmarks = [&](int m) {
        return landmark_size ? landmark_sums.of(task * M + m) : nullptr;
      };
      const auto d_k = [&](int m) { return call.grad_k ? k_sums.of(task) + m : nullptr; };
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        Prefetcher ahead(v.range(first + count, call.rows), result.range(first, call.rows),
                         grad_v.range(first, call.rows));
        const Block<S> tangent = v.read(first, count);
        const Block<S> distances = Block<S>::strided(buffer, M * columns, count);
        for (int m = 0; m < M; ++m) {
          manifolds[m]->forward(tangent.shifted(m * pitch), distances.shifted(m * columns), ahead);
          center_and_pad(distances.shifted(m * columns), size, centered);
        }
        if (!backward) {
          attend.x = distances;
          attend.run(params, result.target(first, count));
          return result.flush(first, count);
        }
        attend_back.x = distances;
        attend_back.grad = result.read(first, count);
        attend_back.run(params, distances);
        const Block<S> d_v = grad_v.target(first, count);
        for (int m = 0; m < M; ++m) {
          const Block<S> d_distances = distances.shifted(m * columns);
          center_and_pad(d_distances, size, centered);  // centering is its own transpose
          manifolds[m]->backward(d_distances, d_v.shifted(m * pitch), d_landmarks(m), d_k(m),
                                 ahead);
        }
        grad_v.flush(first, count);
      });
      for (int m = 0; m < M; ++m) manifolds[m]->finish_task(d_landmarks(m), d_k(m));
    }
  });

  if (call.grad_k) k_sums.total(0, M, call.grad_k);
  if (call.grad_coreset.data) landmark_sums.write_totals(call.grad_coreset, size, width);
}

}  // namespace

void coreset_readout(const CoresetReadoutCall& call, int threads) {
  // The gradient in k is the small remainder of a sum over all pairs, too small for float32.
  const bool wide = call.v.dtype == DType::float64 || call.grad_k;
  with_manifolds(call.manifolds, [&]<int M>() {
    wide ? run<M, double>(call, threads) : run<M, float>(call, threads);
  });
}

}  // namespace fmgnn::FMGNN_TARGET
