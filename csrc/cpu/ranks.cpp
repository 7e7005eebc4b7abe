// For each pair of a query and a target, 1 + the number of points that lie closer to the query.
#include "generated/calls/ranks.h"

#include "cpu/closer_rows.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

void write_zero_gradients(const RanksCall& call) {
  clear_rows(call.grad_x, call.rows), clear_rows(call.grad_y, call.columns);
  clear_rows(call.grad_bias, call.columns);
  if (call.grad_k) std::fill_n(call.grad_k, call.factors, 0.0);
}

}  // namespace

void ranks(const RanksCall& call, int threads) {
  if (call.grad.data) return write_zero_gradients(call);
  Ranks(call).write(threads);
}

}  // namespace fmgnn::FMGNN_TARGET
