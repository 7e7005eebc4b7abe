// Runs every CPU kernel with no Python around it, for the sanitizers and for other processors.
// Each instruction set and dtype is compared with the portable float64 result, whose gradients
// are compared with finite differences. The formulas themselves are judged by tests/.
#include <cstdio>
#include <random>

#include "math/radial.h"
#include "tests/cases.h"

namespace fmgnn::tests {
namespace {

using Values = std::vector<double>;

int passed = 0, failed = 0;
std::mt19937 generator(0);

void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED %s\n", what.c_str());
}

// Relative to the largest entry, or to 1. A NaN, which every output starts as, is never close.
bool close(const Values& got, const Values& want, double tolerance) {
  double largest = 1;
  for (double x : want) largest = std::max(largest, std::abs(x));
  for (size_t i = 0; i < want.size(); ++i) {
    if (!(std::abs(got[i] - want[i]) <= tolerance * largest)) return false;
  }
  return true;
}

// Exact in every dtype.
Values random_values(const Operand& operand) {
  const double scale = operand.scale ? operand.scale : 0.9 / std::sqrt(operand.width);
  Values values(operand.rows * operand.width);
  for (double& x : values) x = scale * std::uniform_real_distribution<double>(-1, 1)(generator);
  for (int64_t row = 0; row < operand.rows; ++row) values[row * operand.width] += operand.first;
  const Values rounded = Array(values, operand.width, DType::bfloat16).values();
  return Array(rounded, operand.width, DType::float16).values();
}

// The result, then the gradients if `grad` is given.
std::vector<Values> evaluate(const Case& test, const CpuKernels& cpu, DType dtype, int threads,
                             const std::vector<Values>& inputs, const Values* grad) {
  const auto make = [&](const Operand& operand, const Values* values) {
    const bool wide = operand.type == Operand::in_double || dtype == DType::float64;
    const DType type = wide                              ? DType::float64
                       : operand.type == Operand::stored ? dtype
                                                         : DType::float32;
    return Array(values ? *values : Values(operand.rows * operand.width, NAN), operand.width, type);
  };
  Buffers buffers{{}, {}, make(test.result, nullptr)};
  for (size_t i = 0; i < inputs.size(); ++i)
    buffers.inputs.push_back(make(test.inputs[i], &inputs[i]));
  test.run(cpu, buffers, threads);
  std::vector<Values> results{buffers.result.values()};
  if (!grad) return results;
  buffers.result = make(test.result, grad);
  for (const Operand& operand : test.inputs) buffers.grads.push_back(make(operand, nullptr));
  test.run(cpu, buffers, threads);
  for (const Array& array : buffers.grads) results.push_back(array.values());
  return results;
}

void check(const Case& test, const std::string& shape) {
  const CpuKernels& portable = kernels_named("baseline");
  std::vector<Values> inputs;
  for (const Operand& operand : test.inputs) inputs.push_back(random_values(operand));
  const Values grad = random_values({test.result.rows, test.result.width, 1});
  const DType widest = test.float32_only ? DType::float32 : DType::float64;
  const auto want = evaluate(test, portable, widest, 1, inputs, &grad);

  for (size_t i = 0; widest == DType::float64 && i < inputs.size(); ++i) {
    const Values direction = random_values(test.inputs[i]);
    const double step = 1e-7;
    double difference = 0, slope = 0;
    for (double sign : {-1, 1}) {
      auto moved = inputs;
      for (size_t j = 0; j < direction.size(); ++j) moved[i][j] += sign * step * direction[j];
      const Values out = evaluate(test, portable, DType::float64, 1, moved, nullptr)[0];
      for (size_t j = 0; j < out.size(); ++j) difference += sign * grad[j] * (out[j] - want[0][j]);
    }
    for (size_t j = 0; j < direction.size(); ++j) slope += want[i + 1][j] * direction[j];
    expect(close({difference / (2 * step)}, {slope}, 1e-5), test.name + shape + ": gradient");
  }

  for (const CpuKernels& cpu : supported_kernels()) {
    for (auto [dtype, tolerance] : {std::pair{DType::float64, 1e-12},
                                    {DType::float32, 1e-4},
                                    {DType::float16, 1e-3},
                                    {DType::bfloat16, 8e-3}}) {
      if (test.float32_only && dtype != DType::float32) continue;
      const std::string what =
          test.name + shape + " " + cpu.name + " dtype " + std::to_string(int(dtype));
      const auto got = evaluate(test, cpu, dtype, 1, inputs, &grad);
      for (size_t i = 0; i < want.size(); ++i) expect(close(got[i], want[i], tolerance), what);
      expect(got == evaluate(test, cpu, dtype, 3, inputs, &grad), what + ": bits on 3 threads");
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
  // rows, width, manifolds, landmarks
  const int shapes[][4] = {{1, 2, 1, 1},    {5, 3, 2, 7},    {17, 16, 3, 16},
                           {33, 67, 4, 35}, {16, 200, 3, 3}, {700, 32, 3, 20}};
  for (const auto [n, d, manifolds, landmarks] : shapes) {
    const std::string shape = " [" + std::to_string(n) + ", " + std::to_string(d) + "]";
    for (const Case& test : cases_of_shape(n, d, manifolds, landmarks)) check(test, shape);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
