// The row ops that the model is made of.
#include "cpu/row_pass.h"
#include "math/row_ops.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

template <class S>
Params<S> params_of(const RowCall& call) {
  Params<S> params = make_params<S>(call.k, call.manifolds, call.x.dtype);
  for (int n = 0; call.lam.data && n < call.manifolds; ++n) {
    S row[kMaxManifolds + kLanes<S>];
    read_row(call.lam, n, 0, call.manifolds, row);
    for (int m = 0; m < call.manifolds; ++m) params.lam[n][m] = row[m];
  }
  return params;
}

}  // namespace

void row_op(const RowCall& call, int threads) {
  with_row_pass(call,
                [&]<class Pass, class S>() { run_pass<Pass>(call, params_of<S>(call), threads); });
}

}  // namespace fmgnn::FMGNN_TARGET
