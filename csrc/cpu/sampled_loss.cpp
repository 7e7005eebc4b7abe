// A loss over the distances from each anchor to its candidates: its positives, then its negatives.
// All of it is done in double, with a candidate in each lane.
#include <algorithm>
#include <bit>

#include "cpu/parallel.h"
#include "cpu/sampled_anchor.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using namespace sampled;

// Candidates times factors, whose coefficients fit in L2.
constexpr int64_t kRoundEntries = 1 << 16;
constexpr int64_t kMaxOwners = 16;  // every owner looks at all candidates

// The anchors `first` to `first + count`, in tasks. Calls `finish(loss, task, place among them)`.
template <class Finish>
void measure_anchors(const SampledLossCall& call, int threads, int64_t first, const Split& split,
                     Finish finish) {
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    AnchorLoss loss(call);
    for (int64_t task; queue.next(task);) {
      const int64_t end = smaller(split.rows, (task + 1) * split.rows_per_task);
      for (int64_t place = task * split.rows_per_task; place < end; ++place) {
        loss.measure(first + place);
        finish(loss, task, place);
      }
    }
  });
}

int64_t entries_each(const SampledLossCall& call) {
  return call.factors * (call.positives_each + call.negatives_each);
}

Split split_anchors(const SampledLossCall& call, int64_t count) {
  return Split(count, entries_each(call) * (call.width + 16));
}

double total_of_tasks(const V* sums, int64_t stride) {
  V total{};
  for (int64_t task = 0; task < kMaxTasks; ++task) total += sums[task * stride];
  return lane_sum(total);
}

// `sums` is [rows][factors * width] and zero at first, or null if x needs no gradient.
void backward(const SampledLossCall& call, int threads, double* sums) {
  const Round round(call, smaller(call.count, ceil_div(kRoundEntries, entries_each(call))));
  const int64_t owners = std::bit_floor(uint64_t(smaller(larger(threads, 1), kMaxOwners)));
  const int64_t scalar_sums = call.grad_scale || call.grad_margin ? kMaxTasks : 0;
  const Buffer<V> d_k(call.grad_k ? kMaxTasks * call.factors : 0);
  const Buffer<V> d_scale(scalar_sums), d_margin(scalar_sums);

  for (int64_t first = 0; first < call.count; first += round.anchors) {
    const Split split = split_anchors(call, smaller(round.anchors, call.count - first));
    measure_anchors(call, threads, first, split, [&](AnchorLoss& loss, int64_t task, int64_t slot) {
      SharedGradients shared{};
      if (call.grad_k) shared.k = d_k + task * call.factors;
      if (scalar_sums) shared.scale = d_scale + task, shared.margin = d_margin + task;
      loss.write_coefficients(round, slot, shared);
    });
    if (!sums) continue;
    const int64_t parts = split.tasks > 1 ? owners : 1;
    in_parallel(threads, parts, [&](TaskQueue& queue) {
      for (int64_t owner; queue.next(owner);) {
        with_element(call.x.dtype, [&]<class E>() {
          add_owned<E>(call, round, call.anchors + first, split.rows, owner, parts, sums);
        });
      }
    });
  }
  for (int64_t i = 0; call.grad_k && i < call.factors; ++i) {
    call.grad_k[i] = total_of_tasks(d_k + i, call.factors);
  }
  if (call.grad_scale) *call.grad_scale = total_of_tasks(d_scale, 1);
  if (call.grad_margin) *call.grad_margin = total_of_tasks(d_margin, 1);
}

}  // namespace

void sampled_loss(const SampledLossCall& call, int threads) {
  if (!call.grad.data) {
    return measure_anchors(call, threads, 0, split_anchors(call, call.count),
                           [](AnchorLoss& loss, int64_t, int64_t) { loss.write_losses(); });
  }
  const int64_t row_size = call.factors * call.width;
  if (!call.grad_x.data || call.grad_x.dtype == DType::float64) {
    double* const sums = static_cast<double*>(call.grad_x.data);
    if (sums) std::fill_n(sums, call.rows * row_size, 0.0);
    return backward(call, threads, sums);
  }
  Buffer<double> sums(call.rows * row_size + lanes);  // write_row reads whole vectors
  backward(call, threads, sums);
  for (int64_t row = 0; row < call.rows; ++row) {
    write_row<double>(call.grad_x, row, 0, row_size, sums + row * row_size);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
