// How a pass of a row op is cut into tiles, and how a tile lies in shared memory.
#pragma once

#include <algorithm>

#include "cuda/staging.h"
#include "math/skeleton.h"

namespace fmgnn::gpu {

// The vectors of a row that lie on each shelf. Results overwrite the operands in place.
template <class Pass>
struct RowLayout {
  using Op = typename Pass::Op;
  static constexpr bool has_bias = Op::has_bias, has_y = Op::y_sign != 0;
  static constexpr bool sums_bias = has_bias && Pass::backward;
  static constexpr int grads = Pass::backward ? Op::outputs : 0;
  static constexpr int results = Pass::backward ? Op::from_x : Op::outputs;
  // The shelf of x holds x or the results, then the incoming gradients: all have one dtype.
  static constexpr int first_grad = std::max(Op::from_x, results), vectors = first_grad + grads;
};

struct RowPlan {
  RowCall call;
  int tile_rows;  // a power of two up to 32
  int slab;       // the columns that are in shared memory at once
  Shelf x, y, grad, bias_sum;
  int shared_bytes;
  int64_t sum_count;
  double* partials;  // [blocks, sum_count]
};

// A tile stays in shared memory from its inner products to its results, so that each row is read
// once. Wide rows therefore make short tiles, and only a row that outgrows a tile is read twice.
template <class Pass, class S>
RowPlan plan_rows(const RowCall& call) {
  using Layout = RowLayout<Pass>;
  // A multiprocessor of an H100 holds 15 tiles forward, and backward the 8 that its registers
  // allow. Both budgets hold 32 rows of three bfloat16 vectors 64 wide.
  constexpr int budget = (Pass::backward ? 26 : 13) * 1024;
  constexpr int granule = 8;  // columns that are whole chunks, and whole Wides in every dtype

  const int x_size = size_of(call.x.dtype), y_size = size_of(call.y.dtype);
  const auto most_columns = [&](int rows) {
    const int of_rows = rows * (Layout::vectors * x_size + Layout::has_y * y_size);
    const int of_bias = Layout::has_bias * y_size + Layout::sums_bias * int{sizeof(S)};
    return budget / (of_rows + of_bias) / granule * granule;
  };

  RowPlan plan{};
  plan.call = call;
  plan.tile_rows = kWarp;
  while (plan.tile_rows > 1 && most_columns(plan.tile_rows) < call.width) plan.tile_rows /= 2;
  plan.slab = ceil_div(piece(call.width, 0, most_columns(plan.tile_rows)), granule) * granule;

  plan.shared_bytes = ceil_div(sizeof(Params<S>), sizeof(Wide)) * sizeof(Wide);
  const auto add_shelf = [&](int rows, int vectors, int size) {
    // Rows an odd number of Wides apart fall into different banks.
    const int row_pitch = vectors * plan.slab * size | int{sizeof(Wide)};
    const Shelf shelf{plan.shared_bytes, rows > 1 ? row_pitch : 0, plan.slab * size};
    plan.shared_bytes += rows * row_pitch;
    return shelf;
  };
  plan.grad = plan.x = add_shelf(plan.tile_rows, Layout::vectors, x_size);
  plan.grad.offset += Layout::first_grad * plan.x.vector_pitch;
  if (Layout::has_y) plan.y = add_shelf(plan.tile_rows, 1, y_size);
  if (Layout::has_bias) plan.y = add_shelf(1, 1, y_size);
  if (Layout::sums_bias) plan.bias_sum = add_shelf(1, 1, sizeof(S));
  plan.sum_count = Pass::Op::params + Layout::has_bias * call.width;
  return plan;
}

}  // namespace fmgnn::gpu
