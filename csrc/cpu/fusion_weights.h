// The fusion's weights `lam [M, M]`, between a call's memory and the parameters of a formula.
#pragma once

#include "cpu/parallel.h"
#include "cpu/stage.h"
#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET {

template <class S>
void read_fusion_weights(const Rows& lam, int manifolds, Params<S>& params) {
  for (int n = 0; n < manifolds; ++n) {
    S row[kMaxManifolds + kLanes<S>];
    read_row(lam, n, 0, manifolds, row);
    for (int m = 0; m < manifolds; ++m) params.lam[n][m] = row[m];
  }
}

// In `sums`, the weights' gradients follow those of the curvatures.
inline void write_fusion_weight_gradients(const Rows& grad_lam, int manifolds,
                                          const TaskSums<double>& sums) {
  for (int n = 0; grad_lam.data && n < manifolds; ++n) {
    double row[kMaxManifolds + kLanes<double>] = {};
    sums.total(manifolds + n * manifolds, manifolds, row);
    write_row(grad_lam, n, 0, manifolds, row);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
