// The first kernel of cdist sums (x - y)² directly, which has no cancellation, and applies the
// geometry in the tile. Forward, that is all. Backward, the gradient of a point is
//
//     2 Σ_j pull[i, j] (x_i - y_j) + 2 radial[i] x_i
//
// with pull = ∂/∂‖x - y‖² and radial = ∂/∂‖x‖². This kernel writes both for cdist_pull.h.
#pragma once

#include "cuda/cdist_tile.h"

namespace fmgnn::gpu {

template <class S>
struct PairsPlan {
  CdistCall call;
  int64_t x_tiles, y_tiles;
  S* pull;           // [batches, rows, columns]; NaN marks a pair that does not fit a tile
  S* x_radial;       // [batches, y_tiles, rows]: each tile's share
  S* y_radial;       // [batches, x_tiles, columns]
  double* partials;  // [blocks], of the gradient in k
};

template <class S>
struct PairsMemory {
  static constexpr int depth = 4 * kChunk<S>;
  PointTile<S, depth> points[2];  // x, y
  S gap2[kTile][kTile + 1];       // backward replaces it by pull · gap2
  S inverse[2][kTile];
  double d_k[kTileThreads / kWarp];
};

struct ExactPair {
  double value, d_k;
  bool is_equal;
};

static __device__ FMGNN_OUT_OF_LINE ExactPair exact_pair(const CdistCall& call, int64_t i,
                                                         int64_t j, double grad) {
  const PairProducts<double> products = exact_products(call.x, i, call.y, j, call.width);
  const Distance<double> distance(products, metric_of(call.k));
  return {distance.value(), distance.back(grad).k, products.gap2 == 0};
}

template <class S, bool Backward>
class PairsTile {
  using Memory = PairsMemory<S>;
  static_assert(kTileThreads == 2 * kTile, "each thread also looks after one point of x or y");

 public:
  FMGNN_DEVICE PairsTile(const PairsPlan<S>& plan, int64_t tile)
      : plan_(plan),
        call_(plan.call),
        memory_(*shared_memory<Memory>()),
        batch_(tile / plan.y_tiles / plan.x_tiles),
        x_tile_(tile / plan.y_tiles % plan.x_tiles),
        y_tile_(tile % plan.y_tiles),
        first_x_(batch_ * call_.rows + x_tile_ * kTile),
        first_y_(batch_ * call_.columns + y_tile_ * kTile),
        rows_(piece(call_.rows, x_tile_ * kTile, kTile)),
        columns_(piece(call_.columns, y_tile_ * kTile, kTile)),
        side_(threadIdx.x / kTile),
        point_(threadIdx.x % kTile) {}

  // Returns this thread's share of the gradient in k.
  FMGNN_DEVICE double run(double k, const Metric<S>& metric) {
    double norm2 = 0;
    for (int64_t column = 0; column < call_.width; column += Memory::depth) {
      __syncthreads();
      memory_.points[0].load(call_.x, first_x_, rows_, column, call_.width);
      memory_.points[1].load(call_.y, first_y_, columns_, column, call_.width);
      __syncthreads();
      add_slab(piece(call_.width, column, Memory::depth), column == 0, norm2);
    }
    memory_.inverse[side_][point_] = S(tile_inverse(k * norm2));
    __syncthreads();

    double d_k = 0;
    if (point_ < columns_) {
      for (int row = side_; row < rows_; row += 2) d_k += finish_pair(row, point_, metric);
    }
    if constexpr (Backward) {
      __syncthreads();
      if (point_ < (side_ ? columns_ : rows_)) d_k += finish_point(k, norm2);
    }
    return d_k;
  }

 private:
  // Each slab is summed by itself first, which keeps the rounding of wide rows small.
  FMGNN_DEVICE void add_slab(int depth, bool is_first, double& norm2) {
    constexpr int step = sizeof(Wide) / sizeof(S);
    const int row = threadIdx.x / kThreadColumns, column = threadIdx.x % kThreadColumns;
    S sums[kOwnRows][kOwnColumns] = {};
    FMGNN_ROLLED
    for (int c = 0; c < depth; c += step) {
      S x[kOwnRows][step], y[step];
      FMGNN_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        read_packed<S>(&memory_.points[0].at[row + i * kThreadRows][c], x[i]);
      }
      FMGNN_UNROLL
      for (int j = 0; j < kOwnColumns; ++j) {
        if (j > 0 && j * kThreadColumns >= columns_) break;
        read_packed<S>(&memory_.points[1].at[column + j * kThreadColumns][c], y);
        FMGNN_UNROLL
        for (int i = 0; i < kOwnRows; ++i) {
          FMGNN_UNROLL
          for (int e = 0; e < step; ++e) sums[i][j] += (x[i][e] - y[e]) * (x[i][e] - y[e]);
        }
      }
      read_packed<S>(&memory_.points[side_].at[point_][c], y);
      FMGNN_UNROLL
      for (int e = 0; e < step; ++e) norm2 += double{y[e]} * y[e];
    }
    FMGNN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      FMGNN_UNROLL
      for (int j = 0; j < kOwnColumns; ++j) {
        S& total = memory_.gap2[row + i * kThreadRows][column + j * kThreadColumns];
        total = is_first ? sums[i][j] : total + sums[i][j];
      }
    }
  }

  FMGNN_DEVICE double finish_pair(int row, int column, const Metric<S>& metric) {
    const int64_t i = first_x_ + row, j = y_tile_ * kTile + column;
    const S inverse = memory_.inverse[0][row] * memory_.inverse[1][column];
    const S sin2 = memory_.gap2[row][column] * inverse, cos2 = 1 - metric.k * sin2;
    const Arc<S> arc(sin2, cos2);
    if constexpr (!Backward) {
      write_one(call_.out, i, j,
                fits_tile(sin2, cos2) ? arc.value(metric)
                                      : S(exact_pair(call_, i, first_y_ + column, 0).value));
      return 0;
    } else {
      const S grad = read_one<S>(call_.grad, i, j);
      S& pull = plan_.pull[i * call_.columns + j];
      if (fits_tile(sin2, cos2)) {
        const S d_sin2 = grad * arc.by_sin2(metric);
        pull = d_sin2 * inverse;
        memory_.gap2[row][column] = d_sin2 * sin2;
        return plan_.partials ? grad * arc.by_k(metric) : S{};
      }
      const ExactPair exact = exact_pair(call_, i, first_y_ + column, grad);
      pull = exact.is_equal ? S{} : S(NAN);
      memory_.gap2[row][column] = 0;
      return exact.d_k;
    }
  }

  // The gradient through this thread's point's factor 1/(1 + k‖x‖²).
  FMGNN_DEVICE double finish_point(double k, double norm2) {
    S sum{};
    for (int other = 0; other < (side_ ? rows_ : columns_); ++other) {
      sum += side_ ? memory_.gap2[other][point_] : memory_.gap2[point_][other];
    }
    const double d_z = -sum * Conformal<double>(k * norm2).log_slope;
    S* radial =
        side_
            ? plan_.y_radial + (batch_ * plan_.x_tiles + x_tile_) * call_.columns + y_tile_ * kTile
            : plan_.x_radial + (batch_ * plan_.y_tiles + y_tile_) * call_.rows + x_tile_ * kTile;
    radial[point_] = S(d_z * k);
    return d_z * norm2;
  }

  const PairsPlan<S>& plan_;
  const CdistCall& call_;
  Memory& memory_;
  const int64_t batch_, x_tile_, y_tile_, first_x_, first_y_;
  const int rows_, columns_, side_, point_;
};

template <class S, bool Backward>
__global__ void __launch_bounds__(kTileThreads)
    pairs_kernel(const __grid_constant__ PairsPlan<S> plan) {
  const double k = metric_of(plan.call.k).k;
  const Metric<S> metric(k, plan.call.k == nullptr);
  const int64_t tiles = plan.call.batches * plan.x_tiles * plan.y_tiles;
  double d_k[1] = {};
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    d_k[0] += PairsTile<S, Backward>(plan, tile).run(k, metric);
  }
  if (!Backward || !plan.partials) return;

  auto& of_warps = shared_memory<PairsMemory<S>>()->d_k;
  sum_lanes(d_k, 1, kWarp);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = d_k[0];
  __syncthreads();
  if (threadIdx.x != 0) return;
  double sum = 0;
  for (const double share : of_warps) sum += share;
  plan.partials[blockIdx.x] = sum;
}

}  // namespace fmgnn::gpu
