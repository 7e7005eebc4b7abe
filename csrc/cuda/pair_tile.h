// The first kernel of an all-pairs op forms the products, and applies the pair function (see
// math/pair_function.h) in the tile. It sums (x - y)² directly, which has no cancellation.
// Forward, that is all. Backward, it writes the gradients of each product and of each ‖x‖², from
// which pair_tile_back.h makes those of the points.
#pragma once

#include "cuda/pair_layout.h"

namespace fmgnn::gpu {

template <class S, class Call>
struct PairsPlan {
  Call call;
  int64_t x_tiles, y_tiles;
  S* d_product;      // [batches, rows, columns]; NaN marks a pair that does not fit a tile
  S* d_x_norm2;      // [batches, y_tiles, rows]: each tile's share
  S* d_y_norm2;      // [batches, x_tiles, columns]
  double* partials;  // [blocks], of the gradient in k
};

template <class Function, class S>
struct PairsMemory {
  static constexpr int depth = 4 * kChunk<S>;
  static constexpr int last = Function::symmetric ? 0 : 1;
  PointTile<S, depth> points[2];  // x, y
  // [0] holds the products. Backward replaces them by the gradients of x's terms, and puts those of
  // y's terms in [last].
  S pairs[last + 1][kTile][kTile + 1];
  S terms[2][kTile];
  double d_k[kTileThreads / kWarp];
};

struct ExactPair {
  double value, d_k;
  bool moves_points;  // false if both points' gradients are 0, as for equal points in a distance
};

template <class Function, class Call>
__device__ FMGNN_OUT_OF_LINE ExactPair exact_pair(const Call& call, int64_t i, int64_t j,
                                                  double grad) {
  const Function function(call.k);
  const PairProducts<double> products = exact_products(call.x, i, call.y, j, call.width);
  const ExactAdjoint<double> d = function.exact_adjoint(products, grad);
  return {function.exact_value(products), d.k, d.product != 0 || d.xx != 0 || d.yy != 0};
}

template <class Function, class S, class Call, bool Backward>
class PairTile {
  using Memory = PairsMemory<Function, S>;
  static_assert(kTileThreads == 2 * kTile, "each thread also looks after one point of x or y");

 public:
  FMGNN_DEVICE PairTile(const PairsPlan<S, Call>& plan, int64_t tile)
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
  FMGNN_DEVICE double run(const Function& function) {
    double norm2 = 0;
    for (int64_t column = 0; column < call_.width; column += Memory::depth) {
      __syncthreads();
      memory_.points[0].load(call_.x, first_x_, rows_, column, call_.width);
      memory_.points[1].load(call_.y, first_y_, columns_, column, call_.width);
      __syncthreads();
      add_slab(piece(call_.width, column, Memory::depth), column == 0, norm2);
    }
    memory_.terms[side_][point_] = S(function.terms(norm2).term);
    __syncthreads();

    double d_k = 0;
    if (point_ < columns_) {
      for (int row = side_; row < rows_; row += 2) d_k += finish_pair(row, point_, function);
    }
    if constexpr (Backward) {
      __syncthreads();
      if (point_ < (side_ ? columns_ : rows_)) d_k += finish_point(function, norm2);
    }
    return d_k;
  }

 private:
  static FMGNN_DEVICE S summand(S x, S y) {
    return Function::product == PairProduct::dot ? x * y : (x - y) * (x - y);
  }

  // Each slab of columns is summed by itself first, which keeps the rounding of wide rows small.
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
          for (int e = 0; e < step; ++e) sums[i][j] += summand(x[i][e], y[e]);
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
        S& total = memory_.pairs[0][row + i * kThreadRows][column + j * kThreadColumns];
        total = is_first ? sums[i][j] : total + sums[i][j];
      }
    }
  }

  FMGNN_DEVICE double finish_pair(int row, int column, const Function& function) {
    const int64_t i = first_x_ + row, j = y_tile_ * kTile + column;
    const S product = memory_.pairs[0][row][column];
    const S x = memory_.terms[0][row], y = memory_.terms[1][column];
    if constexpr (!Backward) {
      write_one(call_.out, i, j,
                function.fits(product, x, y)
                    ? function.value(product, x, y)
                    : S(exact_pair<Function>(call_, i, first_y_ + column, 0).value));
      return 0;
    } else {
      const S grad = read_one<S>(call_.grad, i, j);
      S& d_product = plan_.d_product[i * call_.columns + j];
      S &d_x = memory_.pairs[0][row][column], &d_y = memory_.pairs[Memory::last][row][column];
      if (function.fits(product, x, y)) {
        const PairAdjoint<S> d = function.adjoint(product, x, y, grad);
        d_product = d.product, d_x = d.x, d_y = d.y;
        return plan_.partials ? d.k : S{};
      }
      const ExactPair exact = exact_pair<Function>(call_, i, first_y_ + column, grad);
      d_product = exact.moves_points ? S(NAN) : S{};
      d_x = d_y = 0;
      return exact.d_k;
    }
  }

  // Takes the gradient of this thread's point's term on to ‖x‖² and to k.
  FMGNN_DEVICE double finish_point(const Function& function, double norm2) {
    S d_term{};
    for (int other = 0; other < (side_ ? rows_ : columns_); ++other) {
      d_term +=
          side_ ? memory_.pairs[Memory::last][other][point_] : memory_.pairs[0][point_][other];
    }
    const PointTerms<double> terms = function.terms(norm2);
    S* d_norm2 =
        side_
            ? plan_.d_y_norm2 + (batch_ * plan_.x_tiles + x_tile_) * call_.columns + y_tile_ * kTile
            : plan_.d_x_norm2 + (batch_ * plan_.y_tiles + y_tile_) * call_.rows + x_tile_ * kTile;
    d_norm2[point_] = S(d_term * terms.by_norm2);
    return d_term * terms.by_k;
  }

  const PairsPlan<S, Call>& plan_;
  const Call& call_;
  Memory& memory_;
  const int64_t batch_, x_tile_, y_tile_, first_x_, first_y_;
  const int rows_, columns_;
  const int side_, point_;  // the point that this thread looks after: side 0 is x, and 1 is y
};

template <class Function, class S, class Call, bool Backward>
__global__ void __launch_bounds__(kTileThreads)
    pairs_kernel(const __grid_constant__ PairsPlan<S, Call> plan) {
  const Function function(plan.call.k);
  const int64_t tiles = plan.call.batches * plan.x_tiles * plan.y_tiles;
  double d_k[1] = {};
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    d_k[0] += PairTile<Function, S, Call, Backward>(plan, tile).run(function);
  }
  if (!Backward || !plan.partials) return;

  auto& of_warps = shared_memory<PairsMemory<Function, S>>()->d_k;
  sum_lanes(d_k, 1, kWarp);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = d_k[0];
  __syncthreads();
  if (threadIdx.x != 0) return;
  double sum = 0;
  for (const double share : of_warps) sum += share;
  plan.partials[blockIdx.x] = sum;
}

}  // namespace fmgnn::gpu
