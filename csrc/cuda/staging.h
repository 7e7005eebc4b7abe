// A warp's coalesced copies between an operand and its tile in shared memory, in the operand's
// dtype.
#pragma once

#include "cuda/elements.h"

namespace fmgnn::gpu {

// An operand's place in shared memory, in bytes: [row][vector][column].
struct Shelf {
  int offset, row_pitch, vector_pitch;

  FMGNN_DEVICE char* at(int row, int vector = 0) const {
    return shared_memory<char>() + offset + row * row_pitch + vector * vector_pitch;
  }
};

// Some columns of every vector of some rows.
struct Window {
  int64_t first_row, first_column, width;
  int rows, columns;
};

// Calls `move(shared, global)` on each Unit of the window. Adjacent lanes take adjacent units, and
// where a vector has few units the warp takes several rows at once.
template <class Unit, class Move>
FMGNN_DEVICE void for_each_unit(const Rows& operand, const Shelf& shelf, const Window& window,
                                int vectors, Move move) {
  const int size = size_of(operand.dtype), units = window.columns * size / int{sizeof(Unit)};
  const int shift = units > kWarp / 2 ? 5 : 32 - __clz(units - 1);  // lanes to a row: 2^shift
  const int first_row = threadIdx.x >> shift, row_step = kWarp >> shift;
  const int64_t vector_bytes = window.width * size, step_bytes = row_step * operand.stride * size;
  FMGNN_ROLLED
  for (int unit = threadIdx.x & ((1 << shift) - 1); unit < units; unit += kWarp) {
    char* global = address(operand, window.first_row + first_row, window.first_column);
    FMGNN_ROLLED
    for (int row = first_row; row < window.rows; row += row_step, global += step_bytes) {
      for (int vector = 0; vector < vectors; ++vector) {
        move(reinterpret_cast<Unit*>(shelf.at(row, vector)) + unit,
             reinterpret_cast<Unit*>(global + vector * vector_bytes) + unit);
      }
    }
  }
}

struct MoveIn {
  template <class Unit>
  FMGNN_DEVICE void operator()(Unit* shared, const Unit* global) const {
    if constexpr (sizeof(Unit) >= 4) {
      start_copy(shared, global);
    } else {
      *shared = *global;  // too small for an asynchronous copy
    }
  }
};

struct MoveOut {
  template <class Unit>
  FMGNN_DEVICE void operator()(const Unit* shared, Unit* global) const {
    *global = *shared;
  }
};

// Whether every vector of the operand starts and ends at a multiple of the Unit.
template <class Unit>
FMGNN_DEVICE bool is_made_of(const Rows& operand, int64_t width) {
  const uintptr_t spacing = (operand.stride | width) * size_of(operand.dtype);
  return (uintptr_t(operand.data) | spacing) % sizeof(Unit) == 0;
}

// Odd widths and unaligned operands. One copy of this serves all operands of a kernel.
template <class Move>
__device__ FMGNN_OUT_OF_LINE void move_narrow(Rows operand, Shelf shelf, Window window,
                                              int vectors) {
  if (is_made_of<uint32_t>(operand, window.width)) {
    for_each_unit<uint32_t>(operand, shelf, window, vectors, Move{});
  } else {
    for_each_unit<uint16_t>(operand, shelf, window, vectors, Move{});
  }
}

template <class Move, int Vectors>
FMGNN_DEVICE void move_window(const Rows& operand, const Shelf& shelf, const Window& window) {
  if (is_made_of<Wide>(operand, window.width)) {
    for_each_unit<Wide>(operand, shelf, window, Vectors, Move{});
  } else {
    move_narrow<Move>(operand, shelf, window, Vectors);
  }
}

// Starts to fill the shelf, and pads each vector with zeros to a whole number of chunks.
template <int Vectors, int Chunk>
FMGNN_DEVICE void stage(const Rows& operand, const Shelf& shelf, const Window& window) {
  move_window<MoveIn, Vectors>(operand, shelf, window);
  if (window.columns % Chunk == 0) return;
  const int size = size_of(operand.dtype), end = ceil_div(window.columns, Chunk) * Chunk * size;
  FMGNN_ROLLED
  for (int line = threadIdx.x; line < window.rows * Vectors; line += kWarp) {
    char* vector = shelf.at(line / Vectors, line % Vectors);
    FMGNN_ROLLED
    for (int byte = window.columns * size; byte < end; ++byte) vector[byte] = 0;
  }
}

template <int Vectors>
FMGNN_DEVICE void unstage(const Rows& operand, const Shelf& shelf, const Window& window) {
  if (operand.data) move_window<MoveOut, Vectors>(operand, shelf, window);
}

}  // namespace fmgnn::gpu
