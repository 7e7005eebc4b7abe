// relu(dropout(x)) Wᵀ for very many rows and a weight that stays in cache. BLAS spends much of such
// a product on packing the rows; here they are read once, the ReLU and the dropout cost no pass of
// their own, and backward makes both gradients from one reading.
#include "cpu/dropout.h"
#include "cpu/parallel.h"
#include "cpu/product.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<float>;
using Floats = Matrix<float>;
constexpr int lanes = kLanes<float>;

// The dropout and the ReLU of a block of rows, either of which may be off.
class Activation {
 public:
  explicit Activation(const DropoutLinearCall& call)
      : call_(call),
        pitch_(padded<float>(call.width)),
        factors_(lanes * pitch_),
        active_(lanes * pitch_) {
    for (int64_t at = 0; at < lanes * pitch_; ++at) factors_[at] = 1;
  }

  // Draws the mask of the rows from `first` on, which all their copies then share.
  void draw(int64_t first, int count) {
    if (!call_.seed) return;
    const DropoutMask<float> mask(call_.seed, call_.rate);
    for (int64_t r = 0, pitch = pitch_; r < count; ++r) {
      const int64_t start = (first + r) * call_.width;
      float* const factors = factors_ + r * pitch;
      for (int64_t c = 0; c < pitch; c += lanes) store(factors + c, mask.factors(start + c));
    }
  }

  Block<float> forward(const Block<float>& x) {
    if (is_off()) return x;
    const Block<float> active = Block<float>::strided(active_, pitch_, x.count);
    apply(x, x, active);
    return active;
  }

  void backward(const Block<float>& x, const Block<float>& grad) {
    if (!is_off()) apply(x, grad, grad);
  }

 private:
  bool is_off() const { return !call_.relu && !call_.seed; }

  // to = from times the factors, with zeros where the ReLU stops x.
  void apply(const Block<float>& x, const Block<float>& from, const Block<float>& to) const {
    const V stopped_to = splat<V>(call_.relu ? 0 : NAN);  // no number is at most NaN
    for (int64_t r = 0, pitch = pitch_; r < x.count; ++r) {
      const float *given = x.row[r], *values = from.row[r], *factors = factors_ + r * pitch;
      float* const out = to.row[r];
      for (int64_t c = 0; c < pitch; c += lanes) {
        const V passed = select(load<float>(given + c) <= stopped_to, V{}, load<float>(values + c));
        store(out + c, passed * load<float>(factors + c));
      }
    }
  }

  const DropoutLinearCall& call_;
  int64_t pitch_;
  Buffer<float> factors_, active_;
};

}  // namespace

void dropout_linear(const DropoutLinearCall& call, int threads) {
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
  // Each task clears and adds a gradient of the weight, which costs as much as a few dozen rows.
  const Split split(call.rows, smaller(call.copies * in * out / 64, kTaskWork / 256));
  const TaskSums<float> d_weight(split.tasks, call.grad_weight.data ? out * in_pitch : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<float> x(call.x, call.copies, in), grad_x(call.grad_x, call.copies, in);
    Stage<float> result(backward ? call.grad : call.out, call.copies, out);
    Activation activation(call);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<float>(task, [&](int64_t first, int count) {
        Prefetcher ahead(x.range(first + count, call.rows), result.range(first + count, call.rows),
                         grad_x.range(first + count, call.rows));
        const Block<float> inputs = x.read(first, count), d_inputs = grad_x.target(first, count);
        const Block<float> results =
            backward ? result.read(first, count) : result.target(first, count);
        activation.draw(first, count);
        for (int64_t copy = 0; copy < call.copies; ++copy) {
          const Block<float> given = inputs.shifted(copy * in_pitch);
          const Floats y = Floats::of(results.shifted(copy * out_pitch));  // or its gradient
          if (!backward) {
            const Floats active = Floats::of(activation.forward(given));
            Product<float>{active, {transposed, out_pitch}, y, count, in, out_pitch}.run(ahead);
          }
          if (call.grad_weight.data) {
            const Floats active = Floats::of(activation.forward(given));
            const Floats to{d_weight.of(task), in_pitch};
            Product<float>{y.transposed(), active, to, out, count, in_pitch, true}.run(ahead);
          }
          if (call.grad_x.data) {
            const Block<float> to = d_inputs.shifted(copy * in_pitch);
            Product<float>{y, {weight, in_pitch}, Floats::of(to), count, out, in_pitch}.run(ahead);
            activation.backward(given, to);
          }
        }
        (backward ? grad_x : result).flush(first, count);
      });
    }
  });
  if (call.grad_weight.data) d_weight.write_totals(call.grad_weight, out, in);
}

void linear(const LinearCall& call, int threads) {
  dropout_linear({.rows = call.rows,
                  .copies = 1,
                  .width = call.width,
                  .outputs = call.outputs,
                  .relu = call.relu,
                  .x = call.x,
                  .grad_x = call.grad_x,
                  .weight = call.weight,
                  .grad_weight = call.grad_weight,
                  .out = call.out,
                  .grad = call.grad},
                 threads);
}

}  // namespace fmgnn::FMGNN_TARGET
