// The matrix product of operands that are in cache, in register tiles. Unlike BLAS it packs
// nothing, so it pays from a single block of rows on.
#pragma once

#include "cpu/stage.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
struct Matrix {
  S* data;
  int64_t row_stride, column_stride = 1;

  static Matrix of(const Block<S>& block) { return {block.row[0], block.row[1] - block.row[0]}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  FMGNN_INLINE S* row(int64_t r) const { return data + r * row_stride; }
};

// The vectors across a tile of four rows. With its sums, they and a broadcast fit the registers.
inline constexpr int kTileVectors = kRegisters == 32 ? 4 : 3;

struct MultiplyAdd {
  template <class V>
  static FMGNN_INLINE void add(V& sums, V a, V b) {
    sums += a * b;
  }
};

// c = a b, or c += a b, with a [rows, depth]. The rows of b and c are dense, `pitch` long.
template <class S, class Instruction = MultiplyAdd>
struct Product {
  Matrix<S> a, b, c;
  int64_t rows, depth, pitch;
  bool adds = false;

  void run(Prefetcher& ahead) const {
    int64_t column = 0;
    for (; column + kTileVectors * lanes <= pitch; column += kTileVectors * lanes) {
      strip<low, kTileVectors>(column, ahead);
    }
    const int64_t rest = (pitch - column) / lanes;
    if (rest == 3) strip<low, 3>(column, ahead);
    if (rest == 2) strip<kRegisters == 32 ? tall : low, 2>(column, ahead);
    if (rest == 1) strip<tall, 1>(column, ahead);
  }

 private:
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int low = lanes < 4 ? lanes : 4, tall = lanes < 8 ? lanes : 8;
  static constexpr int kSteps = 4;  // between two requests to memory

  template <int Rows, int Vectors>
  __attribute__((noinline)) void strip(int64_t column, Prefetcher& ahead) const {
    const Product p = *this;  // stores through `to` could alias the members
    for (int64_t first = 0; first < p.rows; first += Rows) {
      const int64_t last = smaller(Rows, p.rows - first) - 1;  // spare rows repeat it
      const S* left[Rows] = {p.a.row(first)};
      FMGNN_UNROLL
      for (int r = 1; r < Rows; ++r) left[r] = left[r - 1] + (r <= last ? p.a.row_stride : 0);
      V sums[Rows][Vectors] = {};
      const S* right = p.b.data + column;
      int64_t at = 0;
      const auto step = [&]() __attribute__((always_inline)) {
        FMGNN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          Instruction::add(sums[r][v], splat<V>(left[r][at]), load<S>(right + v * lanes));
        }
        at += p.a.column_stride, right += p.b.row_stride;
        asm("" : "+r"(at), "+r"(right));  // or GCC gives each unrolled load its own register
      };
      int64_t remaining = p.depth;
      if (!ahead.done()) {
        for (; remaining >= kSteps; remaining -= kSteps) {
          ahead.step();
          FMGNN_UNROLL
          for (int i = 0; i < kSteps; ++i) step();
        }
      }
      for (; remaining > 0; --remaining) step();
      S* to = p.c.row(first) + column;
      FMGNN_UNROLL
      for (int r = 0; r < Rows; ++r, to += p.c.row_stride) {
        if (r > last) break;
        FMGNN_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          p.adds ? add_to(to + v * lanes, sums[r][v]) : store(to + v * lanes, sums[r][v]);
        }
      }
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
