// What a kernel is called with: plain structs, the same for every instruction set and device.
// generate.py writes them from the op table. All row ops share RowCall; any other op `some_op` has
// a SomeOpCall, in generated/calls/some_op.h. The fields are:
//
//     an int64_t for each size that the op's shapes name, such as `rows` and `width`
//     `rows_of_k`, `rows_of_scalar`: the length of such an argument of shape `rows|1`, else 0
//     each option and tensor argument by its name, but a row op's vectors are x, y and z, its
//         scalar is `scalar`, and its options lie in `options`
//     `out`, the result; if that is indices, a plain array, and there is no `grad`
//     `grad`, the incoming gradient, which selects the backward pass if it is set
//     `grad_x` for each differentiable argument x, in the dtype of x; null if it is not wanted
//
// The caller has checked all but the values of indices, and owns all memory. No result is empty.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "generated/limits.h"

namespace fmgnn {

enum class DType { float64, float32, bfloat16, float16 };

// Rows of adjacent elements, `stride` elements apart; a stride of 0 repeats one row, as for a bias.
// A row spans all axes but the first, or all but two if the first is `batches`.
// Null `data` marks an operand that is absent, or a gradient that is not wanted.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 0;
};

}  // namespace fmgnn
