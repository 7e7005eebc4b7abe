// Sums across blocks. Each block writes a partial sum of its own, and a second kernel adds them in
// a fixed order, so the same call on the same card gives the same bits.
#pragma once

#include "cuda/context.h"

namespace fmgnn::gpu {

struct Partials {
  const double* data;  // [count, rows, width]
  int64_t count, rows, width;
  Rows total;                    // [rows, width]; zeros if `count` is 0
  int64_t pitch = rows * width;  // from one partial sum to the next
};

void sum_partials(const Partials& partials, const Context& context);

}  // namespace fmgnn::gpu
