// The second kernel of cdist's backward pass, for x and then, with the roles swapped, for y:
//
//     gradient[i] = 2 Σ_j pull[i, j] (own_i - other_j) + 2 radial[i] own_i
//
// The differences are formed directly here too, since a close pair has a large pull.
#pragma once

#include "cuda/cdist_tile.h"

namespace fmgnn::gpu {

// One of the two sets of points.
struct Side {
  Rows points;
  int64_t count, tiles;  // in one batch
};

// A block's job is 64 own points × 64 columns, over every `splits`th tile of the other points.
template <class S>
struct PullPlan {
  CdistCall call;
  bool owns_x;
  Side own, other;
  const S* pull;
  const S* radial;  // [batches, other.tiles, own.count]
  int64_t slabs, splits;
  Rows result;  // [splits, batches * own.count, width]

  FMGNN_INLINE int64_t jobs() const { return call.batches * own.tiles * slabs * splits; }

  // The row and the column of a pair, in `pull` and in the incoming gradient.
  FMGNN_DEVICE int64_t row(int64_t batch, int64_t i, int64_t j) const {
    return batch * call.rows + (owns_x ? i : j);
  }
  FMGNN_DEVICE int64_t column(int64_t i, int64_t j) const { return owns_x ? j : i; }
  FMGNN_DEVICE S pull_of(int64_t batch, int64_t i, int64_t j) const {
    return pull[row(batch, i, j) * call.columns + column(i, j)];
  }
};

template <class S>
struct PullMemory {
  PointTile<S, kTile> points;  // [point][column]
  PointTile<S, kTile> pull;    // [other][own]
  S radial[kTile];
};

template <class S>
class PullJob {
 public:
  FMGNN_DEVICE PullJob(const PullPlan<S>& plan, int64_t job)
      : plan_(plan),
        memory_(*shared_memory<PullMemory<S>>()),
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

    if (threadIdx.x < kTile) memory_.radial[threadIdx.x] = 0;
    int64_t first_marked = plan_.other.tiles, last_marked = -1;
    for (int64_t tile = split_; tile < plan_.other.tiles; tile += plan_.splits) {
      const int others = piece(plan_.other.count, tile * kTile, kTile);
      __syncthreads();
      load_points(plan_.other, tile * kTile, others);
      if (int(threadIdx.x) < owns_) {
        const int64_t share = batch_ * plan_.other.tiles + tile;
        memory_.radial[threadIdx.x] +=
            plan_.radial[share * plan_.own.count + first_own_ + threadIdx.x];
      }
      if (__syncthreads_or(load_pull(tile, others))) {
        last_marked = tile;
        if (first_marked > tile) first_marked = tile;
      }
      add_tile(others);
    }
    __syncthreads();
    spread_sums();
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
  // met a marked pair.
  FMGNN_DEVICE bool load_pull(int64_t tile, int others) {
    constexpr int lines_at_once = kTileThreads / kTile;
    const int column = threadIdx.x % kTile;
    bool has_marks = false;
    FMGNN_UNROLL_BY_8
    for (int line = threadIdx.x / kTile; line < kTile; line += lines_at_once) {
      const int i = plan_.owns_x ? line : column, j = plan_.owns_x ? column : line;
      S pull{};
      if (i < owns_ && j < others) pull = plan_.pull_of(batch_, first_own_ + i, tile * kTile + j);
      has_marks |= pull != pull;
      memory_.pull.at[j][i] = pull == pull ? pull : S{};
    }
    return has_marks;
  }

  FMGNN_DEVICE void add_tile(int others) {
    if (!is_live(0)) return;
    for (int j = 0; j < others; ++j) {
      S other[kOwnColumns], pull[kOwnRows];
      read_packed<S>(&memory_.points.at[j][column_], other);
      read_packed<S>(&memory_.pull.at[j][row_], pull);
      FMGNN_UNROLL
      for (int i = 0; i < kOwnRows; ++i) {
        FMGNN_UNROLL
        for (int c = 0; c < kOwnColumns; ++c) sums_[i][c] += pull[i] * (own_[i][c] - other[c]);
      }
    }
  }

  // The gradient moves to shared memory, in place of the points.
  FMGNN_DEVICE void spread_sums() {
    FMGNN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      FMGNN_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) {
        sums_[i][c] = 2 * (sums_[i][c] + memory_.radial[row_ + i] * own_[i][c]);
      }
      write_packed<S>(&memory_.points.at[row_ + i][column_], sums_[i]);
    }
  }

  FMGNN_DEVICE void add_marked(int64_t tile) {
    const int64_t end = tile * kTile + piece(plan_.other.count, tile * kTile, kTile);
    for (int i = 0; i < kOwnRows && is_live(i); ++i) {
      for (int64_t j = tile * kTile; j < end; ++j) {
        const S pull = plan_.pull_of(batch_, first_own_ + row_ + i, j);
        if (pull != pull)
          add_exact(first_own_ + row_ + i, j, &memory_.points.at[row_ + i][column_]);
      }
    }
  }

  // The two terms of such a pair may cancel, so they are joined in double.
  FMGNN_DEVICE void add_exact(int64_t i, int64_t j, S* gradient) const {
    const int64_t own = batch_ * plan_.own.count + i, other = batch_ * plan_.other.count + j;
    const int64_t width = plan_.call.width, column = first_column_ + column_;
    const Distance<double> distance(
        exact_products(plan_.own.points, own, plan_.other.points, other, width),
        metric_of(plan_.call.k));
    const auto d = distance.back(
        read_one<double>(plan_.call.grad, plan_.row(batch_, i, j), plan_.column(i, j)));
    FMGNN_ROLLED
    for (int c = 0; c < piece(width, column, kOwnColumns); ++c) {
      const double a = read_one<double>(plan_.own.points, own, column + c);
      const double b = read_one<double>(plan_.other.points, other, column + c);
      gradient[c] += S(2 * (d.gap2 * (a - b) + d.xx * a));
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

  const PullPlan<S>& plan_;
  PullMemory<S>& memory_;
  const int64_t first_column_, first_own_, split_, batch_;
  const int owns_, row_, column_;
  S own_[kOwnRows][kOwnColumns], sums_[kOwnRows][kOwnColumns] = {};
};

template <class S>
__global__ void __launch_bounds__(kTileThreads)
    pull_kernel(const __grid_constant__ PullPlan<S> plan) {
  for (int64_t job = blockIdx.x; job < plan.jobs(); job += gridDim.x) PullJob<S>(plan, job).run();
}

}  // namespace fmgnn::gpu
