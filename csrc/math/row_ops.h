// From the name in a call to the op's type: the one list of row ops for all C++ back ends.
#pragma once

#include <stdexcept>

#include "math/fuse.h"
#include "math/point_ops.h"

namespace fmgnn::FMGNN_TARGET {

// Calls `run.template operator()<M>()`.
template <class Run>
void with_manifolds(int manifolds, Run run) {
  switch (manifolds) {
    case 1:
      return run.template operator()<1>();
    case 2:
      return run.template operator()<2>();
    case 3:
      return run.template operator()<3>();
    case 4:
      return run.template operator()<4>();
  }
  throw std::invalid_argument("the number of manifolds must be from 1 to 4");
}

// Calls `run.template operator()<Op>()`.
template <class Run>
void with_row_op(const RowCall& call, Run run) {
  with_manifolds(call.manifolds, [&]<int M>() {
    switch (call.op) {
      case RowOp::expmap0:
        return run.template operator()<Radial<ExpMap>>();
      case RowOp::logmap0:
        return run.template operator()<Radial<LogMap>>();
      case RowOp::project:
        return run.template operator()<Radial<ProjectMap>>();
      case RowOp::mobius_add:
        return run.template operator()<MobiusAdd>();
      case RowOp::dist:
        return run.template operator()<Dist>();
      case RowOp::fuse:
        return run.template operator()<Fuse<M, M, false>>();
      case RowOp::fuse_tangent:
        return run.template operator()<Fuse<M, M, true>>();
      case RowOp::fuse_shared_tangent:
        return run.template operator()<Fuse<M, 1, true>>();
    }
  });
}

// Calls `run.template operator()<Pass, S>()`, with S the type that the call is computed in.
template <class Run>
void with_row_pass(const RowCall& call, Run run) {
  with_row_op(call, [&]<class Op>() {
    const auto in_type = [&]<class S>() {
      if (call.grad.data) return run.template operator()<Backward<Op>, S>();
      run.template operator()<Forward<Op>, S>();
    };
    if constexpr (!Op::needs_double) {
      // On a line, opposed points cancel in the Gram matrix far more often than in a plane.
      if (call.x.dtype != DType::float64 && call.width > 1)
        return in_type.template operator()<float>();
    }
    in_type.template operator()<double>();
  });
}

}  // namespace fmgnn::FMGNN_TARGET
