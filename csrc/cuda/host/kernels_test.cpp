// Runs the CUDA kernels under the sanitizers, on buffers that end with their last element, at
// aligned and unaligned addresses. Each result is compared with the CPU back end's.
#include "cpu/kernels.h"

#include <algorithm>
#include <cstdio>
#include <deque>
#include <random>

#include "cuda/elements.h"

namespace fmgnn::gpu {
namespace {

// The memory of one run. Runs with the same layout get the same inputs.
class Arena {
 public:
  Arena(DType dtype, int misalignment) : dtype(dtype), misalignment_(misalignment) {}

  Rows input(int64_t rows, int64_t width, double scale, DType type) {
    const Rows array = allocate(rows, width, type);
    std::uniform_real_distribution<double> entry(-scale, scale);
    for (int64_t i = 0; i < rows * width; ++i) write_one(array, 0, i, entry(generator_));
    return array;
  }

  Rows output(int64_t rows, int64_t width, DType type) {
    return outputs_.emplace_back(allocate(rows, width, type), rows * width).first;
  }

  double* doubles(std::initializer_list<double> values) {
    auto* data = static_cast<double*>(allocate(1, values.size(), DType::float64).data);
    std::ranges::copy(values, data);
    return data;
  }

  double* sums(int64_t count) {
    return static_cast<double*>(output(1, count, DType::float64).data);
  }

  Context context() {
    return {0, 0, [this](int64_t bytes) { return uintptr_t(poisoned(bytes)); }};
  }

  // Relative to each output's largest entry, or to 1. A NaN matches nothing.
  bool matches(const Arena& other, double tolerance) const {
    for (size_t o = 0; o < outputs_.size(); ++o) {
      const auto& [got, size] = outputs_[o];
      double largest = 1, worst = 0;
      for (int64_t i = 0; i < size; ++i) {
        const double want = read_one<double>(other.outputs_[o].first, 0, i);
        const double error = std::abs(read_one<double>(got, 0, i) - want);
        if (std::isnan(error)) return false;
        largest = std::max(largest, std::abs(want)), worst = std::max(worst, error);
      }
      if (worst > tolerance * largest) return false;
    }
    return true;
  }

  const DType dtype;

 private:
  char* poisoned(int64_t bytes) { return blocks_.emplace_back(bytes, char(0xff)).data(); }

  Rows allocate(int64_t rows, int64_t width, DType type) {
    const int skipped = misalignment_ * size_of(type);
    return {poisoned(skipped + rows * width * size_of(type)) + skipped, type, width};
  }

  const int misalignment_;
  std::mt19937 generator_;
  std::deque<std::vector<char>> blocks_;
  std::vector<std::pair<Rows, int64_t>> outputs_;
};

struct Shape {
  int64_t rows, width, columns;
  int manifolds;
};

// With unaligned halves, y is float32.
DType dtype_of_y(const Rows& x) {
  return size_of(x.dtype) == 2 && uintptr_t(x.data) % 16 ? DType::float32 : x.dtype;
}

RowCall row_call(RowOp op, const Shape& shape, bool backward, Arena& arena) {
  const int64_t n = shape.rows, d = shape.width;
  const bool fuses = op >= RowOp::fuse, has_bias = op >= RowOp::fuse_tangent;
  const bool has_y = op == RowOp::mobius_add || op == RowOp::dist;
  const int m = fuses ? shape.manifolds : 1;
  const int64_t x_width = op == RowOp::fuse_shared_tangent ? d : m * d;
  const int64_t out_width = op == RowOp::dist ? 1 : m * d;
  const double scale = 0.8 / std::sqrt(d);

  RowCall call{op, n, d, m, arena.input(n, x_width, scale, arena.dtype)};
  call.k = arena.doubles({-1, 1, 0, -0.5});
  if (has_y || has_bias) call.y = arena.input(has_y ? n : 1, d, scale, dtype_of_y(call.x));
  if (has_bias) call.y.stride = 0;
  if (fuses) call.lam = arena.input(m, m, 0.5, dtype_of_y(call.x));
  if (!backward) {
    call.out = arena.output(n, out_width, arena.dtype);
    return call;
  }
  call.grad = arena.input(n, out_width, 1, arena.dtype);
  call.grad_x = arena.output(n, x_width, arena.dtype);
  if (has_y) call.grad_y = arena.output(n, d, call.y.dtype);
  call.sums = arena.sums(m + fuses * m * m + has_bias * d);
  return call;
}

// On the sphere, narrow points of this size have some pairs near the antipode.
CdistCall cdist_call(const Shape& shape, bool backward, Arena& arena) {
  const int64_t batches = 1 + shape.manifolds % 2, d = shape.width;
  const int64_t xs = batches * shape.rows, ys = batches * shape.columns;
  const double scale = 2 / std::sqrt(d);
  CdistCall call{batches, shape.rows, shape.columns, d, arena.input(xs, d, scale, arena.dtype)};
  call.y = arena.input(ys, d, scale, dtype_of_y(call.x));
  call.k = arena.doubles({1});
  if (!backward) {
    call.out = arena.output(xs, shape.columns, arena.dtype);
    return call;
  }
  call.grad = arena.input(xs, shape.columns, 1, arena.dtype);
  call.grad_x = arena.output(xs, d, arena.dtype);
  call.grad_y = arena.output(ys, d, call.y.dtype);
  call.grad_k = arena.sums(1);
  return call;
}

int runs = 0, failures = 0;

template <class Call, class Make>
void compare(const std::string& name, void (*on_gpu)(const Call&, const Context&),
             void (*on_cpu)(const Call&, int), Make make) {
  constexpr double tolerances[] = {1e-11, 1e-4, 8e-3, 1e-3};  // in the order of DType
  for (int dtype = 0; dtype < 4; ++dtype) {
    for (const int misalignment : {0, 1}) {
      for (const bool backward : {false, true}) {
        Arena gpu(DType(dtype), misalignment), cpu(DType(dtype), misalignment);
        on_gpu(make(backward, gpu), gpu.context());
        on_cpu(make(backward, cpu), 1);
        ++runs;
        if (gpu.matches(cpu, tolerances[dtype])) continue;
        ++failures;
        std::printf("FAILED %s: dtype %d, misalignment %d, backward %d\n", name.c_str(), dtype,
                    misalignment, backward);
      }
    }
  }
}

}  // namespace
}  // namespace fmgnn::gpu

int main() {
  using namespace fmgnn;
  const CpuKernels& cpu = kernels_named("baseline");
  // One row; more tiles than blocks; full and short tiles; rows that outgrow a tile.
  const gpu::Shape shapes[] = {{1, 2, 1, 1},   {230, 3, 70, 2}, {37, 64, 100, 3},
                               {9, 132, 3, 4}, {3, 2049, 2, 3}, {2, 7000, 1, 2}};
  for (const gpu::Shape& shape : shapes) {
    const std::string width = ", width " + std::to_string(shape.width);
    for (int op = 0; op <= int(RowOp::fuse_shared_tangent); ++op) {
      gpu::compare("row op " + std::to_string(op) + width, gpu::row_op, cpu.row_op,
                   std::bind_front(gpu::row_call, RowOp(op), shape));
    }
    gpu::compare("cdist" + width, gpu::cdist, cpu.cdist, std::bind_front(gpu::cdist_call, shape));
  }
  std::printf("%d runs, %d failed\n", gpu::runs, gpu::failures);
  return gpu::failures != 0;
}
