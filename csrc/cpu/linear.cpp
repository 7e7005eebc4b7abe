// relu(x) Wᵀ for very many rows and a weight that stays in cache. BLAS spends much of such a
// product on packing the rows; here they are read once, the ReLU costs no pass of its own, and
// backward makes both gradients from one reading.
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<float>;
using Floats = Matrix<float>;
constexpr int lanes = kLanes<float>;

// to = from, with zeros where x <= 0.
void gate(const Block<float>& x, const Block<float>& from, const Block<float>& to, int64_t pitch) {
  for (int r = 0; r < x.count; ++r) {
    for (int64_t c = 0; c < pitch; c += lanes) {
      store(to.row[r] + c,
            select(load<float>(x.row[r] + c) <= 0, V{}, load<float>(from.row[r] + c)));
    }
  }
}

}  // namespace

void linear(const LinearCall& call, int threads) {
  const int64_t in = call.width, out = call.outputs;
  const int64_t in_pitch = padded<float>(in), out_pitch = padded<float>(out);
  const bool backward = call.grad.data;
  Buffer<float> weight(out * in_pitch), transposed(backward ? 0 : in * out_pitch);
  for (int64_t o = 0; o < out; ++o) {
    read_row<float>(call.weight, o, 0, in, weight + o * in_pitch);
    for (int64_t i = 0; !backward && i < in; ++i) {
      transposed[i * out_pitch + o] = weight[o * in_pitch + i];
    }
  }
  const Split split(call.rows, in * out / 64);
  const TaskSums<float> d_weight(split.tasks, call.grad_weight.data ? out * in_pitch : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<float> x(call.x, 1, in), grad_x(call.grad_x, 1, in);
    Stage<float> result(backward ? call.grad : call.out, 1, out);
    Buffer<float> buffer(lanes * in_pitch);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<float>(task, [&](int64_t first, int count) {
        Prefetcher ahead(x.range(first + count, call.rows), result.range(first + count, call.rows),
                         grad_x.range(first + count, call.rows));
        const Block<float> given = x.read(first, count);
        const Block<float> active =
            call.relu ? Block<float>::strided(buffer, in_pitch, count) : given;
        if (call.relu) gate(given, given, active, in_pitch);
        if (!backward) {
          const Floats to = Floats::of(result.target(first, count));
          Product<float>{Floats::of(active), {transposed, out_pitch}, to, count, in, out_pitch}.run(
              ahead);
          return result.flush(first, count);
        }
        const Floats grad = Floats::of(result.read(first, count));
        if (call.grad_weight.data) {
          const Floats to{d_weight.of(task), in_pitch};
          Product<float>{grad.transposed(), Floats::of(active), to, out, count, in_pitch, true}.run(
              ahead);
        }
        if (!call.grad_x.data) return;
        const Block<float> to = grad_x.target(first, count);
        Product<float>{grad, {weight, in_pitch}, Floats::of(to), count, out, in_pitch}.run(ahead);
        if (call.relu) gate(given, to, to, in_pitch);
        grad_x.flush(first, count);
      });
    }
  });
  if (call.grad_weight.data) d_weight.write_totals(call.grad_weight, out, in);
}

}  // namespace fmgnn::FMGNN_TARGET
