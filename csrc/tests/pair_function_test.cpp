// Runs the all-pairs tiles on a pair function that is unlike the distance: it takes either product,
// treats x and y differently, and sends many pairs the exact way. Values are compared with a plain
// loop, and gradients with its central differences. FMGNN_TEST_CUDA picks the CUDA tiles.
#include <cstdio>
#include <deque>
#include <random>
#include <vector>

#include "generated/calls/cdist.h"

#ifdef FMGNN_TEST_CUDA
#include "cuda/all_pairs.h"
#else
#include "cpu/all_pairs.h"
#endif

namespace fmgnn::FMGNN_TARGET {
namespace {

// x p + y p² + k p, where a point's term is 1 + k‖x‖².
template <PairProduct Kind, class S>
struct Polynomial {
  static constexpr PairProduct product = Kind;
  static constexpr bool symmetric = false;
  static constexpr int variants = 1;
  double k;

  explicit Polynomial(const double* k) : k(*k) {}
  int variant() const { return 0; }

  template <class W>
  PointTerms<W> terms(W norm2) const {
    return {1 + k * norm2, splat<W>(k), norm2};
  }
  template <class T>
  T value(T p, T x, T y) const {
    return p * (x + y * p + S(k));
  }
  template <class T>
  PairAdjoint<T> adjoint(T p, T x, T y, T grad) const {
    return {grad * (x + S(2) * y * p + S(k)), grad * p, grad * p * p, grad * p};
  }
  template <class T>
  auto fits(T, T x, T y) const {
    return x < y;
  }

  template <class W>
  static W product_of(PairProducts<W> p) {
    return Kind == PairProduct::dot ? p.xy : p.difference2;
  }
  template <class W>
  W exact_value(PairProducts<W> p) const {
    return value(product_of(p), terms(p.xx).term, terms(p.yy).term);
  }
  template <class W>
  ExactAdjoint<W> exact_adjoint(PairProducts<W> p, W grad) const {
    const auto d = adjoint(product_of(p), terms(p.xx).term, terms(p.yy).term, grad);
    return {k * d.x, k * d.y, d.product, d.k + d.x * p.xx + d.y * p.yy};
  }
};

template <class S>
using OfDot = Polynomial<PairProduct::dot, S>;
template <class S>
using OfDifference = Polynomial<PairProduct::difference2, S>;

template <template <class> class Function>
void launch(const CdistCall& call) {
#ifdef FMGNN_TEST_CUDA
  std::deque<std::vector<char>> workspace;
  const auto allocate = [&](int64_t size) {
    return uintptr_t(workspace.emplace_back(size).data());
  };
  all_pairs<Function>(call, Context{0, 0, allocate});
#else
  all_pairs<Function>(call, 1);
#endif
}

template <template <class> class Function>
bool agrees(int64_t rows, int64_t columns, int64_t width) {
  std::mt19937 generator;
  const auto random = [&](int64_t size) {
    std::vector<double> values(size);
    for (double& value : values) value = std::uniform_real_distribution(-0.3, 0.3)(generator);
    return values;
  };
  auto x = random(rows * width), y = random(columns * width), grad = random(rows * columns);
  auto out = grad, grad_x = x, grad_y = y;
  double k = 0.7, grad_k = 0;

  const auto as_rows = [](std::vector<double>& values, int64_t stride) {
    return Rows{values.data(), DType::float64, stride};
  };
  CdistCall call{};
  call.batches = 1, call.rows = rows, call.columns = columns, call.width = width;
  call.x = as_rows(x, width), call.y = as_rows(y, width), call.k = &k;
  call.out = as_rows(out, columns);
  launch<Function>(call);
  call.grad = as_rows(grad, columns), call.grad_k = &grad_k;
  call.grad_x = as_rows(grad_x, width), call.grad_y = as_rows(grad_y, width);
  launch<Function>(call);

  const auto plain = [&](int64_t pair) {
    PairProducts<double> p{};
    for (int64_t c = 0; c < width; ++c) {
      const double a = x[pair / columns * width + c], b = y[pair % columns * width + c];
      p = {p.xx + a * a, p.xy + a * b, p.yy + b * b, p.difference2 + (a - b) * (a - b)};
    }
    return Function<double>(&k).exact_value(p);
  };
  const auto slope_in = [&](double& input) {
    const double step = 1e-5, given = input;
    double rise = 0;
    for (const double sign : {1, -1}) {
      input = given + sign * step;
      for (int64_t pair = 0; pair < rows * columns; ++pair) rise += sign * grad[pair] * plain(pair);
    }
    input = given;
    return rise / (2 * step);
  };
  const auto near = [](double found, double expected) { return std::abs(found - expected) < 1e-6; };

  bool right = near(grad_k, slope_in(k));
  for (int64_t pair = 0; pair < rows * columns; ++pair) right &= near(out[pair], plain(pair));
  for (size_t i = 0; i < x.size(); i += 1 + x.size() / 20) right &= near(grad_x[i], slope_in(x[i]));
  for (size_t i = 0; i < y.size(); i += 1 + y.size() / 20) right &= near(grad_y[i], slope_in(y[i]));
  return right;
}

}  // namespace
}  // namespace fmgnn::FMGNN_TARGET

int main() {
  using namespace fmgnn::FMGNN_TARGET;
  int failures = 0;
  for (const int width : {3, 21}) {
    const bool dot = agrees<OfDot>(70, 67, width), difference = agrees<OfDifference>(70, 67, width);
    std::printf("width %d: dot %s, difference %s\n", width, dot ? "right" : "WRONG",
                difference ? "right" : "WRONG");
    failures += !dot + !difference;
  }
  return failures;
}
