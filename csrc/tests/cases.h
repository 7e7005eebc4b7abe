// A call of each kernel, in a form that one checker can run forward and backward.
#pragma once

#include <functional>
#include <string>

#include "cpu/kernels.h"
#include "tests/array.h"

namespace fmgnn::tests {

struct Operand {
  int64_t rows, width;
  double scale = 0;  // of the random entries; 0 keeps every row inside the unit ball
  enum { stored, computed, in_double } type = stored;
  double first = 0;  // is added to the first entry of each row
};

// Forward, `grads` is empty and `result` is written. Backward, `result` is the incoming gradient.
struct Buffers {
  std::vector<Array> inputs, grads;
  Array result;

  Rows in(int i) const { return inputs[i].rows(); }
  Rows out() const { return grads.empty() ? result.rows() : Rows{}; }
  Rows grad() const { return grads.empty() ? Rows{} : result.rows(); }
  Rows d(int i) const { return grads.empty() ? Rows{} : grads[i].rows(); }
  double* d_doubles(int i) const { return static_cast<double*>(d(i).data); }
};

struct Case {
  std::string name;
  std::vector<Operand> inputs;
  Operand result;
  std::function<void(const CpuKernels&, const Buffers&, int threads)> run;
  bool float32_only = false;  // then compared with its own portable build, and with nothing wider
};

inline Operand curvatures(int count) { return {1, count, 1, Operand::in_double}; }

inline Case point_case(RowOp op, int64_t n, int64_t d) {
  const bool binary = op == RowOp::mobius_add || op == RowOp::dist;
  std::vector<Operand> inputs{curvatures(1), {n, d}};
  if (binary) inputs.push_back({n, d});
  return {"row op " + std::to_string(int(op)),
          inputs,
          {n, op == RowOp::dist ? 1 : d},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            cpu.row_op({op,
                        n,
                        d,
                        1,
                        b.in(1),
                        binary ? b.in(2) : Rows{},
                        b.inputs[0].doubles(),
                        {},
                        b.out(),
                        b.grad(),
                        b.d(1),
                        binary ? b.d(2) : Rows{},
                        b.d_doubles(0)},
                       threads);
          }};
}

// Lorentz's formulas hold off the hyperboloid too, so their points need only a large time.
inline Case method_case(Method method, int64_t n, int64_t d) {
  using enum Method;
  const bool three = method == transp || method == inner || method == lorentz_transp;
  const int count = method == mobius_scalar_mul || method == lorentz_project ? 1 : 2 + three;
  const bool number = method == inner || method == lorentz_inner || method == lorentz_dist;
  std::vector<Operand> inputs(1 + count, {n, d, 0.5 / std::sqrt(d)});
  inputs[0] = curvatures(1 + (method == mobius_scalar_mul));
  if (method >= lorentz_inner) inputs[0].scale = 0.1, inputs[0].first = inputs[1].first = 1;
  if (method >= lorentz_dist) inputs[2].first = 2;
  return {"method " + std::to_string(int(method)),
          inputs,
          {n, number ? 1 : d},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            const auto in = [&](int i) { return i <= count ? b.in(i) : Rows{}; };
            const auto to = [&](int i) { return i <= count ? b.d(i) : Rows{}; };
            cpu.method({method, n, d, in(1), in(2), in(3), b.inputs[0].doubles(), true, true,
                        b.out(), b.grad(), to(1), to(2), to(3), b.d_doubles(0)},
                       threads);
          }};
}

inline Case fuse_case(RowOp op, int64_t n, int64_t d, int m) {
  const bool tangent = op != RowOp::fuse;
  const int own = op == RowOp::fuse_shared_tangent ? 1 : m;
  std::vector<Operand> inputs{curvatures(m), {m, m, 0.5}, {n, own * d}};
  if (tangent) inputs.push_back({1, d});
  return {"fuse " + std::to_string(int(op)),
          inputs,
          {n, m * d},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            std::vector<double> sums(m + m * m + tangent * d);
            cpu.row_op({op,
                        n,
                        d,
                        m,
                        b.in(2),
                        tangent ? b.inputs[3].repeated_row() : Rows{},
                        b.inputs[0].doubles(),
                        b.in(1),
                        b.out(),
                        b.grad(),
                        b.d(2),
                        {},
                        b.grads.empty() ? nullptr : sums.data()},
                       threads);
            if (b.grads.empty()) return;
            sums.resize(sums.size() + kLanes<double>);
            write_row(b.d(0), 0, 0, m, &sums[0]);
            write_row(b.d(1), 0, 0, m * m, &sums[m]);
            if (tangent) write_row(b.d(3), 0, 0, d, &sums[m + m * m]);
          }};
}

inline Case cdist_case(int64_t batches, int64_t n, int64_t count, int64_t d) {
  return {"cdist",
          {curvatures(1), {batches * n, d}, {batches * count, d}},
          {batches * n, count},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            cpu.cdist({batches, n, count, d, b.in(1), b.in(2), b.inputs[0].doubles(), b.out(),
                       b.grad(), b.d(1), b.d(2), b.d_doubles(0)},
                      threads);
          }};
}

inline Case readout_case(Attention attention, int64_t n, int64_t count, int64_t d, int m) {
  return {"coreset_readout",
          {curvatures(m), {n, m * d}, {count, d}},
          {n, count},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            cpu.coreset_readout({n, count, d, m, attention, b.in(1), b.in(2), b.inputs[0].doubles(),
                                 b.out(), b.grad(), b.d(1), b.d(2), b.d_doubles(0)},
                                threads);
          }};
}

inline Case pair_case(int64_t n, int64_t d) {
  const int64_t count = 3 * n;
  std::vector<int64_t> pairs(2 * count);
  for (int64_t i = 0; i < 2 * count; ++i) pairs[i] = (i * i + i / count) % n;
  return {"pair_sqdist",
          {curvatures(1), {n, d}},
          {count, 1},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            cpu.pair_sqdist({n, d, count, b.in(1), pairs.data(), b.inputs[0].doubles(), b.out(),
                             b.grad(), b.d(1), b.d_doubles(0)},
                            threads);
          }};
}

inline Case linear_case(int64_t n, int64_t in, int64_t out, bool relu) {
  return {"linear",
          {{n, in}, {out, in}},
          {n, out},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            cpu.linear({n, in, out, relu, b.in(0), b.in(1), b.out(), b.grad(), b.d(0), b.d(1)},
                       threads);
          },
          true};
}

// Node 0 is a hub, the last node has no incoming edge, and the others have one.
inline Case aggregate_case(int64_t n, int64_t d) {
  const int64_t hub = 300, edges = hub + n - 1;
  std::vector<int64_t> offsets{0};
  for (int64_t i = 0; i < n; ++i) offsets.push_back(hub + i);
  offsets.push_back(edges);
  std::vector<int32_t> neighbors(edges);
  for (int64_t e = 0; e < edges; ++e) neighbors[e] = e * 7 % n;
  std::vector<double> x(n * d);
  for (int64_t i = 0; i < n * d; ++i) x[i] = (i * 5 % 17 - 8) / 8.0;
  return {"aggregate",
          {{1, edges, 1, Operand::computed}},
          {n + 1, d},
          [=](const CpuKernels& cpu, const Buffers& b, int threads) {
            const Array rows(x, d, b.result.rows().dtype);
            cpu.aggregate(
                {n + 1, d, offsets.data(), neighbors.data(),
                 b.grads.empty() ? b.in(0).data : b.d(0).data, rows.rows(), b.out(), b.grad()},
                threads);
          }};
}

inline std::vector<Case> cases_of_shape(int64_t n, int64_t d, int manifolds, int64_t landmarks) {
  std::vector<Case> cases{cdist_case(1 + manifolds % 2, n, landmarks, d), pair_case(n, d),
                          aggregate_case(n, d), linear_case(n, d, landmarks, manifolds % 2)};
  for (RowOp op :
       {RowOp::expmap0, RowOp::logmap0, RowOp::project, RowOp::mobius_add, RowOp::dist}) {
    cases.push_back(point_case(op, n, d));
  }
  for (RowOp op : {RowOp::fuse, RowOp::fuse_tangent, RowOp::fuse_shared_tangent}) {
    cases.push_back(fuse_case(op, n, d, manifolds));
  }
  for (int method = 0; method <= int(Method::lorentz_transp); ++method) {
    cases.push_back(method_case(Method(method), n, d));
  }
  for (Attention attention : {Attention::centered, Attention::paper, Attention::mean}) {
    cases.push_back(readout_case(attention, n, landmarks, d, manifolds));
  }
  return cases;
}

}  // namespace fmgnn::tests
