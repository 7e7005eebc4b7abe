// relu(x) Wᵀ for very many rows and a weight that stays in cache. BLAS spends much of such a
// product on packing the rows; here they are read once, the ReLU costs no pass of its own, and
// backward makes both gradients from one reading.
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<float>;
constexpr int lanes = kLanes<float>;

struct Matrix {
  float* data;
  int64_t row_stride, column_stride = 1;

  static Matrix of(const Block<float>& block) {
    return {block.row[0], block.row[1] - block.row[0]};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
  FMGNN_INLINE float* row(int64_t r) const { return data + r * row_stride; }
};

// c = a b, or c += a b, with a [rows, depth]. The rows of b and c are dense, `pitch` long.
struct Product {
  Matrix a, b, c;
  int64_t rows, depth, pitch;
  bool adds = false;

  void run(Prefetcher& ahead) const {
    constexpr int wide = kRegisters / 8;
    int64_t column = 0;
    for (; column + wide * lanes <= pitch; column += wide * lanes) strip<4, wide>(column, ahead);
    for (; column < pitch; column += lanes) strip<8, 1>(column, ahead);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) void strip(int64_t column, Prefetcher& ahead) const {
    Prefetcher requests = ahead;
    for (int64_t first = 0; first < rows; first += Rows) {
      const float* left[Rows];
      float* to[Rows];
      V sums[Rows][Vectors];
      FMGNN_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const int64_t row = smaller(first + r, rows - 1);  // spare rows repeat the last
        left[r] = a.row(row), to[r] = c.row(row) + column;
        FMGNN_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = adds ? load<float>(to[r] + v * lanes) : V{};
      }
      const float* right = b.data + column;
      for (int64_t t = 0, at = 0; t < depth; ++t, at += a.column_stride, right += b.row_stride) {
        requests.step();
        FMGNN_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
          const int r = i / Vectors, v = i % Vectors;
          sums[r][v] += left[r][at] * load<float>(right + v * lanes);
        }
      }
      FMGNN_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        store(to[i / Vectors] + i % Vectors * lanes, sums[i / Vectors][i % Vectors]);
      }
    }
    ahead = requests;
  }
};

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
  const int64_t in = call.in, out = call.out_width;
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
          const Matrix to = Matrix::of(result.target(first, count));
          Product{Matrix::of(active), {transposed, out_pitch}, to, count, in, out_pitch}.run(ahead);
          return result.flush(first, count);
        }
        const Matrix grad = Matrix::of(result.read(first, count));
        if (call.grad_weight.data) {
          const Matrix to{d_weight.of(task), in_pitch};
          Product{grad.transposed(), Matrix::of(active), to, out, count, in_pitch, true}.run(ahead);
        }
        if (!call.grad_x.data) return;
        const Block<float> to = grad_x.target(first, count);
        Product{grad, {weight, in_pitch}, Matrix::of(to), count, out, in_pitch}.run(ahead);
        if (call.relu) gate(given, to, to, in_pitch);
        grad_x.flush(first, count);
      });
    }
  });
  if (call.grad_weight.data) d_weight.write_totals(call.grad_weight, out, in);
}

}  // namespace fmgnn::FMGNN_TARGET
