// The second kernel of an all-pairs op's backward pass, for x and then, with the roles swapped,
// for y. With ‖x - y‖² as the product, it computes
//
//     gradient[i] = 2 Σ_j d_product[i, j] (own_i - other_j) + 2 d_norm2[i] own_i
//
// The differences are formed directly here too, since a close pair has a large d_product.
#pragma once

#include "cuda/pair_layout.h"

namespace fmgnn::gpu {

// One of the two sets of points.
struct Side {
  Rows points;
  int64_t count, tiles;  // in one batch
};

// A block's job is 64 own points × 64 columns, over every `splits`th tile of the other points.
template <class S, class Call>
struct GradientPlan {
  Call call;
  bool owns_x;
  Side own, other;
  const S* d_product;
  const S* d_norm2;  // [batches, other.tiles, own.count]
  int64_t slabs, splits;
  Rows result;  // [splits, batches * own.count, width]

  FMGNN_INLINE int64_t jobs() const { return call.batches * own.tiles * slabs * splits; }

  // The row and the column of a pair, in `d_product` and in the incoming gradient.
  FMGNN_DEVICE int64_t row(int64_t batch, int64_t i, int64_t j) const {
    return batch * call.rows + (owns_x ? i : j);
  }
  FMGNN_DEVICE int64_t column(int64_t i, int64_t j) const { return owns_x ? j : i; }
  FMGNN_DEVICE S d_product_of(int64_t batch, int64_t i, int64_t j) const {
    return d_product[row(batch, i, j) * call.columns + column(i, j)];
  }
};

template <class S>
struct GradientMemory {
  PointTile<S, kTile> points;     // [point][column]
  PointTile<S, kTile> d_product;  // [other][own]
  S d_norm2[kTile];
};

template <class Function, class S, class Call>
class GradientJob {
 public:
  FMGNN_DEVICE GradientJob(const GradientPlan<S, Call>& plan, int64_t job)
      : plan_(plan),
        memory_(*shared_memory<GradientMemory<S>>()),
        first_column_(job % plan.slabs * kTile),
        first_own_(job / plan.slabs % plan.own.tiles * kTile),
        split_(job / plan.slabs / plan.own.tiles % plan.splits),
        batch_(job / plan.slabs / plan.own.tiles / plan.splits),
        owns_(piece(plan.own.count, first_own_, kTile)),
        row_(threadIdx.x / kThreadColumns * kOwnRows),
        column_(threadIdx.x % kThreadColumns * kOwnColumns) {}

  FMGNN_DEVICE void run() {
    __syncthreads();
    load_points(plan_.own, first_own_, owns_);
    __syncthreads();
    FMGNN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      read_packed<S>(&memory_.points.at[row_ + i][column_], own_[i]);
    }

    if (threadIdx.x < kTile) memory_.d_norm2[threadIdx.x] = 0;
    int64_t first_marked = plan_.other.tiles, last_marked = -1;
    for (int64_t tile = split_; tile < plan_.other.tiles; tile += plan_.splits) {
      const int others = piece(plan_.other.count, tile * kTile, kTile);
      __syncthreads();
      load_points(plan_.other, tile * kTile, others);
      if (int(threadIdx.x) < owns_) {
        const int64_t share = batch_ * plan_.other.tiles + tile;
        memory_.d_norm2[threadIdx.x] +=
            plan_.d_norm2[share * plan_.own.count + first_own_ + threadIdx.x];
      }
      if (__syncthreads_or(load_d_product(tile, others))) {
        last_marked = tile;
        if (first_marked > tile) first_marked = tile;
      }
      add_tile(others);
    }
    __syncthreads();
    share_sums();
    for (int64_t tile = first_marked; tile <= last_marked; tile += plan_.splits) add_marked(tile);
    __syncthreads();
    store();
  }

 private:
  FMGNN_DEVICE void load_points(const Side& side, int64_t first, int count) {
    memory_.points.load(side.points, batch_ * side.count + first, count, first_column_,
                        plan_.call.width);
  }

  // Adjacent threads read adjacent pairs, whichever side is the own. Returns whether this thread
  // met a pair that is marked as not fitting a tile.
  FMGNN_DEVICE bool load_d_product(int64_t tile, int others) {
    constexpr int lines_at_once = kTileThreads / kTile;
    const int column = threadIdx.x % kTile;
    bool has_marks = false;
    FMGNN_UNROLL_BY_8
    for (int line = threadIdx.x / kTile; line < kTile; line += lines_at_once) {
      const int i = plan_.owns_x ? line : column, j = plan_.owns_x ? column : line;
      S d_product{};
      if (i < owns_ && j < others)
        d_product = plan_.d_product_of(batch_, first_own_ + i, tile * kTile + j);
      has_marks |= d_product != d_product;
      memory_.d_product.at[j][i] = d_product == d_product ? d_product : S{};
    }
    return has_marks;
  }

  FMGNN_DEVICE void add_tile(int others) {
    if (!is_live(0)) return;
    for (int j = 0; j < others; ++j) {
      S other[kOwnColumns], d_product[kOwnRows];
      read_packed<S>(&memory_.points.at[j][column_], other);
      read_packed<S>(&memory_.d_product.at[j][row_], d_product);
      FMGNN_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        FMGNN_UNROLL
        for (int c = 0; c < kOwnColumns; ++c) {
          sums_[i][c] += d_product[i] * half_slope<Function::product>(own_[i][c], other[c]);
        }
      }
    }
  }

  // The gradient moves to shared memory, in place of the points.
  FMGNN_DEVICE void share_sums() {
    FMGNN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      FMGNN_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) {
        sums_[i][c] = 2 * (sums_[i][c] + memory_.d_norm2[row_ + i] * own_[i][c]);
      }
      write_packed<S>(&memory_.points.at[row_ + i][column_], sums_[i]);
    }
  }

  FMGNN_DEVICE void add_marked(int64_t tile) {
    const int64_t end = tile * kTile + piece(plan_.other.count, tile * kTile, kTile);
    for (int i = 0; i < kOwnRows && is_live(i); ++i) {
      for (int64_t j = tile * kTile; j < end; ++j) {
        const S d_product = plan_.d_product_of(batch_, first_own_ + row_ + i, j);
        if (d_product == d_product) continue;
        add_exact(first_own_ + row_ + i, j, &memory_.points.at[row_ + i][column_]);
      }
    }
  }

  // The two parts of a marked pair's gradient may cancel, so they are joined in double.
  FMGNN_DEVICE void add_exact(int64_t i, int64_t j, S* gradient) const {
    const int64_t own = batch_ * plan_.own.count + i, other = batch_ * plan_.other.count + j;
    const int64_t width = plan_.call.width, column = first_column_ + column_;
    PairProducts<double> products =
        exact_products(plan_.own.points, own, plan_.other.points, other, width);
    const bool swapped = !Function::symmetric && !plan_.owns_x;
    if (swapped) products = {products.yy, products.xy, products.xx, products.difference2};
    const ExactAdjoint<double> d =
        Function(plan_.call.k)
            .exact_adjoint(products, read_one<double>(plan_.call.grad, plan_.row(batch_, i, j),
                                                      plan_.column(i, j)));
    const double d_norm2 = swapped ? d.yy : d.xx;
    FMGNN_ROLLED
    for (int c = 0; c < piece(width, column, kOwnColumns); ++c) {
      const double a = read_one<double>(plan_.own.points, own, column + c);
      const double b = read_one<double>(plan_.other.points, other, column + c);
      gradient[c] += S(2 * (d.product * half_slope<Function::product>(a, b) + d_norm2 * a));
    }
  }

  // Adjacent threads write adjacent elements.
  FMGNN_DEVICE void store() const {
    const int64_t first = (split_ * plan_.call.batches + batch_) * plan_.own.count + first_own_;
    const int column = threadIdx.x % kTile;
    if (first_column_ + column >= plan_.call.width) return;
    for (int i = threadIdx.x / kTile; i < owns_; i += kTileThreads / kTile) {
      write_one<double>(plan_.result, first + i, first_column_ + column,
                        memory_.points.at[i][column]);
    }
  }

  FMGNN_DEVICE bool is_live(int i) const {
    return row_ + i < owns_ && first_column_ + column_ < plan_.call.width;
  }

  const GradientPlan<S, Call>& plan_;
  GradientMemory<S>& memory_;
  const int64_t first_column_, first_own_, split_, batch_;
  const int owns_, row_, column_;
  S own_[kOwnRows][kOwnColumns], sums_[kOwnRows][kOwnColumns] = {};
};

template <class Function, class S, class Call>
__global__ void __launch_bounds__(kTileThreads)
    gradient_kernel(const __grid_constant__ GradientPlan<S, Call> plan) {
  for (int64_t job = blockIdx.x; job < plan.jobs(); job += gridDim.x) {
    GradientJob<Function, S, Call>(plan, job).run();
  }
}

}  // namespace fmgnn::gpu
