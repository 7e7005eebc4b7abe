// The skeleton of every row op (see math/skeleton.h), for one warp and a tile of up to 32 rows.
//
// Lane l owns row l % tile_rows. In a shorter tile several lanes share a row: each takes every
// (32 / tile_rows)th chunk, and a warp reduction hands all of them the row's inner products.
// So the scalar stage runs once for the tile, and its coefficients stay in the lanes that use them.
#pragma once

#include "cuda/tile_plan.h"

namespace fmgnn::gpu {

template <class Pass, class S>
class WarpTile {
  using Op = typename Pass::Op;
  using Layout = RowLayout<Pass>;
  static constexpr int chunk = kChunk<S>, sources = Pass::sources;

 public:
  FMGNN_DEVICE WarpTile(const RowPlan& plan, int64_t first_row)
      : plan_(plan),
        call_(plan.call),
        first_row_(first_row),
        rows_(piece(call_.rows, first_row, plan.tile_rows)),
        row_(threadIdx.x & (plan.tile_rows - 1)),
        first_column_(threadIdx.x / plan.tile_rows * chunk),
        column_step_(kWarp / plan.tile_rows * chunk) {}

  // Adds the gradients of the parameters to `sums`, the block's own, if it is not null.
  FMGNN_DEVICE void run(const Params<S>& params, double* sums) {
    RowState<Pass, S> state{};
    if constexpr (Op::outputs == 0 && Pass::backward) {
      if (is_live()) state.number = read_one<S>(call_.grad, first_row_ + row_, 0);
    }
    int64_t column = 0;
    for (;; column += plan_.slab) {
      load(window(column));
      add_dots(window(column), state);
      if (column + plan_.slab >= call_.width) break;
    }
    for (int bit = plan_.tile_rows; bit < kWarp; bit *= 2) {
      for_each_dot([&](int i, int j) {
        state.dots[i][j] += __shfl_xor_sync(kAllLanes, state.dots[i][j], bit);
      });
    }

    if constexpr (Op::numbers_by_row) {
      Pass::coefficients(of_own_row(params), state);
    } else {
      Pass::coefficients(params, state);
    }

    if constexpr (Pass::backward) {
      if constexpr (Op::numbers_by_row) write_own_gradients(state.d_params);
      if (sums) add_params(state.d_params, sums);
    }
    if constexpr (Pass::targets == 0) {
      if (int(threadIdx.x) < rows_) write_one(call_.out, first_row_ + row_, 0, state.number);
    } else {
      for (;; load(window(column))) {  // backwards, since the last slab is still there
        combine(window(column), state, sums != nullptr);
        store(window(column), sums);
        if ((column -= plan_.slab) < 0) break;
      }
    }
  }

 private:
  // Lanes past the last row compute on stale memory, and nothing of theirs is kept.
  FMGNN_DEVICE bool is_live() const { return row_ < rows_; }

  FMGNN_DEVICE Params<S> of_own_row(Params<S> params) const {
    const int64_t row = first_row_ + (is_live() ? row_ : 0);
    if (call_.rows_of_k > 1) set_curvature(params, call_.k[row]);
    if (Op::has_scalar && call_.rows_of_scalar > 1) {
      params.scalar = finite_or_nan(call_.scalar[row]);
    }
    return params;
  }

  // Of a k or a scalar that is given for each row.
  FMGNN_DEVICE void write_own_gradients(const S (&d_params)[Op::params]) const {
    if (int(threadIdx.x) >= rows_) return;
    const int64_t row = first_row_ + row_;
    if (call_.grad_k && call_.rows_of_k > 1) call_.grad_k[row] = d_params[0];
    if constexpr (Op::has_scalar) {
      if (call_.grad_scalar && call_.rows_of_scalar > 1) call_.grad_scalar[row] = d_params[1];
    }
  }

  FMGNN_DEVICE Window window(int64_t column) const {
    return {first_row_, column, call_.width, rows_, piece(call_.width, column, plan_.slab)};
  }

  template <class Visit>
  static FMGNN_DEVICE void for_each_dot(Visit visit) {
    FMGNN_UNROLL
    for (int i = 0; i < sources; ++i) {
      FMGNN_UNROLL
      for (int j = 0; j < sources; ++j) {
        if (i <= j && Pass::uses(i, j)) visit(i, j);
      }
    }
  }

  FMGNN_DEVICE void load(Window window) const {
    __syncwarp();
    stage<Op::from_x, chunk>(call_.x, plan_.x, window);
    if constexpr (Layout::grads > 0) stage<Layout::grads, chunk>(call_.grad, plan_.grad, window);
    if constexpr (Layout::has_bias) window.first_row = 0, window.rows = 1;
    if constexpr (Op::second != Second::none) stage<1, chunk>(call_.y, plan_.y, window);
    finish_copies();
    __syncwarp();
  }

  FMGNN_DEVICE void read_sources(int column, S (&values)[sources][chunk]) const {
    with_element<S>(call_.x.dtype, [&]<class E>(E) {
      FMGNN_UNROLL
      for (int i = 0; i < Op::from_x; ++i) {
        read_packed<E>(plan_.x.at(row_, i) + column * sizeof(E), values[i]);
      }
      FMGNN_UNROLL
      for (int i = Op::basis; i < sources; ++i) {
        read_packed<E>(plan_.grad.at(row_, i - Op::basis) + column * sizeof(E), values[i]);
      }
    });
    if constexpr (Op::second != Second::none) {
      with_element<S>(call_.y.dtype, [&]<class E>(E) {
        read_packed<E>(plan_.y.at(row_) + column * sizeof(E), values[Op::from_x]);
      });
    }
    if constexpr (Layout::has_y) {
      FMGNN_UNROLL
      for (int c = 0; c < chunk; ++c) values[2][c] = values[0][c] + S(Op::y_sign) * values[1][c];
    }
  }

  FMGNN_DEVICE void add_dots(const Window& window, RowState<Pass, S>& state) const {
    FMGNN_ROLLED
    for (int column = first_column_; column < window.columns; column += column_step_) {
      S values[sources][chunk];
      read_sources(column, values);
      FMGNN_UNROLL
      for (int c = 0; c < chunk; ++c) {
        for_each_dot([&](int i, int j) { state.dots[i][j] += values[i][c] * values[j][c]; });
      }
    }
  }

  // Lane p adds parameter p.
  FMGNN_DEVICE void add_params(S (&d_params)[Op::params], double* sums) const {
    sum_rows(d_params);
    S own{};
    FMGNN_UNROLL
    for (int p = 0; p < Op::params; ++p) own += select(p == int(threadIdx.x), d_params[p], S{});
    if (threadIdx.x < Op::params) sums[threadIdx.x] += own;
  }

  template <int N>
  FMGNN_DEVICE void sum_rows(S (&values)[N]) const {
    FMGNN_UNROLL
    for (int i = 0; i < N; ++i) values[i] = is_live() ? values[i] : S{};
    sum_lanes(values, 1, plan_.tile_rows);
  }

  // Replaces the operands in shared memory by the targets.
  FMGNN_DEVICE void combine(const Window& window, const RowState<Pass, S>& state,
                            bool wants_sums) const {
    FMGNN_ROLLED
    for (int start = 0; start < window.columns; start += column_step_) {  // all lanes, to shuffle
      const int column = start + first_column_;
      S targets[Pass::targets][chunk] = {};
      if (column < window.columns) {
        S values[sources][chunk];
        read_sources(column, values);
        FMGNN_UNROLL
        for (int t = 0; t < Pass::targets; ++t) {
          FMGNN_UNROLL
          for (int s = 0; s < sources; ++s) {
            FMGNN_UNROLL
            for (int c = 0; c < chunk; ++c)
              targets[t][c] += state.coefficients[t][s] * values[s][c];
          }
        }
        write_targets(column, targets);
      }
      if constexpr (Layout::sums_bias) {
        if (!wants_sums) continue;
        sum_rows(targets[Op::from_x]);
        if (row_ == 0 && column < window.columns) {
          write_packed<S>(plan_.bias_sum.at(0) + column * sizeof(S), targets[Op::from_x]);
        }
      }
    }
    __syncwarp();
  }

  template <int Targets>
  FMGNN_DEVICE void write_targets(int column, const S (&targets)[Targets][chunk]) const {
    with_element<S>(call_.x.dtype, [&]<class E>(E) {
      FMGNN_UNROLL
      for (int i = 0; i < Layout::results; ++i) {
        write_packed<E>(plan_.x.at(row_, i) + column * sizeof(E), targets[i]);
      }
    });
    if constexpr (Layout::has_y && Pass::backward) {
      with_element<S>(call_.y.dtype, [&]<class E>(E) {
        write_packed<E>(plan_.y.at(row_) + column * sizeof(E), targets[1]);
      });
    }
  }

  FMGNN_DEVICE void store(const Window& window, double* sums) const {
    unstage<Layout::results>(Pass::backward ? call_.grad_x : call_.out, plan_.x, window);
    if constexpr (Layout::has_y && Pass::backward) unstage<1>(call_.grad_y, plan_.y, window);
    if constexpr (Layout::sums_bias) {
      const S* of_tile = reinterpret_cast<const S*>(plan_.bias_sum.at(0));
      for (int column = threadIdx.x; sums && column < window.columns; column += kWarp) {
        sums[Op::params + window.first_column + column] += of_tile[column];
      }
    }
  }

  const RowPlan& plan_;
  const RowCall& call_;
  const int64_t first_row_;
  const int rows_, row_, first_column_, column_step_;
};

}  // namespace fmgnn::gpu
