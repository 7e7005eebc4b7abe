// Any row op, forward or backward. Only the work on one block is compiled for each op. The loop
// around it, with its threads, dtypes and sums, is compiled once (row_kernel.cpp).
#pragma once

#include "cpu/lane_block.h"

namespace fmgnn::FMGNN_TARGET {

inline constexpr int kMaxParams = kMaxManifolds + kMaxManifolds * kMaxManifolds;

// What the loop and an op exchange for one block.
template <class S>
struct BlockWork {
  int64_t width;
  Params<S> params;
  Block<S> x, y, z, grad;
  Block<S> to_x, to_y, to_z;  // as in RowBlock::combine
  Prefetcher::Range next_x, next_y, next_grad;
  Vec<S> number;                // as in RowState
  Vec<S> d_params[kMaxParams];  // each block adds to them
};

// A pass, as far as the loop needs to know it. The names are those of RowShape.
template <class S>
struct AnyPass {
  void (*run_block)(BlockWork<S>&);
  int from_x, outputs, sources, k_count, params;
  bool has_y, has_bias, has_z, has_lam;
};

template <class S>
void run_pass(const AnyPass<S>& pass, const RowCall& call, int threads);

template <class Pass, class S>
void run_block(BlockWork<S>& work) {
  using Op = typename Pass::Op;
  constexpr bool has_grad = Pass::backward && Op::outputs > 0;
  RowBlock<Pass, S> block(work.width);
  block.x = work.x;
  if constexpr (Op::second != Second::none) block.y = work.y;
  if constexpr (Op::has_z) block.z = work.z;
  if constexpr (has_grad) block.grad = work.grad;
  if constexpr (Pass::backward && Op::outputs == 0) block.state.number = work.number;

  // The compiler drops the steps of a range that it knows to be empty.
  constexpr bool y_has_rows = Op::second != Second::none && !Op::has_bias;
  Prefetcher ahead(work.next_x, has_grad ? work.next_grad : Prefetcher::Range{},
                   y_has_rows ? work.next_y : Prefetcher::Range{});
  block.multiply(ahead);
  block.find_coefficients(work.params);
  if constexpr (Pass::targets == 0) {
    work.number = block.state.number;
  } else {
    block.combine(work.to_x, work.to_y, work.to_z, ahead);
  }
  for (int i = 0; Pass::backward && i < Op::params; ++i) work.d_params[i] += block.d_param(i);
}

template <class Op>
void run_row_op(const RowCall& call, int threads) {
  static_assert(Op::k_count <= kMaxManifolds && Op::params <= kMaxParams);
  with_pass<Op>(call, [&]<class Pass, class S>() {
    run_pass<S>({.run_block = run_block<Pass, S>,
                 .from_x = Op::from_x,
                 .outputs = Op::outputs,
                 .sources = Pass::sources,
                 .k_count = Op::k_count,
                 .params = Op::params,
                 .has_y = Op::second != Second::none,
                 .has_bias = Op::has_bias,
                 .has_z = Op::has_z,
                 .has_lam = Op::has_lam},
                call, threads);
  });
}

}  // namespace fmgnn::FMGNN_TARGET
