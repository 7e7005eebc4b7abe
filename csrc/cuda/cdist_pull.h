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
struct OwnColumns {
  S at[kOwnColumns];
};

// Half the gradient of own point i from the marked pairs of one tile. Its two terms may cancel, so
// they are joined in double.
template <class S>
__device__ FMGNN_OUT_OF_LINE OwnColumns<S> exact_pull(const PullPlan<S>& plan, int64_t batch,
                                                      int64_t i, int64_t tile, int64_t column) {
  const int64_t own = batch * plan.own.count + i, width = plan.call.width;
  const int64_t end = tile * kTile + piece(plan.other.count, tile * kTile, kTile);
  OwnColumns<S> sum{};
  for (int64_t j = tile * kTile; j < end; ++j) {
    if (const S pull = plan.pull_of(batch, i, j); pull == pull) continue;
    const int64_t other = batch * plan.other.count + j;
    const auto products = exact_products(plan.own.points, own, plan.other.points, other, width);
    const auto d =
        Distance<double>(products, metric_of(plan.call.k))
            .back(read_one<double>(plan.call.grad, plan.row(batch, i, j), plan.column(i, j)));
    FMGNN_UNROLL
    for (int c = 0; c < kOwnColumns; ++c) {
      if (column + c >= width) break;
      const double a = read_one<double>(plan.own.points, own, column + c);
      const double b = read_one<double>(plan.other.points, other, column + c);
      sum.at[c] += S(d.gap2 * (a - b) + d.xx * a);
    }
  }
  return sum;
}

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

    S radial{};  // of own point threadIdx.x
    for (int64_t tile = split_; tile < plan_.other.tiles; tile += plan_.splits) {
      const int others = piece(plan_.other.count, tile * kTile, kTile);
      __syncthreads();
      load_points(plan_.other, tile * kTile, others);
      if (int(threadIdx.x) < owns_) {
        const int64_t share = batch_ * plan_.other.tiles + tile;
        radial += plan_.radial[share * plan_.own.count + first_own_ + threadIdx.x];
      }
      const bool has_marks = __syncthreads_or(load_pull(tile, others));
      add_tile(others);
      if (has_marks) add_marked(tile);
    }
    if (threadIdx.x < kTile) memory_.radial[threadIdx.x] = radial;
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
    FMGNN_UNROLL
    for (int round = 0; round < kTile / lines_at_once; ++round) {
      const int line = round * lines_at_once + threadIdx.x / kTile;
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

  FMGNN_DEVICE void add_marked(int64_t tile) {
    FMGNN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      if (!is_live(i)) break;
      const OwnColumns<S> exact =
          exact_pull(plan_, batch_, first_own_ + row_ + i, tile, first_column_ + column_);
      FMGNN_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) sums_[i][c] += exact.at[c];
    }
  }

  // By way of shared memory, so that adjacent threads write adjacent elements.
  FMGNN_DEVICE void store() {
    FMGNN_UNROLL
    for (int i = 0; i < kOwnRows; ++i) {
      FMGNN_UNROLL
      for (int c = 0; c < kOwnColumns; ++c) {
        sums_[i][c] = 2 * (sums_[i][c] + memory_.radial[row_ + i] * own_[i][c]);
      }
      write_packed<S>(&memory_.points.at[row_ + i][column_], sums_[i]);
    }
    __syncthreads();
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
