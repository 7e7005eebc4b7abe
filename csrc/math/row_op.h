// A row op returns linear combinations of a row's vectors, with coefficients that depend only on
// their inner products. So does its backward pass. Both are given here as a *pass*:
//
//     inner products of the sources  ->  Pass::weigh  ->  targets = weights · sources
//
// Each back end implements that skeleton once. An op derives from RowShape and supplies
//
//     forward(gram, params, out)
//     backward(gram, params, d_out, out, d_gram, d_params)      adding to the last two
#pragma once

#include "calls.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {

// What is the same for all rows.
template <class S>
struct Params {
  S k[kMaxManifolds];
  S lam[kMaxManifolds][kMaxManifolds];
  Metric<S> metric;          // of k[0]
  Limit rim;                 // where results in a ball are shortened
  S temperature;             // multiplies the attention's logits
  bool project, to_tangent;  // as in MethodCall
};

// `k` may be null (Euclidean). A curvature that is not finite becomes NaN, as do all results.
template <class S>
FMGNN_INLINE Params<S> make_params(const double* k, int manifolds, DType result) {
  Params<S> params{};
  FMGNN_UNROLL_ON_GPU
  for (int m = 0; m < kMaxManifolds; ++m) {
    if (k && m < manifolds) params.k[m] = S(k[m] + (k[m] - k[m]));
  }
  params.metric = Metric<S>(params.k[0], k == nullptr);
  const double radius = 1 - (result == DType::float64 ? 1e-5 : 4e-3);
  params.rim = {-radius * radius, INFINITY};
  return params;
}

// What follows the vectors of operand x in an op's basis.
enum class Second {
  none,
  bias,        // y, the same for all rows; its gradient is summed over them
  vector,      // y
  sum,         // y, then x + y
  difference,  // y, then x - y
};

// A `Third` operand z comes right after y. If `Timed`, the basis ends with the axis of the first
// coordinate, and all other vectors lose that coordinate: so an op can use Minkowski's product.
template <int FromX, Second Y, int Outputs, int ParamCount, bool Third = false, bool Timed = false>
struct RowShape {
  static constexpr int from_x = FromX;
  static constexpr Second second = Y;
  static constexpr int inputs = FromX + (Y != Second::none) + Third;
  static constexpr int y_sign = Y == Second::sum ? 1 : Y == Second::difference ? -1 : 0;
  static constexpr int basis = inputs + (y_sign != 0) + Timed;
  static constexpr bool third = Third, timed = Timed;
  static constexpr int time = Timed ? basis - 1 : -1;
  static constexpr int outputs = Outputs;    // 0: the result is one number, out[0][0]
  static constexpr int params = ParamCount;  // k[m], then lam[n][m]
  static constexpr bool needs_double = false;

  template <class T>
  using Gram = T[basis][basis];
  template <class T>
  using Out = T[Outputs ? Outputs : 1][basis];

  // Of the derived vector x ± y, only the norm and the time are used.
  static FMGNN_INLINE constexpr bool uses(int i, int j) {
    return j == time ? i < j : j < inputs || i == j;
  }
};

// What a pass reads and writes for one row, besides the vectors.
template <class Pass, class T>
struct RowState {
  T dots[Pass::sources][Pass::sources];  // set where i <= j and Pass::uses(i, j)
  T weights[Pass::targets ? Pass::targets : 1][Pass::sources];
  T number;  // of an op that returns one: forward's result, backward's incoming gradient
  T d_params[Pass::Op::params ? Pass::Op::params : 1];
};

template <class Op, class T, int Sources>
FMGNN_INLINE void unpack_gram(const T (&dots)[Sources][Sources], T (&gram)[Op::basis][Op::basis]) {
  FMGNN_UNROLL
  for (int i = 0; i < Op::basis; ++i) {
    FMGNN_UNROLL
    for (int j = i; j < Op::basis; ++j) gram[i][j] = gram[j][i] = Op::uses(i, j) ? dots[i][j] : T{};
  }
}

// Sources: the basis. Targets: the outputs.
template <class TheOp>
struct Forward {
  using Op = TheOp;
  static constexpr bool backward = false;
  static constexpr int sources = Op::basis, targets = Op::outputs;

  static FMGNN_INLINE constexpr bool uses(int i, int j) { return Op::uses(i, j); }

  template <class T>
  static FMGNN_INLINE void weigh(const Params<Scalar<T>>& params, RowState<Forward, T>& row) {
    T gram[Op::basis][Op::basis];
    unpack_gram<Op>(row.dots, gram);
    Op::forward(gram, params, row.weights);
    if constexpr (targets == 0) row.number = row.weights[0][0];
  }
};

// Sources: the basis, then the outputs' gradients. Targets: the inputs' gradients.
template <class TheOp>
struct Backward {
  using Op = TheOp;
  static constexpr bool backward = true;
  static constexpr int sources = Op::basis + Op::outputs, targets = Op::inputs;

  static FMGNN_INLINE constexpr bool uses(int i, int j) {
    return j < Op::basis ? Op::uses(i, j) : i < Op::basis;
  }

  template <class T>
  static FMGNN_INLINE void weigh(const Params<Scalar<T>>& params, RowState<Backward, T>& row) {
    constexpr int basis = Op::basis;
    T gram[basis][basis], d_gram[basis][basis] = {};
    typename Op::template Out<T> out, d_out;
    unpack_gram<Op>(row.dots, gram);
    if constexpr (Op::outputs == 0) d_out[0][0] = row.number;
    FMGNN_UNROLL
    for (int o = 0; o < Op::outputs; ++o) {
      FMGNN_UNROLL
      for (int i = 0; i < basis; ++i) d_out[o][i] = row.dots[i][basis + o];
    }
    FMGNN_UNROLL
    for (int p = 0; p < Op::params; ++p) row.d_params[p] = T{};
    Op::backward(gram, params, d_out, out, d_gram, row.d_params);

    FMGNN_UNROLL
    for (int s = 0; s < sources; ++s) {
      T of_basis[basis];
      FMGNN_UNROLL
      for (int i = 0; i < basis; ++i) {
        of_basis[i] = s < basis ? d_gram[i][s] + d_gram[s][i] : out[s - basis][i];
      }
      if constexpr (Op::y_sign != 0) {
        of_basis[0] += of_basis[Op::inputs];
        of_basis[1] += Scalar<T>(Op::y_sign) * of_basis[Op::inputs];
      }
      FMGNN_UNROLL
      for (int i = 0; i < targets; ++i) row.weights[i][s] = of_basis[i];
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
