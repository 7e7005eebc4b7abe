// A case for each op of the table, its random inputs, and the way to run it on any back end.
#pragma once

#include <algorithm>
#include <cstdio>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <variant>

#include "cpu/kernels.h"
#include "tests/array.h"

namespace fmgnn::tests {

struct Sizes {
  int64_t rows, width, manifolds, columns;
  bool shared = false;  // one vector serves all manifolds, where an op allows that
  int option = 0;       // chooses among the values of each option

  static constexpr int64_t kHubEdges = 300;

  // The generated cases take the size of each axis from these, as the op table says.
  int64_t batches() const { return 1 + manifolds % 2; }
  int64_t manifolds_or_1() const { return shared ? 1 : manifolds; }
  int64_t rows_of_k() const { return manifolds % 2 ? 1 : rows; }
  int64_t rows_of_scalar() const { return manifolds < 3 ? 1 : rows; }
  int64_t around(int64_t fixed) const { return 1 + fixed * (manifolds - 1); }
};

enum class Kind {
  floats,
  bounded,
  lengths,
  hyperboloid_points,
  doubles,
  edge_weights,
  int32,
  int64,
  offsets,
  seed
};

struct Operand {
  std::string field;
  int64_t rows, width;
  Kind kind;
  int64_t into = 0;            // the size that indices point into
  double least = 0, most = 0;  // of the kinds `bounded`, `doubles` and `edge_weights`
  bool repeated = false;       // its one row serves all
  bool differentiable = false, backward_only = false;
};

}  // namespace fmgnn::tests

#include "generated/test_cases.h"

namespace fmgnn::tests {

struct Case {
  std::string name;
  AnyCall call;
  std::map<std::string, int64_t> sizes;
  std::vector<std::string> options;
  std::vector<Operand> operands;
  Operand result;
  bool on_cuda, keeps_result;
};

// Sets the call's field of this name to `make(field)`, if `make` takes a field of its type.
template <class Make>
void set_field(AnyCall& any, const std::string& name, Make make) {
  const auto assign = [&](auto& field) {
    if constexpr (requires { field = make(field); }) return void(field = make(field));
    throw std::logic_error("the field " + name + " has another type");
  };
  if (!std::visit([&](auto& call) { return call.with_field(name, assign); }, any)) {
    throw std::logic_error("no field is called " + name);
  }
}

struct AsOption {
  int choice;

  bool operator()(std::same_as<bool> auto) const { return choice % 2 == 0; }
  int64_t operator()(std::same_as<int64_t> auto) const { return 1 + (choice + 2) % 4; }
  double operator()(std::same_as<double> auto) const { return 0.25 * ((choice + 1) % 5); }
  template <class Enum>
    requires std::is_enum_v<Enum>
  Enum operator()(Enum value) const {
    return Enum(choice % names_of(value).size());
  }
};

struct AsMemory {
  Rows rows;

  Rows operator()(Rows) const { return rows; }
  template <class T>
  T* operator()(T*) const {
    return static_cast<T*>(rows.data);
  }
};

inline std::vector<Case> cases_of(const Sizes& sizes) {
  std::vector<Case> cases = declared_cases<Case>(sizes);
  if (sizes.shared) {
    std::erase_if(cases, [](const Case& test) { return !test.sizes.contains("manifolds_or_1"); });
  }
  for (Case& test : cases) {
    for (const auto& size : test.sizes) {
      set_field(test.call, size.first, [&](std::same_as<int64_t> auto) { return size.second; });
    }
    for (const std::string& name : test.options) set_field(test.call, name, AsOption{sizes.option});
  }
  return cases;
}

inline std::mt19937 generator(0);

// The values are exact in every dtype.
inline Values random_between(int64_t count, double least, double most) {
  Values values(count);
  for (double& x : values) x = std::uniform_real_distribution<double>(least, most)(generator);
  return Array(Array(values, DType::bfloat16).values(), DType::float16).values();
}

inline Values random_values(int64_t count, double scale) {
  return random_between(count, -scale, scale);
}

// `position` is the operand's, among the op's.
inline Values random_operand(const Operand& operand, int position) {
  const int64_t count = operand.rows * operand.width;
  Values values = random_values(count, 0.6 / std::sqrt(operand.width));
  switch (operand.kind) {
    case Kind::floats:
      return values;
    case Kind::lengths:
      for (double& length : values) length = generator() % 12 ? 0.25 * (1 + generator() % 11) : -1;
      return values;
    case Kind::hyperboloid_points:  // the formulas hold off it too, so a large time is enough
      for (int64_t row = 0; row < operand.rows; ++row) values[row * operand.width] = 1 + position;
      return values;
    case Kind::bounded:
    case Kind::doubles:
    case Kind::edge_weights:
      return random_between(count, operand.least, operand.most);
    case Kind::int32:
      if (operand.field == "order") {
        std::iota(values.begin(), values.end(), 0);
        std::shuffle(values.begin(), values.end(), generator);
        return values;
      }
      [[fallthrough]];
    case Kind::int64:
      for (double& index : values) index = generator() % operand.into;
      return values;
    case Kind::seed:
      for (double& word : values) word = generator();
      return values;
    case Kind::offsets:  // a hub, then short segments, then empty ones
      for (int64_t i = 0; i < count; ++i)
        values[i] = std::min(operand.into, Sizes::kHubEdges + 4 * i);
      values.front() = 0, values.back() = operand.into;
      return values;
  }
  throw std::logic_error("unknown kind of operand");
}

// Of the table's `graph_arrays`, the second three must be the first three, grouped by source.
inline void reverse_graph(Values* arrays) {
  const Values &weights = arrays[0], &offsets = arrays[1], &sources = arrays[2];
  Values &out_weights = arrays[3], &out_offsets = arrays[4], &targets = arrays[5];
  const Values& order = arrays[6];
  const size_t source_count = out_offsets.size() - 1;
  size_t next = 0;
  for (size_t segment = 0; segment < source_count; ++segment) {
    const size_t source = source_count == order.size() ? order[segment] : segment;
    for (size_t edge = 0; edge < sources.size(); ++edge) {
      if (sources[edge] != source) continue;
      out_weights[next] = weights[edge];
      targets[next++] =
          order[std::upper_bound(offsets.begin(), offsets.end(), edge) - offsets.begin() - 1];
    }
    out_offsets[segment + 1] = next;
  }
}

inline std::vector<Values> random_inputs(const Case& test) {
  std::vector<Values> inputs;
  for (const Operand& operand : test.operands)
    inputs.push_back(random_operand(operand, inputs.size()));
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Operand& operand = test.operands[i];
    if (operand.kind == Kind::edge_weights && operand.backward_only) reverse_graph(&inputs[i - 3]);
  }
  return inputs;
}

inline Values random_gradient(const Case& test) {
  return random_values(test.result.rows * test.result.width, 1);
}

struct Storage {
  DType dtype;
  DType other_dtype = dtype;  // of the floating operands after the first
  int misalignment = 0;
};

using Runner = std::function<void(const AnyCall&)>;

inline Runner on_cpu(const CpuKernels& cpu, int threads) {
  return [&cpu, threads](const AnyCall& any) {
#define FMGNN_RUN(kernel, Call) \
  if (const Call* call = std::get_if<Call>(&any)) cpu.kernel(*call, threads);
    FMGNN_CPU_KERNELS(FMGNN_RUN)
#undef FMGNN_RUN
  };
}

// The result; then, if `grad` is given, each operand's gradient, which is empty if it has none.
inline std::vector<Values> evaluate(const Case& test, const Runner& run, const Storage& storage,
                                    const std::vector<Values>& inputs, const Values* grad) {
  AnyCall call = test.call;
  std::vector<Array> arrays;
  // Stores an array for the field, and returns its place in `arrays`. An output starts as NaN.
  const auto attach = [&](const std::string& field, const Operand& operand, const Values* values) {
    const Values given = values ? *values : Values(operand.rows * operand.width, NAN);
    const bool is_first = &operand == &test.operands[0] || &operand == &test.result;
    const Kind kind = operand.kind;
    if (kind == Kind::int32) {
      arrays.push_back(Array::of_indices<int32_t>(given));
    } else if (kind == Kind::int64 || kind == Kind::offsets || kind == Kind::seed) {
      arrays.push_back(Array::of_indices<int64_t>(given));
    } else if (kind == Kind::doubles) {
      arrays.emplace_back(given, DType::float64);
    } else if (kind == Kind::edge_weights) {
      arrays.emplace_back(given, storage.dtype == DType::float64 ? DType::float64 : DType::float32);
    } else {
      arrays.emplace_back(given, is_first ? storage.dtype : storage.other_dtype,
                          storage.misalignment);
    }
    set_field(call, field, AsMemory{arrays.back().rows(operand.repeated ? 0 : operand.width)});
    return arrays.size() - 1;
  };

  for (size_t i = 0; i < inputs.size(); ++i)
    attach(test.operands[i].field, test.operands[i], &inputs[i]);
  const size_t out = attach("out", test.result, nullptr);
  run(call);
  std::vector<Values> results{arrays[out].values()};
  if (!grad) return results;

  set_field(call, "out", AsMemory{});
  if (test.keeps_result) set_field(call, "result", AsMemory{arrays[out].rows(test.result.width)});
  size_t next = attach("grad", test.result, grad) + 1;
  for (const Operand& operand : test.operands) {
    if (operand.differentiable) attach("grad_" + operand.field, operand, nullptr);
  }
  run(call);
  for (const Operand& operand : test.operands) {
    results.push_back(operand.differentiable ? arrays[next++].values() : Values{});
  }
  return results;
}

// Relative to the largest entry, or to 1. A NaN is never close.
inline bool close(const Values& got, const Values& want, double tolerance) {
  double largest = 1;
  for (double x : want) largest = std::max(largest, std::abs(x));
  for (size_t i = 0; i < want.size(); ++i) {
    if (!(std::abs(got[i] - want[i]) <= tolerance * largest)) return false;
  }
  return true;
}

inline int passed = 0, failed = 0;

inline void expect(bool holds, const std::string& what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("FAILED %s\n", what.c_str());
}

// The program's exit status.
inline int report() {
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}

inline std::string describe(const Case& test, const Sizes& sizes) {
  return test.name + " [" + std::to_string(sizes.rows) + ", " + std::to_string(sizes.width) + "]";
}

}  // namespace fmgnn::tests
