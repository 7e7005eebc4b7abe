// What a kernel is called with: plain structs, the same for every instruction set and device.
// The caller has checked the shapes and owns all memory.
#pragma once

#include <cstdint>

namespace fmgnn {

inline constexpr int kMaxManifolds = 4;

enum class DType { float64, float32, bfloat16, float16 };

// Rows of adjacent elements, `stride` elements apart; a stride of 0 repeats one row.
// Null `data` marks an operand that is absent, or a gradient that is not wanted.
struct Rows {
  void* data = nullptr;
  DType dtype = DType::float32;
  int64_t stride = 0;
};

enum class RowOp {
  expmap0,
  logmap0,
  project,
  mobius_add,
  dist,
  fuse,
  fuse_tangent,
  fuse_shared_tangent
};

// In every call, a set `grad` (the incoming gradient) selects the backward pass.

struct RowCall {
  RowOp op;
  int64_t rows, width;
  int manifolds;
  Rows x;           // [rows, width] or [rows, manifolds, width]
  Rows y;           // [rows, width]: the second point, or the bias
  const double* k;  // [manifolds]; null asks dist for the plain Euclidean distance
  Rows lam;         // [manifolds, manifolds]
  Rows out;
  Rows grad, grad_x, grad_y;
  double* sums;  // the gradients of k, lam and the bias, one after another
};

enum class Method {
  mobius_sum,
  expmap,
  logmap,
  transp,
  transp0,
  egrad2rgrad,
  inner,
  retr,
  mobius_scalar_mul,
  lorentz_inner,
  lorentz_project,
  lorentz_egrad2rgrad,
  lorentz_expmap,
  lorentz_dist,
  lorentz_logmap,
  lorentz_transp
};

struct MethodCall {
  Method method;
  int64_t rows, width;
  Rows x, y, z;          // [rows, width]: as many as the method takes
  const double* params;  // k, then mobius_scalar_mul's r
  bool project;          // bring the result inside the rim, or onto the hyperboloid
  bool to_tangent;       // lorentz_expmap: first project y to the tangent space
  Rows out;
  Rows grad, grad_x, grad_y, grad_z;
  double* sums;  // the gradients of `params`
};

struct PairCall {
  int64_t rows, width, count;
  Rows x;                // [rows, width]
  const int64_t* pairs;  // [2, count]
  const double* k;
  Rows out;  // [count, 1]
  Rows grad, grad_x;
  double* grad_k;
};

struct CdistCall {
  int64_t batches, rows, columns, width;
  Rows x;  // [batches * rows, width]
  Rows y;  // [batches * columns, width]
  const double* k;
  Rows out;  // [batches * rows, columns]
  Rows grad, grad_x, grad_y;
  double* grad_k;
};

enum class Attention { centered, paper, mean };

struct ReadoutCall {
  int64_t rows, landmarks, width;
  int manifolds;
  Attention attention;
  Rows v;        // [rows, manifolds, width]
  Rows coreset;  // [landmarks, width]
  const double* k;
  Rows out;  // [rows, landmarks]
  Rows grad, grad_v, grad_coreset;
  double* grad_k;
};

// Forward: out[i] = Σ weights[e] x[neighbors[e]] over offsets[i] <= e < offsets[i + 1].
// Backward writes weights[e] = <grad[i], x[neighbors[e]]>; the gradient in x is a forward call
// on the reversed graph.
struct AggregateCall {
  int64_t rows, width;
  const int64_t* offsets;
  const int32_t* neighbors;
  void* weights;  // float64 if x is, else float32
  Rows x, out, grad;
};

// out = x Wᵀ, or relu(x) Wᵀ, computed in float32.
struct LinearCall {
  int64_t rows, in, out_width;
  bool relu;
  Rows x, weight, out;
  Rows grad, grad_x, grad_weight;
};

}  // namespace fmgnn
