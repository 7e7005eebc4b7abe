// A row op returns linear combinations of a row's vectors, with coefficients that depend only on
// their inner products. So does its backward pass. Both are given here as a *pass*:
//
//     inner products of the sources  ->  Pass::coefficients  ->  targets = coefficients · sources
//
// Each back end implements that skeleton once. An op's formula either derives from RowShape and has
//
//     forward(gram, params, out)
//     backward(gram, params, d_out, out, d_gram, d_params)      adding to the last two
//
// or derives from DualShape (dual.h), and needs no backward.
#pragma once

#include "generated/calls/row_op.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {

// What a formula is given besides the rows. K is a number, or a vector with one for the row in each
// lane: an op on one manifold may have a curvature and a scalar for each row.
template <class K>
struct Params {
  using S = Scalar<K>;
  K k[kMaxManifolds];
  K scalar;  // the op's one further number, if it declares one
  S lam[kMaxManifolds][kMaxManifolds];
  Metric<K> metric;  // of k[0]
  Limit rim;         // where results in a ball are shortened
  S temperature;     // multiplies the attention's logits
  RowOptions options;
  bool k_is_fixed;  // its gradient may then be left out
};

// A number on a GPU comes unchecked. If it is not finite it becomes NaN, as do all results.
template <class T>
FMGNN_INLINE T finite_or_nan(T x) {
  return x + (x - x);
}

// Where a result of this dtype is shortened in a ball.
FMGNN_INLINE constexpr Limit rim_of(DType result) {
  const double radius = 1 - (result == DType::float64 ? 1e-5 : 4e-3);
  return {-radius * radius, INFINITY};
}

// `k` may be null (Euclidean).
template <class K>
FMGNN_INLINE Params<K> make_params(const double* k, int manifolds, DType result) {
  Params<K> params{};
  FMGNN_UNROLL_ON_GPU
  for (int m = 0; m < kMaxManifolds; ++m) {
    if (k && m < manifolds) params.k[m] = splat<K>(finite_or_nan(k[m]));
  }
  params.metric = Metric<K>(params.k[0], k == nullptr);
  params.rim = rim_of(result);
  return params;
}

template <class K>
FMGNN_INLINE void set_curvature(Params<K>& params, K k) {
  params.k[0] = finite_or_nan(k);
  params.metric = Metric<K>(params.k[0], false);
}

// Those of the first row. Each back end reads lam, and the numbers of other rows, in its own way.
template <class K>
FMGNN_INLINE Params<K> params_of(const RowCall& call, int k_count) {
  Params<K> params = make_params<K>(call.k, k_count, call.x.dtype);
  if (call.scalar) params.scalar = splat<K>(finite_or_nan(*call.scalar));
  if (!call.options.project) params.rim.ball = -INFINITY;
  params.options = call.options;
  params.k_is_fixed = !call.grad_k;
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

// What an op takes and gives in a row. The build checks it against the op table.
struct Signature {
  int from_x = 1;  // the vectors of operand x
  Second second = Second::none;
  bool has_z = false;  // a third operand, which comes right after y. If y is a bias, so is z
  // The basis is x and its positive part, and the result a multiple of that part. Backward then
  // reads the incoming gradient only where x is positive.
  bool rectified = false;
  // The basis ends with the axis of the first coordinate, which all other vectors lose. So an op
  // can use Minkowski's product.
  bool has_time = false;
  int outputs = 1;  // 0: the result is one number, out[0][0]
  int k_count = 1;
  bool has_scalar = false;
  bool has_lam = false;
};

// Where an op that `needs_double` loses no digits to inner products and combinations in float32:
// k‖v‖² is within the limit for its first `vectors` vectors. By default that is nowhere.
struct Float32Zone {
  int vectors = 0;
  Limit limit{-0.75, 0.25};  // for points: well off the boundary, and off any pair's antipode
};

template <Signature Of>
struct RowShape {
  static constexpr int from_x = Of.from_x, outputs = Of.outputs, k_count = Of.k_count;
  static constexpr Second second = Of.second;
  static constexpr bool has_z = Of.has_z, has_time = Of.has_time, has_lam = Of.has_lam;
  static constexpr bool has_bias = second == Second::bias, has_scalar = Of.has_scalar;
  static constexpr int inputs = from_x + (second != Second::none) + has_z;
  static constexpr int y_sign = second == Second::sum ? 1 : second == Second::difference ? -1 : 0;
  static constexpr bool rectified = Of.rectified;
  static_assert(!rectified || (inputs == 1 && outputs == 1 && !has_time));
  static constexpr int basis = inputs + (y_sign != 0) + rectified + has_time;
  static constexpr int time = has_time ? basis - 1 : -1;
  // The parameters that have gradients: k[m], then either the scalar or lam[n][m].
  static constexpr int params = k_count + has_scalar + has_lam * k_count * k_count;
  static_assert(!(has_scalar && has_lam));
  // Whether k and the scalar may differ from row to row. The formula then runs in double.
  static constexpr bool numbers_by_row = k_count == 1 && !has_lam;
  static constexpr bool needs_double = false, on_duals = false;
  static constexpr Float32Zone float32_zone{};

  template <class T>
  using Gram = T[basis][basis];
  template <class T>
  using Out = T[outputs ? outputs : 1][basis];

  // Of a derived vector such as x ± y, only the norm and the time are used.
  static FMGNN_INLINE constexpr bool uses(int i, int j) {
    return j == time ? i < j : j < inputs || i == j;
  }
};

template <class Formula>
struct Differentiated;  // dual.h

template <class Formula>
using RowOpOf = std::conditional_t<Formula::on_duals, Differentiated<Formula>, Formula>;

// What a pass reads and writes for one row, besides the vectors.
template <class Pass, class T>
struct RowState {
  T dots[Pass::sources][Pass::sources];  // set where i <= j and Pass::uses(i, j)
  T coefficients[Pass::targets ? Pass::targets : 1][Pass::sources];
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

  template <class T, class K>
  static FMGNN_INLINE void coefficients(const Params<K>& params, RowState<Forward, T>& row) {
    T gram[Op::basis][Op::basis];
    unpack_gram<Op>(row.dots, gram);
    Op::forward(gram, params, row.coefficients);
    if constexpr (targets == 0) row.number = row.coefficients[0][0];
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

  template <class T, class K>
  static FMGNN_INLINE void coefficients(const Params<K>& params, RowState<Backward, T>& row) {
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
      if constexpr (Op::y_sign != 0 || Op::rectified) of_basis[0] += of_basis[Op::inputs];
      if constexpr (Op::y_sign != 0) of_basis[1] += Scalar<T>(Op::y_sign) * of_basis[Op::inputs];
      FMGNN_UNROLL
      for (int i = 0; i < targets; ++i) row.coefficients[i][s] = of_basis[i];
    }
  }
};

// Calls `run.template operator()<Pass, S>()`, with S the type that the call is computed in.
template <class Op, class Run>
void with_pass(const RowCall& call, Run run) {
  const auto in_type = [&]<class S>() {
    if (call.grad.data) return run.template operator()<Backward<Op>, S>();
    run.template operator()<Forward<Op>, S>();
  };
  if constexpr (!Op::needs_double) {
    // On a line, opposed points cancel in the Gram matrix far more often than in a plane.
    if (call.x.dtype != DType::float64 && call.width > 1) {
      return in_type.template operator()<float>();
    }
  }
  in_type.template operator()<double>();
}

// Calls `run.template operator()<M>()`, with M the number of manifolds.
template <int M = 1, class Run>
void with_manifolds(int64_t manifolds, Run run) {
  if (manifolds == M) return run.template operator()<M>();
  if constexpr (M < kMaxManifolds) return with_manifolds<M + 1>(manifolds, run);
  throw std::invalid_argument("the number of manifolds is past the limit");
}

}  // namespace fmgnn::FMGNN_TARGET
