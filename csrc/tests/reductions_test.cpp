// Runs each reduction of the CPU's sweep with a bias for each column, which most ops do not offer,
// against plain loops. The sizes take several chunks and tasks, and end in partial blocks.
#include <numeric>

#include "cpu/all_pairs.h"
#include "cpu/closer_rows.h"
#include "cpu/log_sum_exp.h"
#include "cpu/top_k.h"
#include "tests/cases.h"

namespace fmgnn::tests {
namespace {

constexpr int kThreads = 3;

Rows rows_of(Values& values, int64_t stride) { return {values.data(), DType::float64, stride}; }

struct Points {
  int64_t rows, columns, width, factors;
  Values x = random_values(rows * factors * width, 0.5 / std::sqrt(width));
  Values y = random_values(columns * factors * width, 0.5 / std::sqrt(width));
  Values bias = random_values(columns, 0.5);
  Values k = {-0.875, 1.5};  // one for each factor
  double scale = 1.5;        // of the loss

  double value(int64_t i, int64_t j) const {
    double square = 0;
    for (int64_t factor = 0; factor < factors; ++factor) {
      const double *a = &x[(i * factors + factor) * width], *b = &y[(j * factors + factor) * width];
      const Geodesic<double> function(&k[factor]);
      square += std::pow(function.exact_value(pair_products(a, b, width)), 2);
    }
    return std::sqrt(square) + bias[j];
  }

  template <class Call>
  Call call() {
    Call call{};
    call.rows = rows, call.width = width, call.k = k.data();
    call.x = rows_of(x, factors * width), call.y = rows_of(y, factors * width);
    if constexpr (requires { call.columns; }) call.columns = columns;
    if constexpr (requires { call.scale; }) call.scale = &scale;
    return call;
  }

  PairInputs inputs() {
    return {rows_of(x, width), rows_of(y, width), rows_of(bias, 1), k.data(), width};
  }
};

// `run(call)` does the pass that the call asks for, and `plain()` gives the right result.
template <class Call, class Run, class Plain>
void check_both_passes(const std::string& what, Points& points, Call call, Run run, Plain plain) {
  const Values want = plain();
  Values out(want.size()), grad = random_values(want.size(), 1);
  Values grad_x = points.x, grad_y = points.y;
  const int64_t stride = want.size() / points.rows;
  call.out = rows_of(out, stride);
  run(call);
  expect(close(out, want, 1e-12), what);

  call.grad = rows_of(grad, stride);
  call.grad_x = rows_of(grad_x, points.width), call.grad_y = rows_of(grad_y, points.width);
  run(call);
  for (auto [input, gradient] : {std::pair{&points.x, &grad_x}, {&points.y, &grad_y}}) {
    const Values given = *input, direction = random_values(given.size(), 1);
    const double step = 1e-7;
    double rise = 0;
    for (const double sign : {-1, 1}) {
      for (size_t i = 0; i < given.size(); ++i) (*input)[i] = given[i] + sign * step * direction[i];
      const Values moved = plain();
      for (size_t i = 0; i < want.size(); ++i) rise += sign * grad[i] * (moved[i] - want[i]);
    }
    std::copy(given.begin(), given.end(), input->begin());
    const double slope =
        std::inner_product(direction.begin(), direction.end(), gradient->begin(), 0.0);
    expect(close({slope}, {rise / (2 * step)}, 1e-5), what + ", backward");
  }
}

void check_store(Points points) {
  auto call = points.call<CdistCall>();
  call.batches = 1;
  const auto run = [&](const CdistCall& call) {
    all_pairs_in<Geodesic, double>(call, points.inputs(), kThreads);
  };
  check_both_passes("the store", points, call, run, [&] {
    Values values;
    for (int64_t i = 0; i < points.rows; ++i) {
      for (int64_t j = 0; j < points.columns; ++j) values.push_back(points.value(i, j));
    }
    return values;
  });
}

void check_log_sum_exp(Points points) {
  using Call = LorentzSpaceContrastiveLossCall;
  const auto run = [&](const Call& call) {
    ContrastiveLoss<Geodesic, double, Call> loss(call, points.inputs(), kThreads);
    call.grad.data ? loss.backward() : loss.forward();
  };
  check_both_passes("the log-sum-exp", points, points.call<Call>(), run, [&] {
    Values losses(2 * points.rows);
    for (int64_t i = 0; i < points.rows; ++i) {
      for (int64_t j = 0; j < points.rows; ++j) {
        const double term = std::exp(-points.scale * points.value(i, j));
        losses[2 * i] += term, losses[2 * j + 1] += term;
      }
    }
    for (size_t at = 0; at < losses.size(); ++at) {
      losses[at] = std::log(losses[at]) + points.scale * points.value(at / 2, at / 2);
    }
    return losses;
  });
}

void check_top_k(Points points, int64_t count) {
  auto call = points.call<NearestCall>();
  std::vector<int64_t> found(points.rows * count), want, order(points.columns);
  call.bias = rows_of(points.bias, 1), call.count = count, call.out = found.data();
  top_k<Geodesic>(call, kThreads);
  for (int64_t i = 0; i < points.rows; ++i) {
    Values values;
    for (int64_t j = 0; j < points.columns; ++j) values.push_back(points.value(i, j));
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](auto a, auto b) { return values[a] < values[b]; });
    want.insert(want.end(), order.begin(), order.begin() + count);
  }
  expect(found == want, "the top " + std::to_string(count));
}

void check_closer_rows(Points points, int64_t targets_each) {
  std::vector<int64_t> queries, targets, offsets(points.rows + 1);
  Values want;
  for (int64_t i = 0; i < points.rows; ++i) {
    Values values;
    for (int64_t j = 0; j < points.columns; ++j) values.push_back(points.value(i, j));
    for (int64_t t = 0; t < targets_each; ++t) {
      queries.push_back(i), targets.push_back(generator() % points.columns);
      const auto is_closer = [&](double value) { return value < values[targets.back()]; };
      want.push_back(1 + std::count_if(values.begin(), values.end(), is_closer));
    }
  }
  Values found(want.size());
  auto call = points.call<RanksCall>();
  call.factors = points.factors, call.count = found.size(), call.out = rows_of(found, 1);
  call.queries = queries.data(), call.targets = targets.data(), call.offsets = offsets.data();
  call.bias = rows_of(points.bias, 1);
  Ranks(call).write(kThreads);
  expect(found == want, "the count of closer rows, in " + std::to_string(points.factors));
}

}  // namespace
}  // namespace fmgnn::tests

int main() {
  using namespace fmgnn::tests;
  for (const int64_t width : {4, 24}) {  // `pair_products` takes whole vectors
    check_store({37, 21, width, 1});
    check_log_sum_exp({131, 131, width, 1});
    check_top_k({19, 301, width, 1}, 5);
    check_top_k({1, 15001, width, 1}, 70);
    check_closer_rows({19, 301, width, 1}, 3);
    check_closer_rows({1, 15001, width, 2}, 70);
  }
  return report();
}
