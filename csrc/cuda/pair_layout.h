// What the two kernels of an all-pairs op share. A block takes a tile of 64 × 64 numbers, and each
// of its 8 × 16 threads keeps 8 × 4 of them in registers.
#pragma once

#include "cuda/elements.h"
#include "math/pair_function.h"

namespace fmgnn::gpu {

inline constexpr int kTile = 64, kOwnRows = 8, kOwnColumns = 4;
inline constexpr int kThreadRows = kTile / kOwnRows, kThreadColumns = kTile / kOwnColumns;
inline constexpr int kTileThreads = kThreadRows * kThreadColumns;

// Some columns of 64 points. Rows an odd number of Wides apart fall into different banks.
template <class S, int Columns>
struct alignas(Wide) PointTile {
  S at[kTile][Columns + sizeof(Wide) / sizeof(S)];

  // Zeros stand in for the points past `count` and the columns past `width`.
  FMGNN_DEVICE void load(const Rows& points, int64_t first, int count, int64_t first_column,
                         int64_t width) {
    constexpr int chunks = Columns / kChunk<S>;
    FMGNN_UNROLL
    for (int round = 0; round < kTile * chunks / kTileThreads; ++round) {
      const int i = round * kTileThreads + threadIdx.x;
      const int point = i / chunks, column = i % chunks * kChunk<S>;
      S values[kChunk<S>] = {};
      if (point < count && first_column + column < width) {
        read_chunk(points, first + point, first_column + column, width, values);
      }
      write_packed<S>(&at[point][column], values);
    }
  }
};

// For the rare pair that does not fit a tile: one thread reads both points again, in double.
FMGNN_DEVICE PairProducts<double> exact_products(const Rows& x, int64_t i, const Rows& y, int64_t j,
                                                 int64_t width) {
  PairProducts<double> sum{};
  FMGNN_ROLLED
  for (int64_t column = 0; column < width; ++column) {
    const double a = read_one<double>(x, i, column), b = read_one<double>(y, j, column);
    sum = {sum.xx + a * a, sum.xy + a * b, sum.yy + b * b, sum.difference2 + (a - b) * (a - b)};
  }
  return sum;
}

}  // namespace fmgnn::gpu
