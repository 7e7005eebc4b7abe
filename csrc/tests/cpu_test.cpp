// Runs every CPU kernel with no Python around it, for the sanitizers and for other processors.
// Each instruction set and dtype is compared with the portable float64 result, whose gradients
// are compared with finite differences. The formulas themselves are judged by tests/.
#include "math/radial.h"
#include "tests/cases.h"

namespace fmgnn::tests {
namespace {

// Each gradient along a random direction, against the difference of two results.
void check_gradients(const Case& test, const std::string& what, const std::vector<Values>& inputs,
                     const Values& grad, const std::vector<Values>& results) {
  const Runner portable = on_cpu(kernels_named("baseline"), 1);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!test.operands[i].differentiable) continue;
    const Values direction = random_values(inputs[i].size(), 1 / std::sqrt(test.operands[i].width));
    const double step = 1e-7;
    double difference = 0, slope = 0;
    for (double sign : {-1, 1}) {
      auto moved = inputs;
      for (size_t j = 0; j < direction.size(); ++j) moved[i][j] += sign * step * direction[j];
      const Values out = evaluate(test, portable, {DType::float64}, moved, nullptr)[0];
      for (size_t j = 0; j < out.size(); ++j)
        difference += sign * grad[j] * (out[j] - results[0][j]);
    }
    for (size_t j = 0; j < direction.size(); ++j) slope += results[i + 1][j] * direction[j];
    expect(close({difference / (2 * step)}, {slope}, 1e-5),
           what + ": grad_" + test.operands[i].field);
  }
}

void check(const Case& test, const Sizes& sizes) {
  const std::vector<Values> inputs = random_inputs(test);
  const Values grad = random_gradient(test);
  const auto want =
      evaluate(test, on_cpu(kernels_named("baseline"), 1), {DType::float64}, inputs, &grad);
  check_gradients(test, describe(test, sizes), inputs, grad, want);

  for (const CpuKernels& cpu : supported_kernels()) {
    for (auto [dtype, tolerance] : {std::pair{DType::float64, 1e-12},
                                    {DType::float32, 1e-4},
                                    {DType::float16, 1e-3},
                                    {DType::bfloat16, 8e-3}}) {
      // Many rows are there to make several tasks, which all dtypes treat alike.
      if (sizes.rows > 100 && dtype != DType::float32) continue;
      const std::string what =
          describe(test, sizes) + " " + cpu.name + " dtype " + std::to_string(int(dtype));
      const auto got = evaluate(test, on_cpu(cpu, 1), {dtype}, inputs, &grad);
      for (size_t i = 0; i < want.size(); ++i) expect(close(got[i], want[i], tolerance), what);
      if (dtype != DType::float32) continue;
      const auto on_three = evaluate(test, on_cpu(cpu, 3), {dtype}, inputs, &grad);
      expect(got == on_three, what + ": bits on 3 threads");
    }
  }
}

// An index just outside its range must be refused before anything is read through it.
void check_bad_indices(const Case& test, const Sizes& sizes) {
  const Values grad = random_gradient(test);
  for (size_t i = 0; i < test.operands.size(); ++i) {
    const Operand& operand = test.operands[i];
    if (!operand.into) continue;
    for (const CpuKernels& cpu : supported_kernels()) {
      for (const int64_t bad : {int64_t{-1}, operand.into + (operand.kind == Kind::offsets)}) {
        std::vector<Values> inputs = random_inputs(test);
        inputs[i][generator() % inputs[i].size()] = bad;
        bool refused = false;
        try {
          evaluate(test, on_cpu(cpu, 3), {DType::float32}, inputs, &grad);
        } catch (const std::out_of_range&) {
          refused = true;
        }
        expect(refused, describe(test, sizes) + ": a bad index in " + operand.field);
      }
    }
  }
}

// Two steps of AMSGrad on every other row, against the portable float64 result.
void check_riemannian_step(const Sizes& sizes) {
  const int64_t rows = sizes.rows, width = sizes.width, count = (rows + 1) / 2;
  const bool on_hyperboloid = sizes.option % 2;
  const double k = on_hyperboloid ? 0.875 : -0.875;
  const StepRates rates{0.01, 0.9, 0.1, 0.05, 0.9, 2, 1e-3};
  const Kind kind = on_hyperboloid ? Kind::hyperboloid_points : Kind::floats;
  const Values start = random_operand({"x", rows, width, kind}, 0);
  const Values gradient = random_values(count * width, 1);
  std::vector<int64_t> indices;
  for (int64_t row = rows - 1; row >= 0; row -= 2) indices.push_back(row);

  const auto after_steps = [&](const CpuKernels& cpu, DType dtype, int threads) {
    Array x(start, dtype), slope(gradient, dtype), momentum(Values(rows * width), dtype);
    Array mean(Values(rows, 1), dtype), largest(Values(rows, 1), dtype);
    RiemannianStepCall call;
    call.rows = rows, call.width = width, call.count = count, call.indices = indices.data();
    call.manifold = on_hyperboloid ? Manifold::lorentz : Manifold::stereographic;
    call.x = x.rows(width), call.gradient = slope.rows(width), call.momentum = momentum.rows(width);
    call.mean_square = mean.rows(1), call.max_square = largest.rows(1);
    call.k = &k, call.rates = &rates;
    for (int step = 0; step < 2; ++step) cpu.riemannian_step(call, threads);
    return x.values();
  };
  const Values want = after_steps(kernels_named("baseline"), DType::float64, 1);
  expect(want != start, "riemannian_step moves the points");
  for (const CpuKernels& cpu : supported_kernels()) {
    const std::string what = std::string("riemannian_step ") + cpu.name;
    expect(close(after_steps(cpu, DType::float64, 3), want, 1e-12), what);
    expect(close(after_steps(cpu, DType::float32, 3), want, 1e-5), what);
    expect(close(after_steps(cpu, DType::bfloat16, 3), want, 2e-2), what);
  }
}

// Against the portable float64 result. The search is exact, so the indices must be equal.
void check_nearest(const Sizes& sizes) {
  const int64_t rows = sizes.rows, width = sizes.width, columns = 30 * sizes.columns;
  const double k = -0.875;
  const Values x = random_operand({"x", rows, width, Kind::floats}, 0);
  const Values y = random_operand({"y", columns, width, Kind::floats}, 1);
  const Values bias = random_values(columns, 0.1);
  std::vector<int64_t> offsets{0}, excluded;
  for (int64_t row = 0; row < rows; ++row) {
    excluded.push_back(row % columns), offsets.push_back(row + 1);
  }

  const auto search = [&](const CpuKernels& cpu, DType dtype, int threads) {
    const Array points(x, dtype), others(y, dtype), of_columns(bias, dtype);
    NearestCall call;
    call.rows = call.edges = rows, call.columns = columns, call.width = width;
    call.x = points.rows(width), call.y = others.rows(width), call.k = &k;
    call.offsets = offsets.data(), call.excluded = excluded.data();
    call.manifold = Manifold(sizes.option % 2), call.count = sizes.option % 4 ? 3 : 100;
    if (sizes.option % 3 == 1) call.bias = of_columns.rows(1);
    std::vector<int64_t> found(rows * call.count);
    call.out = found.data();
    cpu.nearest(call, threads);
    return found;
  };
  const auto want = search(kernels_named("baseline"), DType::float64, 1);
  for (const CpuKernels& cpu : supported_kernels()) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      expect(search(cpu, dtype, 3) == want, std::string("nearest ") + cpu.name);
    }
  }
}

// Points that share a direction take the hyperboloid's float32 pairs to tiles in double.
void check_crowded_points() {
  const Sizes sizes{.rows = 259, .width = 3, .manifolds = 2, .columns = 259};
  for (const Case& test : cases_of(sizes)) {
    if (test.name != "lorentz_space_cdist" && !test.keeps_result) continue;
    if (test.name == "frechet_mean") continue;  // its points would leave the ball
    std::vector<Values> inputs = random_inputs(test);
    for (double& coordinate : inputs[0]) coordinate += 2;
    for (double& coordinate : inputs[1]) coordinate += 2;
    const Values grad = random_gradient(test);
    const Runner run = on_cpu(supported_kernels()[0], 3);
    const auto want = evaluate(test, run, {DType::float64}, inputs, &grad);
    const auto got = evaluate(test, run, {DType::float32}, inputs, &grad);
    for (size_t i = 0; i < want.size(); ++i) {
      expect(close(got[i], want[i], 1e-5), describe(test, sizes) + ", crowded");
    }
  }
}

// The series against libm, in units of the type's epsilon.
template <class S>
void check_series() {
  const auto near = [](S got, long double want, const char* what) {
    expect(std::abs(got - want) <= 6 * std::numeric_limits<S>::epsilon() * std::abs(want), what);
  };
  for (S t = 1e-6; t < 1; t *= S(1.1)) {
    const long double r = std::sqrt((long double)t), a = kPi * t;
    near(tan_ratio(t).value, std::tan(r) / r, "tan");
    near(tan_ratio(-4 * t).value, std::tanh(2 * r) / (2 * r), "tanh");
    near(log_one_plus(t), std::log1p((long double)t), "log1p");
    near(log_one_plus(1 / t), std::log1p((long double)(1 / t)), "log");
    near(circular_angle(S(std::sin(a)), S(2 * std::pow(std::sin(a / 2), 2))), a, "angle");
    near(exp_nonpositive(-4 * t), std::exp(-4.0L * t), "exp");
  }
}

}  // namespace
}  // namespace fmgnn::tests

int main() {
  using namespace fmgnn::tests;
  check_series<float>();
  check_series<double>();
  check_crowded_points();
  int option = 0;
  for (Sizes sizes : {Sizes{.rows = 1, .width = 2, .manifolds = 1, .columns = 1},
                      {.rows = 5, .width = 3, .manifolds = 2, .columns = 7},
                      {.rows = 17, .width = 16, .manifolds = 3, .columns = 16},
                      {.rows = 33, .width = 67, .manifolds = 4, .columns = 35},
                      {.rows = 16, .width = 200, .manifolds = 3, .columns = 3},
                      {.rows = 700, .width = 32, .manifolds = 3, .columns = 20}}) {
    sizes.option = option++;
    check_riemannian_step(sizes);
    check_nearest(sizes);
    for (const bool shared : {false, true}) {
      sizes.shared = shared;
      for (const Case& test : cases_of(sizes)) {
        check(test, sizes);
        check_bad_indices(test, sizes);
      }
    }
  }
  return report();
}
