// relu(dropout(x)) Wᵀ for very many rows and a weight that stays in cache. BLAS spends much of such
// a product on packing the rows; here they are read once, the ReLU and the dropout cost no pass of
// their own, and backward makes both gradients from one reading.
#include "generated/calls/linear.h"

#include "cpu/bfloat16_pairs.h"
#include "cpu/dropout.h"
#include "cpu/parallel.h"
#include "generated/calls/dropout_linear.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using Call = DropoutLinearCall;

// A slab has about this many vectors. The gradient of the weight is read and written once for each.
constexpr int64_t kSlabVectors = 48;

// Like a Stage, but it gives all copies in a slab of rows as the rows of one matrix.
template <class S>
class Slabs {
 public:
  Slabs(const Rows& rows, int64_t copies, int64_t width, int64_t slab_rows)
      : rows_(rows),
        copies_(copies),
        width_(width),
        pitch_(padded<S>(width)),
        adjacent_(rows.stride == copies * width),
        in_place_(element_size(rows.dtype) == sizeof(S) && pitch_ == width &&
                  (adjacent_ || copies == 1)),
        buffer_(in_place_ || !rows.data ? 0 : slab_rows * copies * pitch_) {}

  Matrix<S> read(int64_t first, int64_t count) const {
    if (!in_place_) for_vectors(first, count, read_row<S>);
    return target(first);
  }

  Matrix<S> target(int64_t first) const {
    if (!in_place_) return {buffer_, pitch_};
    return {static_cast<S*>(rows_.data) + first * rows_.stride, adjacent_ ? pitch_ : rows_.stride};
  }

  void flush(int64_t first, int64_t count) const {
    if (!in_place_) for_vectors(first, count, write_row<S>);
  }

  Prefetcher::Range range(int64_t first, int64_t end) const {
    if (!rows_.data || !adjacent_) return {};
    const char* const data = static_cast<const char*>(rows_.data);
    const int64_t bytes = rows_.stride * element_size(rows_.dtype);
    return {data + first * bytes, data + end * bytes};
  }

 private:
  template <class Move>
  FMGNN_INLINE void for_vectors(int64_t first, int64_t count, Move move) const {
    if (adjacent_ && pitch_ == width_) return move(rows_, first, 0, count * rows_.stride, buffer_);
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t copy = 0; copy < copies_; ++copy) {
        move(rows_, first + r, copy * width_, width_, buffer_ + (r * copies_ + copy) * pitch_);
      }
    }
  }

  Rows rows_;
  int64_t copies_, width_, pitch_;
  bool adjacent_, in_place_;
  Buffer<S> buffer_;
};

// The dropout and the ReLU of a slab, either of which may be off.
template <class S>
class Activation {
 public:
  // Dropout multiplies what it keeps by `gain`.
  Activation(const Call& call, int64_t slab_rows, S gain)
      : call_(call),
        pitch_(padded<S>(call.width)),
        gain_(gain),
        factors_(call.seed ? slab_rows * pitch_ : 0),
        active_(is_off() ? 0 : slab_rows * call.copies * pitch_) {}

  // It draws the mask of the rows from `first` on, which `backward` then uses too.
  Matrix<S> forward(Matrix<S> x, int64_t first, int64_t count) const {
    if (is_off()) return x;
    if (call_.seed) {
      const DropoutMask<S> mask(call_.seed, call_.rate);
      const V gain = splat<V>(gain_);
      for (int64_t r = 0, pitch = pitch_; r < count; ++r) {
        const int64_t start = (first + r) * call_.width;
        S* const factors = factors_ + r * pitch;
        for (int64_t c = 0; c < pitch; c += kLanes<S>) {
          store(factors + c, select(mask.keeps(start + c), gain, V{}));
        }
      }
    }
    const Matrix<S> active{active_, pitch_};
    apply(x, x, active, count, 1);
    return active;
  }

  // In place. The gradient is also multiplied by `scale`.
  void backward(Matrix<S> x, Matrix<S> grad, int64_t count, S scale) const {
    if (!is_off()) apply(x, grad, grad, count, scale);
  }

 private:
  using V = Vec<S>;

  bool is_off() const { return !call_.relu && !call_.seed; }

  // to = from times the factors, with zeros where the ReLU stops x.
  void apply(Matrix<S> x, Matrix<S> from, Matrix<S> to, int64_t count, S scale) const {
    const V stopped_to = splat<V>(call_.relu ? 0 : NAN);  // no number is at most NaN
    const int64_t pitch = pitch_, copies = call_.copies;
    const S* const factors = factors_;
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t c = 0; c < pitch; c += kLanes<S>) {
        const V factor = factors ? scale * load<S>(factors + r * pitch + c) : splat<V>(1);
        for (int64_t row = r * copies; row < (r + 1) * copies; ++row) {
          const auto is_stopped = load<S>(x.row(row) + c) <= stopped_to;
          store(to.row(row) + c, factor * select(is_stopped, V{}, load<S>(from.row(row) + c)));
        }
      }
    }
  }

  const Call& call_;
  int64_t pitch_;
  S gain_;
  Buffer<S> factors_, active_;
};

// The three products of a slab. `weight` is W in backward, and Wᵀ in forward.
template <class S>
struct PlainProducts {
  static constexpr bool keeps_bfloat16 = false;

  PlainProducts(Matrix<S> weight, int64_t depth, int64_t pitch, int64_t)
      : weight_(weight), depth_(depth), pitch_(pitch) {}

  void times_weight(Matrix<S> left, Matrix<S> to, int64_t rows, Prefetcher& ahead) const {
    Product<S>{left, weight_, to, rows, depth_, pitch_}.run(ahead);
  }

  void add_d_weight(Matrix<S> grad, Matrix<S> x, Matrix<S> to, int64_t rows,
                    Prefetcher& ahead) const {
    Product<S>{grad.transposed(), x, to, depth_, rows, pitch_, true}.run(ahead);
  }

 private:
  Matrix<S> weight_;
  int64_t depth_, pitch_;
};

// The same on pairs. All operands must be bfloat16 numbers, so dropout's scale comes afterwards.
struct PairedProducts {
  using Floats = Matrix<float>;
  using Paired = Product<float, MultiplyAddPairs>;
  static constexpr bool keeps_bfloat16 = true;

  PairedProducts(Floats weight, int64_t depth, int64_t pitch, int64_t most_rows)
      : depth_(depth),
        half_(PairedMatrix::half_of_columns(depth)),
        pitch_(pitch),
        of_weight_(half_ * pitch),
        left_(most_rows * padded<float>(depth)),
        right_(most_rows * pitch),
        weight_(of_weight_.pair_rows(weight, depth, half_, pitch)) {}

  void times_weight(Floats left, Floats to, int64_t rows, Prefetcher& ahead) const {
    const Floats pairs = left_.pair_columns(left, rows, depth_, half_);
    Paired{pairs, weight_, to, rows, half_, pitch_}.run(ahead);
  }

  void add_d_weight(Floats grad, Floats x, Floats to, int64_t rows, Prefetcher& ahead) const {
    const int64_t half = ceil_div(rows, 2);
    const Floats left = left_.pair_rows(grad, rows, half, padded<float>(depth_)).transposed();
    const Floats right = right_.pair_rows(x, rows, half, pitch_);
    Paired{left, right, to, depth_, half, pitch_, true}.run(ahead);
  }

 private:
  int64_t depth_, half_, pitch_;
  PairedMatrix of_weight_, left_, right_;
  Floats weight_;
};

template <class S>
void multiply_by(S scale, S* numbers, int64_t count) {
  for (int64_t i = 0; scale != 1 && i < count; i += kLanes<S>) {
    store(numbers + i, scale * load<S>(numbers + i));
  }
}

template <class S, class Products>
void run(const Call& call, int threads) {
  const int64_t in = call.width, out = call.outputs, copies = call.copies;
  const int64_t in_pitch = padded<S>(in), out_pitch = padded<S>(out);
  const bool backward = call.grad.data;
  const Buffer<S> weight(out * in_pitch), transposed(backward ? 0 : in * out_pitch);
  for (int64_t o = 0; o < out; ++o) {
    read_row<S>(call.weight, o, 0, in, weight + o * in_pitch);
    for (int64_t i = 0; !backward && i < in; ++i) {
      transposed[i * out_pitch + o] = weight[o * in_pitch + i];
    }
  }
  const S scale = call.seed ? DropoutMask<S>::scale_of(call.rate) : 1;
  const S early_scale = Products::keeps_bfloat16 ? 1 : scale;
  const S late_scale = Products::keeps_bfloat16 ? scale : 1;
  // Without a gradient of the weight, a short slab leaves more of the cache to the weight.
  const int64_t slab = ceil_div(call.grad_weight.data ? kSlabVectors : 12, copies);
  // Each task clears and adds a gradient of the weight, which costs as much as a few dozen rows.
  const Split split(call.rows, smaller(copies * in * out / 64, kTaskWork / 256));
  const TaskSums<S> d_weight(split.tasks, call.grad_weight.data ? out * in_pitch : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    const Slabs<S> x(call.x, copies, in, slab), grad_x(call.grad_x, copies, in, slab);
    const Slabs<S> result(backward ? call.grad : call.out, copies, out, slab);
    const Activation<S> activation(call, slab, early_scale);
    const Products products = backward
                                  ? Products({weight, in_pitch}, out, in_pitch, slab * copies)
                                  : Products({transposed, out_pitch}, in, out_pitch, slab * copies);
    for (int64_t task; queue.next(task);) {
      const int64_t end = smaller(call.rows, (task + 1) * split.rows_per_task);
      for (int64_t first = task * split.rows_per_task; first < end; first += slab) {
        const int64_t count = smaller(slab, end - first), vectors = count * copies;
        const int64_t next = first + count, next_end = smaller(next + slab, call.rows);
        Prefetcher ahead(x.range(next, next_end), result.range(next, next_end),
                         grad_x.range(next, next_end));
        const Matrix<S> given = x.read(first, count);
        const Matrix<S> active = activation.forward(given, first, count);
        if (!backward) {
          products.times_weight(active, result.target(first), vectors, ahead);
          multiply_by(late_scale, result.target(first).data, vectors * out_pitch);
          result.flush(first, count);
          continue;
        }
        const Matrix<S> grad = result.read(first, count);
        if (call.grad_weight.data) {
          products.add_d_weight(grad, active, {d_weight.of(task), in_pitch}, vectors, ahead);
        }
        if (call.grad_x.data) {
          products.times_weight(grad, grad_x.target(first), vectors, ahead);
          activation.backward(given, grad_x.target(first), count, late_scale);
          grad_x.flush(first, count);
        }
      }
      if (call.grad_weight.data) multiply_by(late_scale, d_weight.of(task), out * in_pitch);
    }
  });
  if (call.grad_weight.data) d_weight.write_totals(call.grad_weight, out, in);
}

}  // namespace

void dropout_linear(const DropoutLinearCall& call, int threads) {
  if (call.x.dtype == DType::float64) return run<double, PlainProducts<double>>(call, threads);
  if (call.x.dtype == DType::bfloat16 && call.weight.dtype == DType::bfloat16 &&
      bfloat16_pairs_pay()) {
    return run<float, PairedProducts>(call, threads);
  }
  run<float, PlainProducts<float>>(call, threads);
}

void linear(const LinearCall& call, int threads) {
  DropoutLinearCall plain;
  plain.rows = call.rows, plain.copies = 1, plain.width = call.width, plain.outputs = call.outputs;
  plain.relu = call.relu, plain.x = call.x, plain.weight = call.weight, plain.out = call.out;
  plain.grad = call.grad, plain.grad_x = call.grad_x, plain.grad_weight = call.grad_weight;
  dropout_linear(plain, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
