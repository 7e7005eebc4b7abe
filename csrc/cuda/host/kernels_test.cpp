// Runs the CUDA kernels under the sanitizers, on buffers that end with their last element, at
// aligned and unaligned addresses. Each result is compared with the CPU back end's.
#include <deque>

#include "cuda/context.h"
#include "tests/cases.h"

namespace fmgnn::tests {
namespace {

void on_cuda(const AnyCall& any) {
  std::deque<std::vector<char>> workspaces;  // they start as NaN
  const gpu::Context context{.allocate = [&](int64_t bytes) {
    return uintptr_t(workspaces.emplace_back(bytes, char(0xff)).data());
  }};
#define FMGNN_RUN(kernel, Call) \
  if (const Call* call = std::get_if<Call>(&any)) gpu::kernel(*call, context);
  FMGNN_CUDA_KERNELS(FMGNN_RUN)
}

void compare(const Case& test, const Sizes& sizes) {
  std::vector<Values> inputs = random_inputs(test);
  if (test.name ==
      "cdist") {  // on the sphere, narrow points this long have pairs near the antipode
    for (Values* points : {&inputs[0], &inputs[1]}) {
      for (double& x : *points) x *= 4;
    }
    inputs[2] = {1};
  }
  const Values grad = random_gradient(test);
  const Runner cpu = on_cpu(kernels_named("baseline"), 1);
  for (const auto& [dtype, tolerance] : {std::pair{DType::float64, 1e-11},
                                         {DType::float32, 1e-4},
                                         {DType::bfloat16, 8e-3},
                                         {DType::float16, 1e-3}}) {
    const DType mixed = element_size(dtype) == 2 ? DType::float32 : dtype;
    for (const Storage& storage :
         {Storage{.dtype = dtype}, {.dtype = dtype, .other_dtype = mixed, .misalignment = 1}}) {
      const auto got = evaluate(test, on_cuda, storage, inputs, &grad);
      const auto want = evaluate(test, cpu, storage, inputs, &grad);
      const std::string what = describe(test, sizes) + ", dtype " + std::to_string(int(dtype)) +
                               ", misalignment " + std::to_string(storage.misalignment);
      for (size_t i = 0; i < want.size(); ++i) expect(close(got[i], want[i], tolerance), what);
    }
  }
}

}  // namespace
}  // namespace fmgnn::tests

int main() {
  using namespace fmgnn::tests;
  // One row; more tiles than blocks; full and short tiles; rows that outgrow a tile.
  for (Sizes sizes : {Sizes{.rows = 1, .width = 2, .manifolds = 1, .columns = 1},
                      {.rows = 230, .width = 3, .manifolds = 2, .columns = 70},
                      {.rows = 37, .width = 64, .manifolds = 3, .columns = 100},
                      {.rows = 9, .width = 132, .manifolds = 4, .columns = 3},
                      {.rows = 3, .width = 2049, .manifolds = 3, .columns = 2},
                      {.rows = 2, .width = 7000, .manifolds = 2, .columns = 1}}) {
    for (const bool shared : {false, true}) {
      sizes.shared = shared;
      for (const Case& test : cases_of(sizes)) {
        if (test.on_cuda) compare(test, sizes);
      }
    }
  }
  return report();
}
