// Attention on the hyperboloid: the pairs' reduction to a centroid under a softmax. A thread takes
// a head's queries a panel at a time. It tries each panel in float, and redoes it in double if
// float would lose digits. attention/ has the steps: the mask, the weights, the centroids and the
// gradients.
#include "cpu/attention/gradients.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {
namespace {

constexpr int64_t kPanel = PanelWeights<float>::kPanel;

// A head's panels are dealt out in turn to `parts` tasks, which evens out a causal mask.
struct Task {
  int64_t head, part, parts;
};

// Enough for `wanted` tasks in all, if each then still has two panels.
int64_t parts_for(const Call& call, int64_t wanted) {
  return larger(1, smaller(ceil_div(wanted, call.batches * call.heads), call.rows / (2 * kPanel)));
}

int threads_for(const Call& call, int threads) {
  const double pairs = double(call.batches * call.heads) * call.rows * call.columns;
  return pairs * (call.width + call.value_width + 32) < 64 * kTaskWork ? 1 : threads;
}

// A thread's two kinds of tile. Each is made when it is first needed.
template <template <class> class Panels>
class Tiers {
 public:
  explicit Tiers(const Call& call) : call_(call) {}

  template <class S>
  Panels<S>& in(int64_t head) {
    auto& panels = std::get<std::optional<Panels<S>>>(tiers_);
    if (!panels) panels.emplace(call_);
    panels->select_head(head);
    return *panels;
  }

  // Calls `take(panels, rows)` for the task's rows. It returns false if they need double.
  template <class Take>
  void run(Task task, Take take) {
    const Span all{0, call_.rows};
    int64_t lead = 0;  // of float's successes over its failures, which cost half a panel each
    for (int64_t number = task.part; number * kPanel < all.end; number += task.parts) {
      const Span rows = all.part(number, kPanel);
      if (call_.query.dtype != DType::float64 && lead > -2) {
        const bool is_done = take(in<float>(task.head), rows);
        lead = smaller(lead + (is_done ? 1 : -1), 2);
        if (is_done) continue;
      }
      constexpr int64_t kHalf = PanelWeights<double>::kPanel;
      for (int64_t half = 0; half * kHalf < rows.size(); ++half) {
        take(in<double>(task.head), rows.part(half, kHalf));
      }
    }
  }

 private:
  const Call& call_;
  std::tuple<std::optional<Panels<float>>, std::optional<Panels<double>>> tiers_;
};

void forward(const Call& call, int threads) {
  const int64_t parts = parts_for(call, 64);
  in_parallel(threads, call.batches * call.heads * parts, [&](TaskQueue& queue) {
    Tiers<PanelCentroids> tiers(call);
    for (int64_t task; queue.next(task);) {
      tiers.run({task / parts, task % parts, parts},
                [](auto& panels, Span rows) { return panels.forward(rows); });
    }
  });
}

void backward_task(Tiers<PanelGradients>& tiers, Task task, const TaskGradients& to) {
  // The keys' sums in float pass into those in double this often, which bounds their rounding.
  constexpr int64_t kRunPanels = 256;
  int64_t in_float = 0;
  bool has_double = false;
  const auto widen = [&] {
    PanelGradients<float>& narrow = tiers.in<float>(task.head);
    PanelGradients<double>& wide = tiers.in<double>(task.head);
    narrow.d_keys.move_to(wide.d_keys), narrow.d_values.move_to(wide.d_values);
    in_float = 0, has_double = true;
  };
  tiers.run(task, [&]<class S>(PanelGradients<S>& panels, Span rows) {
    if (!panels.backward(rows, to)) return false;
    has_double |= kIsDouble<S>;
    if (!kIsDouble<S> && ++in_float == kRunPanels) widen();
    return true;
  });
  if (!has_double) return tiers.in<float>(task.head).finish(to);
  if (in_float) widen();
  tiers.in<double>(task.head).finish(to);
}

// The gradient of the keys or the values. If a head has several tasks, each writes a copy.
class HeadShares {
 public:
  HeadShares(const Call& call, const Rows& gradient, int64_t width, int64_t parts)
      : gradient_(gradient),
        copies_{nullptr, gradient.dtype == DType::float64 ? DType::float64 : DType::float32,
                call.columns * width},
        heads_(call.batches * call.heads),
        width_(width),
        parts_(parts),
        bytes_(gradient.data && parts > 1
                   ? heads_ * parts * copies_.stride * element_size(copies_.dtype)
                   : 0) {
    copies_.data = bytes_;
  }

  Rows of(Task task) const {
    return copies_.data ? rows_of_head(copies_, task.head * parts_ + task.part, width_)
                        : rows_of_head(gradient_, task.head, width_);
  }

  void add_up(int threads) const {
    constexpr int64_t kPiece = 1024;
    if (!copies_.data) return;
    const int64_t pieces = ceil_div(copies_.stride, kPiece);
    in_parallel(threads, heads_ * pieces, [&](TaskQueue& queue) {
      for (int64_t task; queue.next(task);) {
        const Span piece = Span{0, copies_.stride}.part(task % pieces, kPiece);
        double sum[kPiece] = {}, term[kPiece];
        for (int64_t part = 0; part < parts_; ++part) {
          read_row(copies_, task / pieces * parts_ + part, piece.first, piece.size(), term);
          add_multiple(sum, 1, term, piece.size());
        }
        write_row(gradient_, task / pieces, piece.first, piece.size(), sum);
      }
    });
  }

 private:
  Rows gradient_, copies_;
  int64_t heads_, width_, parts_;
  Buffer<char> bytes_;
};

void backward(const Call& call, int threads) {
  constexpr int64_t kLeastTasks = 8;  // more would need more copies of the gradients
  const int64_t heads = call.batches * call.heads;
  const bool trains_mask = call.grad_mask.data;
  const int64_t parts = trains_mask ? 1 : parts_for(call, kLeastTasks);
  const HeadShares d_keys(call, call.grad_key, call.width, parts);
  const HeadShares d_values(call, call.grad_value, call.value_width, parts);
  const TaskSums<double> d_scalars(heads * parts, 2);

  // With a trained mask a task takes whole heads that share one of its matrices, and has a copy.
  const MaskSharing sharing{call};
  const int64_t matrices = trains_mask ? sharing.matrices() : 0;
  const int64_t copies =
      trains_mask ? smaller(sharing.heads_each(), ceil_div(kLeastTasks, matrices)) : 0;
  const TaskSums<double> d_mask(matrices * copies, call.rows_or_1 * call.columns);

  in_parallel(threads, trains_mask ? matrices * copies : heads * parts, [&](TaskQueue& queue) {
    Tiers<PanelGradients> tiers(call);
    const auto run = [&](Task task, double* mask) {
      double* const scalars = d_scalars.of(task.head * parts + task.part);
      backward_task(tiers, task, {d_keys.of(task), d_values.of(task), scalars, mask});
    };
    for (int64_t task; queue.next(task);) {
      if (!trains_mask) {
        run({task / parts, task % parts, parts}, nullptr);
        continue;
      }
      for (int64_t number = task % copies; number < sharing.heads_each(); number += copies) {
        run({sharing.head_of(task / copies, number), 0, 1}, d_mask.of(task));
      }
    }
  });

  d_keys.add_up(threads), d_values.add_up(threads);
  for (int64_t head = 0; head < heads; ++head) {
    if (call.grad_k) d_scalars.total(0, 1, call.grad_k + head, head * parts, parts);
    if (call.grad_scale) d_scalars.total(1, 1, call.grad_scale + head, head * parts, parts);
  }
  const Buffer<double> row(trains_mask ? padded<double>(call.columns) : 0);
  for (int64_t at = 0; at < matrices * call.rows_or_1; ++at) {
    const int64_t matrix = at / call.rows_or_1, start = at % call.rows_or_1 * call.columns;
    d_mask.total(start, call.columns, row, matrix * copies, copies);
    write_row<double>(call.grad_mask, matrix, start, call.columns, row);
  }
}

}  // namespace
}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention

namespace fmgnn::FMGNN_TARGET {

void lorentz_space_attention(const LorentzSpaceAttentionCall& call, int threads) {
  using namespace lorentz_attention;
  (call.grad.data ? backward : forward)(call, threads_for(call, threads));
}

}  // namespace fmgnn::FMGNN_TARGET
