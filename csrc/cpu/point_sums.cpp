// For each set of points: their count, and the sums of their time and their space coordinates on
// the hyperboloid. A mean is that sum scaled back, which cancels, so all of it is in double.
#include "generated/calls/point_sums.h"

#include "cpu/parallel.h"
#include "math/planes.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using W = Vec<double>;
constexpr int lanes = kLanes<double>;
constexpr int kCount = 0, kTime = 1, kSpace = 2;  // the places in a row of the result

// A block of one set's points, widened. A point's space coordinates are `gain · x`.
class Lifter {
 public:
  explicit Lifter(const PointSumsCall& call)
      : call_(call),
        k_(finite_or_nan(*call.k)),
        form_(call.manifold == Manifold::lorentz ? Planes::lorentz : Planes::hnn),
        pitch_(padded<double>(call.width)),
        points_(lanes * pitch_) {}

  void add(int64_t set, int64_t first, int count, double* sums) {
    const PointOverPlanes<W> point(k_ * read(set, first, count), form_);
    const W gains = of_points(point.gain.value, count);
    sums[kCount] += count, sums[kTime] += lane_sum(of_points(point.height.value, count));
    for (int64_t c = 0; c < pitch_; c += lanes) {
      W sum{};
      for (int r = 0; r < count; ++r) sum += gains[r] * load<double>(row(r) + c);
      add_to(sums + kSpace + c, sum);
    }
  }

  // Writes the points' gradients, from that of their set's sums. Returns their share of k's.
  W pull_back(int64_t set, int64_t first, int count, const double* d_sums) {
    const W squares = read(set, first, count);
    const PointOverPlanes<W> point(k_ * squares, form_);
    const W d_gains = products([&](int) { return d_sums + kSpace; });
    const W d_z = d_gains * point.gain.slope + d_sums[kTime] * point.height.slope;
    for (int r = 0; call_.grad_x.data && r < count; ++r) {
      const double gain = point.gain.value[r], of_own = 2 * k_ * d_z[r];
      for (int64_t c = 0; c < pitch_; c += lanes) {
        store(row(r) + c,
              gain * load<double>(d_sums + kSpace + c) + of_own * load<double>(row(r) + c));
      }
      write_row(call_.grad_x, set, (first + r) * call_.width, call_.width, row(r));
    }
    return of_points(d_z * squares, count);
  }

 private:
  double* row(int r) const { return points_ + r * pitch_; }

  // The lanes past `count` hold what an earlier block has left.
  static W of_points(W numbers, int count) {
    return select(lane_numbers<double>() < double(count), numbers, W{});
  }

  // The inner product of each point r with `other(r)`.
  template <class Other>
  FMGNN_INLINE W products(Other other) const {
    W parts[lanes] = {};
    for (int64_t c = 0; c < pitch_; c += lanes) {
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r)
        parts[r] += load<double>(row(r) + c) * load<double>(other(r) + c);
    }
    return lane_sums(parts);
  }

  // Returns the squared norms.
  W read(int64_t set, int64_t first, int count) {
    for (int r = 0; r < count; ++r) {
      read_row(call_.x, set, (first + r) * call_.width, call_.width, row(r));
    }
    return products([&](int r) { return row(r); });
  }

  const PointSumsCall& call_;
  double k_;
  Planes form_;
  int64_t pitch_;
  Buffer<double> points_;
};

}  // namespace

// A task has one run of the points of several sets. Where the sets are many, a run is a whole set.
void point_sums(const PointSumsCall& call, int threads) {
  const bool backward = call.grad.data;
  const Split sets(call.sets, call.rows * call.width);
  const Split points(call.rows, call.width, larger(1, kMaxTasks / sets.tasks));
  const int64_t runs = larger(points.tasks, 1), tasks = sets.tasks * runs;
  const int64_t size = kSpace + call.width, room = padded<double>(size) + lanes;
  const TaskSums<double> run_sums(call.sets * runs, backward || runs == 1 ? 0 : room);
  const TaskSums<double> k_sums(tasks, backward);

  in_parallel(threads, tasks, [&](TaskQueue& queue) {
    Lifter lifter(call);
    Buffer<double> of_set(room);
    for (int64_t task; queue.next(task);) {
      const int64_t run = task % runs;
      W d_k{};
      sets.for_blocks<double, 1>(task / runs, [&](int64_t set, int) {
        if (backward) {
          read_row<double>(call.grad, set, 0, size, of_set);
          return points.for_blocks<double>(run, [&](int64_t first, int count) {
            d_k += lifter.pull_back(set, first, count, of_set);
          });
        }
        of_set.clear();
        double* const sums = runs == 1 ? of_set : run_sums.of(set * runs + run);
        points.for_blocks<double>(
            run, [&](int64_t first, int count) { lifter.add(set, first, count, sums); });
        if (runs == 1) write_row(call.out, set, 0, size, sums);
      });
      if (backward) *k_sums.of(task) = lane_sum(d_k);
    }
  });

  if (call.grad_k) k_sums.total(0, 1, call.grad_k);
  if (backward || runs == 1) return;
  Buffer<double> sums(room);
  for (int64_t set = 0; set < call.sets; ++set) {
    run_sums.total(0, size, sums, set * runs, runs);
    write_row<double>(call.out, set, 0, size, sums);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
