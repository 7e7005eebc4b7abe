// Lift, distances, centering and attention for one block of nodes at a time, so that [N, M, K]
// never exists. With a linear head, [N, K] does not either. Backward recomputes the block.
#include "cpu/parallel.h"
#include "cpu/readout_lanes.h"
#include "cpu/readout_rows.h"
#include "generated/calls/coreset_logits.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

// The rows whose bits are set.
template <class S>
Block<S> chosen(const Block<S>& block, unsigned bits) {
  Block<S> some{.count = 0};
  for (; bits; bits &= bits - 1) some.row[some.count++] = block.row[__builtin_ctz(bits)];
  for (int r = some.count; r < kLanes<S>; ++r) some.row[r] = some.row[r - 1];
  return some;
}

// One thread's readout. It goes by lanes if there is a shared coreset, and redoes by rows the nodes
// that this does not suit. So a node's result never depends on the other nodes of its block.
template <int M, class S>
class Readout {
 public:
  Readout(const CoresetReadoutCall& call, const std::optional<SharedCoreset>& coreset)
      : call_(call) {
    if (coreset) by_lanes_.emplace(*coreset, call.grad.data);
  }

  void forward(const Block<S>& v, const Block<S>& e, Prefetcher& ahead) {
    unsigned left = (1u << v.count) - 1;
    if constexpr (!kIsDouble<S>) {
      if (by_lanes_) left = by_lanes_->forward(v, e, ahead);
    }
    if (!left) return;
    const Block<S> of_left = chosen(e, left);
    by_rows().forward(chosen(v, left), &of_left, ahead);
  }

  // It writes the embeddings too, unless `e` is null.
  void backward(const Block<S>& v, const Block<S>* e, const Block<S>& d_e, const Block<S>& d_v,
                CoresetGradients<S> sums, Prefetcher& ahead) {
    unsigned left = (1u << v.count) - 1;
    if constexpr (!kIsDouble<S>) {
      if (by_lanes_) left = by_lanes_->backward(v, e, d_e, d_v, ahead);
    }
    if (!left) return;
    const Block<S> of_left = chosen(e ? *e : d_e, left);
    by_rows().forward(chosen(v, left), e ? &of_left : nullptr, ahead);
    by_rows().backward(chosen(d_e, left), chosen(d_v, left), sums, ahead);
  }

  void finish_task(CoresetGradients<S> sums) {
    if (by_rows_) by_rows_->finish_task(sums);
  }

 private:
  RowReadout<M, S>& by_rows() { return by_rows_ ? *by_rows_ : by_rows_.emplace(call_); }

  const CoresetReadoutCall& call_;
  std::optional<LaneReadout<M>> by_lanes_;
  std::optional<RowReadout<M, S>> by_rows_;
};

// logits = e Wᵀ + bias, on a block of embeddings in the cache.
template <class S>
class Head {
 public:
  Head(const CoresetLogitsCall& call, int64_t tasks)
      : call_(call),
        size_(call.landmarks),
        outputs_(call.outputs),
        columns_(padded<S>(size_)),
        pitch_(padded<S>(outputs_)),
        weight_(outputs_ * columns_),
        transposed_(size_ * pitch_),
        bias_(pitch_ + kLanes<S>),
        d_weight_(tasks, call.grad_weight.data ? outputs_ * columns_ : 0),
        d_bias_(tasks, call.grad_bias.data ? pitch_ : 0) {
    for (int64_t o = 0; o < outputs_; ++o) {
      read_row<S>(call.weight, o, 0, size_, weight_ + o * columns_);
      read_row<S>(call.bias, o, 0, 1, bias_ + o);
      for (int64_t j = 0; j < size_; ++j) transposed_[j * pitch_ + o] = weight_[o * columns_ + j];
    }
  }

  void forward(const Block<S>& e, const Block<S>& logits, Prefetcher& ahead) const {
    for (int r = 0; r < e.count; ++r) {
      for (int64_t c = 0; c < pitch_; c += kLanes<S>) store(logits.row[r] + c, load<S>(bias_ + c));
    }
    Product<S>{of(e), {transposed_, pitch_}, of(logits), e.count, size_, pitch_, true}.run(ahead);
  }

  void find_d_e(const Block<S>& grad, const Block<S>& d_e, Prefetcher& ahead) const {
    Product<S>{of(grad), {weight_, columns_}, of(d_e), grad.count, outputs_, columns_}.run(ahead);
  }

  void add_gradients(int64_t task, const Block<S>& e, const Block<S>& grad,
                     Prefetcher& ahead) const {
    if (call_.grad_weight.data) {
      const Matrix<S> to{d_weight_.of(task), columns_};
      Product<S>{of(grad).transposed(), of(e), to, outputs_, e.count, columns_, true}.run(ahead);
    }
    for (int64_t c = 0; call_.grad_bias.data && c < pitch_; c += kLanes<S>) {
      Vec<S> sum{};
      for (int r = 0; r < grad.count; ++r) sum += load<S>(grad.row[r] + c);
      add_to(d_bias_.of(task) + c, sum);
    }
  }

  void write_gradients() const {
    if (call_.grad_weight.data) d_weight_.write_totals(call_.grad_weight, outputs_, size_);
    if (call_.grad_bias.data) d_bias_.write_totals(call_.grad_bias, 1, outputs_);
  }

 private:
  static Matrix<S> of(const Block<S>& block) { return Matrix<S>::of(block); }

  const CoresetLogitsCall& call_;
  int64_t size_, outputs_, columns_, pitch_;
  Buffer<S> weight_, transposed_, bias_;
  TaskSums<S> d_weight_, d_bias_;
};

// `with_head` may be null. If it is not, `call.out` and `call.grad` are those of the logits.
template <int M, class S>
void run(const CoresetReadoutCall& call, const CoresetLogitsCall* with_head, int threads) {
  const int64_t width = call.width, size = call.landmarks, columns = padded<S>(size);
  const bool backward = call.grad.data;
  // k acts through the landmarks' lift too.
  const int64_t landmark_size = call.grad_coreset.data || call.grad_k ? size * padded<S>(width) : 0;
  const int64_t head_size = with_head ? with_head->outputs * columns : 0;
  const Split split(call.rows, M * size * (width + 16) / 128,
                    max_tasks_keeping((M * landmark_size + head_size) * sizeof(S)));
  const TaskSums<S> landmark_sums(split.tasks * M, landmark_size);
  const TaskSums<double> k_sums(split.tasks, M);
  std::optional<SharedCoreset> coreset;
  std::optional<Head<S>> head;
  if (SharedCoreset::suits(call)) coreset.emplace(call);
  if (with_head) head.emplace(*with_head, split.tasks);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> v(call.v, M, width), grad_v(call.grad_v, backward * M, width);
    Stage<S> result(backward ? call.grad : call.out, 1, head ? with_head->outputs : size);
    const Buffer<S> embeddings(head ? kLanes<S> * 2 * columns : 0);  // and their gradients
    Readout<M, S> readout(call, coreset);

    for (int64_t task; queue.next(task);) {
      const CoresetGradients<S> sums{landmark_size ? landmark_sums.of(task * M) : nullptr,
                                     call.grad_k ? k_sums.of(task) : nullptr};
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        Prefetcher ahead(v.range(first + count, call.rows),
                         result.range(first + backward * count, call.rows),
                         grad_v.range(first, call.rows));
        const Block<S> tangent = v.read(first, count);
        const Block<S> outer = backward ? result.read(first, count) : result.target(first, count);
        const Block<S> e = head ? Block<S>::strided(embeddings, 2 * columns, count) : outer;
        if (!backward) {
          readout.forward(tangent, e, ahead);
          if (head) head->forward(e, outer, ahead);
          return result.flush(first, count);
        }
        const Block<S> d_e = head ? e.shifted(columns) : outer;
        if (head) head->find_d_e(outer, d_e, ahead);
        const Block<S> d_v = grad_v.target(first, count);
        readout.backward(tangent, head ? &e : nullptr, d_e, d_v, sums, ahead);
        if (head) head->add_gradients(task, e, outer, ahead);
        grad_v.flush(first, count);
      });
      readout.finish_task(sums);
    }
  });

  if (call.grad_k) k_sums.total(0, M, call.grad_k);
  if (call.grad_coreset.data) landmark_sums.write_totals(call.grad_coreset, size, width);
  if (head) head->write_gradients();
}

void run(const CoresetReadoutCall& call, const CoresetLogitsCall* with_head, int threads) {
  // The gradient in k is the small remainder of a sum over all pairs, too small for float32.
  const bool wide = call.v.dtype == DType::float64 || call.grad_k;
  with_manifolds(call.manifolds, [&]<int M>() {
    wide ? run<M, double>(call, with_head, threads) : run<M, float>(call, with_head, threads);
  });
}

}  // namespace

void coreset_readout(const CoresetReadoutCall& call, int threads) { run(call, nullptr, threads); }

void coreset_logits(const CoresetLogitsCall& call, int threads) {
  CoresetReadoutCall body;
  body.rows = call.rows, body.manifolds = call.manifolds, body.width = call.width;
  body.landmarks = call.landmarks, body.attention = call.attention;
  body.v = call.v, body.coreset = call.coreset, body.k = call.k, body.out = call.out;
  body.grad_v = call.grad_v, body.grad_coreset = call.grad_coreset, body.grad_k = call.grad_k;
  body.grad = call.grad;
  run(body, &call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
