// What follows the matrix product of points and hyperplanes: the logits, and from those the point
// of a Poincaré linear layer. Lanes run along a row, and a block's rows share their scalar steps.
#include "math/planes.h"

#include "cpu/landmarks.h"
#include "cpu/parallel.h"
#include "generated/calls/plane_logits.h"
#include "generated/calls/plane_point.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

// Lanes that add up to ‖x‖². They are doubles, since 1 + k‖x‖² cancels near the boundary.
template <class S>
FMGNN_INLINE Vec<double> norm_parts(const S* x, int64_t pitch) {
  Vec<double> sum{};
  for (int64_t c = 0; c < pitch; c += kLanes<double>) {
    const Vec<double> part = load<double>(x + c);
    sum += part * part;
  }
  return sum;
}

using W = Vec<double>;
constexpr int wide_lanes = kLanes<double>;

// Calls `run(first, count, plane)` for each run of planes. The slopes are in size, offset and k.
template <int Slopes, class Run>
void for_planes(const auto& call, double k, Run run) {
  using D = Dual<W, Slopes>;
  for (int64_t first = 0; first < call.columns; first += wide_lanes) {
    const int count = int(smaller(wide_lanes, call.columns - first));
    run(first, count,
        Plane<D>(D::variable(read_column<double>(call.sizes, first, count), 0),
                 D::variable(read_column<double>(call.offsets, first, count), 1),
                 D::variable(splat<W>(k), 2), k < 0, call.planes));
  }
}

// The terms of a block's points.
template <class S>
struct Points {
  S gain[kLanes<S>], height[kLanes<S>], gain_slope[kLanes<S>], height_slope[kLanes<S>];
  S norm2[kLanes<S>];

  Points(const Block<S>& x, int64_t pitch, double k, Planes form, Limit rim) {
    for (int first = 0; first < kLanes<S>; first += wide_lanes) {
      W parts[wide_lanes];
      for (int r = 0; r < wide_lanes; ++r) parts[r] = norm_parts(x.row[first + r], pitch);
      const W squares = lane_sums(parts);
      const auto point = form == Planes::tangent
                             ? PointOverPlanes<W>::of_tangent(k * squares, k < 0, rim)
                             : PointOverPlanes<W>(k * squares, form);
      store(gain + first, point.gain.value), store(gain_slope + first, point.gain.slope);
      store(height + first, point.height.value), store(height_slope + first, point.height.slope);
      store(norm2 + first, squares);
    }
  }
};

template <class S>
class Logits {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;

 public:
  // The planes' gains, offsets and scales follow one another, here and in their gradients.
  Logits(const auto& call, double k)
      : pitch_(padded<S>(call.columns)), terms_(3 * pitch_), metric_(k, false) {
    for_planes<0>(call, k, [&](int64_t first, int count, const auto& plane) {
      store(terms_ + first, plane.gain.value, count);
      store(terms_ + pitch_ + first, plane.offset.value, count);
      store(terms_ + 2 * pitch_ + first, plane.scale.value, count);
    });
  }

  void forward(const Points<S>& points, const Block<S>& products, const Block<S>& out) const {
    const Metric<S> metric = metric_;  // stores could alias the members
    const S largest = largest_sine(metric), *const terms = terms_;
    for (int64_t r = 0, pitch = pitch_; r < products.count; ++r) {
      const S gain = points.gain[r], height = points.height[r], *const from = products.row[r];
      S* const to = out.row[r];
      for (int64_t c = 0; c < pitch; c += lanes) {
        const V along = load<S>(from + c) * load<S>(terms + c);
        const V u = gain * along - height * load<S>(terms + pitch + c);
        store(to + c, load<S>(terms + 2 * pitch + c) * Arcsine<V>(u, metric, largest).value());
      }
    }
  }

  // Returns the gradient of each point's k‖x‖². It adds to `d_terms`, and with `WithK` to `d_k`.
  template <bool WithK>
  V backward(const Points<S>& points, const Block<S>& products, const Block<S>& grad,
             const Block<S>& d_products, S* d_terms, double* d_k) const {
    const Metric<S> metric = metric_;
    const S largest = largest_sine(metric), *const terms = terms_;
    V d_gains[lanes] = {}, d_heights[lanes] = {}, by_k{};
    for (int64_t r = 0, pitch = pitch_; r < products.count; ++r) {
      const S gain = points.gain[r], height = points.height[r];
      const S *const from = products.row[r], *const incoming = grad.row[r];
      S* const to = d_products.row[r];
      V d_gain{}, d_height{};
      for (int64_t c = 0; c < pitch; c += lanes) {
        const V product = load<S>(from + c), g = load<S>(incoming + c);
        const V plane_gain = load<S>(terms + c), offset = load<S>(terms + pitch + c);
        const V along = product * plane_gain, d_arc = g * load<S>(terms + 2 * pitch + c);
        const Arcsine<V> arcsine(gain * along - height * offset, metric, largest);
        const V d_u = d_arc * arcsine.by_u();
        store(to + c, gain * d_u * plane_gain);
        d_gain += d_u * along, d_height -= d_u * offset;
        add_to(d_terms + c, gain * d_u * product);
        add_to(d_terms + pitch + c, -height * d_u);
        add_to(d_terms + 2 * pitch + c, g * arcsine.value());
        if (WithK) by_k += d_arc * arcsine.by_k();
      }
      d_gains[r] = d_gain, d_heights[r] = d_height;
    }
    const V d_z = lane_sums(d_gains) * load<S>(points.gain_slope) +
                  lane_sums(d_heights) * load<S>(points.height_slope);
    if (WithK) *d_k += lane_sum(by_k + d_z * load<S>(points.norm2));
    return d_z;
  }

 private:
  int64_t pitch_;
  Buffer<S> terms_;
  Metric<S> metric_;
};

// From the gradients of the planes' terms to those of the arguments. Returns their share of k's.
double planes_back(const auto& call, double k, const double* d_terms, int64_t pitch) {
  double d_k = 0;
  for_planes<3>(call, k, [&](int64_t first, int count, const auto& plane) {
    const auto d = [&](int term) { return load<double>(d_terms + term * pitch + first, count); };
    const auto by = [&](int i) {
      return d(0) * plane.gain.slopes[i] + d(1) * plane.offset.slopes[i] +
             d(2) * plane.scale.slopes[i];
    };
    if (call.grad_sizes.data) write_column(call.grad_sizes, first, count, by(0));
    if (call.grad_offsets.data) write_column(call.grad_offsets, first, count, by(1));
    d_k += lane_sum(by(2));
  });
  return d_k;
}

// The largest size among a row's logits, or `least`.
template <class S>
S top_of(const S* logits, int64_t pitch, S least) {
  Vec<S> tops = splat<Vec<S>>(least);
  for (int64_t c = 0; c < pitch; c += kLanes<S>) {
    const Vec<S> size = magnitude(load<S>(logits + c));
    tops = select(size > tops, size, tops);
  }
  S top = least;
  if (all_lanes(tops == least)) return top;
  for (int lane = 0; lane < kLanes<S>; ++lane) top = at_least(top, tops[lane]);
  return top;
}

// From a block's logits to its points, or back, in place.
template <class S>
class PointStep {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;

 public:
  PointStep(double k, int64_t width, DType result)
      : pitch_(padded<S>(width)),
        k_(at_most(S(k), 0)),
        longest_(kLongestLogit<S> / root(magnitude(k_))),
        has_slope_in_k_(!(k > 0)),
        rim_(rim_of(result)),
        by_logit_(lanes * pitch_),
        by_k_(lanes * pitch_) {}

  void forward(const Block<S>& logits) { run<false>(logits, logits); }

  // Replaces the logits by their gradients, and returns the gradient of k.
  double backward(const Block<S>& logits, const Block<S>& grad) {
    const V d_k = run<true>(logits, grad);
    return has_slope_in_k_ ? lane_sum(d_k) : 0;
  }

 private:
  // The coordinates wait in `w` for their factor, and their slopes in the buffers.
  template <bool Backward>
  V run(const Block<S>& w, const Block<S>& g) {
    const int64_t pitch = pitch_;
    const S k = k_, longest = longest_;
    S *const by_logit = by_logit_, *const by_k = by_k_;
    V squares[lanes] = {}, along[lanes] = {};
    for (int r = 0; r < w.count; ++r) {
      const S top = top_of(w.row[r], pitch, longest);
      for (int64_t c = 0; c < pitch; c += lanes) {
        const Coordinate<V> coordinate(load<S>(w.row[r] + c), top, longest, k);
        store(w.row[r] + c, coordinate.value);
        squares[r] += coordinate.value * coordinate.value;
        if (!Backward) continue;
        along[r] += coordinate.value * load<S>(g.row[r] + c);
        store(by_logit + r * pitch + c, coordinate.by_logit);
        store(by_k + r * pitch + c, coordinate.by_k);
      }
    }
    const V square = lane_sums(squares);
    const Factor<V> factor = into_ball(k * square, rim_);
    const V d_z = lane_sums(along) * factor.slope;
    V d_k = d_z * square;
    for (int r = 0; r < w.count; ++r) {
      const S of_row = factor.value[r], of_w = 2 * k * d_z[r];
      for (int64_t c = 0, at = r * pitch; c < pitch; c += lanes) {
        const V own = load<S>(w.row[r] + c);
        if (!Backward) {
          store(w.row[r] + c, of_row * own);
          continue;
        }
        const V d_w = of_row * load<S>(g.row[r] + c) + of_w * own;
        store(w.row[r] + c, d_w * load<S>(by_logit + at + c));
        d_k += d_w * load<S>(by_k + at + c);
      }
    }
    return d_k;
  }

  int64_t pitch_;
  S k_, longest_;
  bool has_slope_in_k_;
  Limit rim_;
  Buffer<S> by_logit_, by_k_;
};

// For `plane_point` the logits stay in cache, and backward finds them again.
template <class S, class Call>
void planes_in(const Call& call, int threads) {
  constexpr bool to_point = std::is_same_v<Call, PlanePointCall>;
  const double k = finite_or_nan(*call.k);
  const int64_t pitch = padded<S>(call.columns), x_pitch = padded<S>(call.width);
  const bool backward = call.grad.data;
  const Logits<S> logits(call, k);
  const Split split(call.rows, 4 * pitch + x_pitch, max_tasks_keeping(3 * pitch * sizeof(S)));
  const TaskSums<S> term_sums(split.tasks, backward * 3 * pitch);
  const TaskSums<double> k_sums(split.tasks, 1);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> x(call.x, 1, call.width), grad_x(call.grad_x, backward, call.width);
    Stage<S> products(call.products, 1, call.columns);
    Stage<S> grad_products(call.grad_products, backward, call.columns);
    Stage<S> result(backward ? call.grad : call.out, 1, call.columns);
    PointStep<S> step(k, to_point * call.columns, call.x.dtype);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        const Block<S> rows = x.read(first, count), given = products.read(first, count);
        const Points<S> points(rows, x_pitch, k, call.planes, rim_of(call.x.dtype));
        const Block<S> own = (backward ? grad_products : result).target(first, count);
        if (!backward || to_point) logits.forward(points, given, own);
        if (!backward) {
          if (to_point) step.forward(own);
          return result.flush(first, count);
        }
        const Block<S> grad = result.read(first, count);
        if (to_point) *k_sums.of(task) += step.backward(own, grad);
        const auto back = call.grad_k ? &Logits<S>::template backward<true>
                                      : &Logits<S>::template backward<false>;
        const Vec<S> d_z = (logits.*back)(points, given, to_point ? own : grad, own,
                                          term_sums.of(task), k_sums.of(task));
        grad_products.flush(first, count);
        if (!call.grad_x.data) return;
        const Block<S> to = grad_x.target(first, count);
        for (int r = 0; r < count; ++r) {
          const S factor = S(2 * k) * d_z[r];
          for (int64_t c = 0; c < x_pitch; c += kLanes<S>) {
            store(to.row[r] + c, factor * load<S>(rows.row[r] + c));
          }
        }
        grad_x.flush(first, count);
      });
    }
  });

  if (!backward) return;
  Buffer<double> d_terms(3 * pitch);
  term_sums.total(0, 3 * pitch, d_terms);
  const double of_planes = planes_back(call, k, d_terms, pitch);
  if (!call.grad_k) return;
  k_sums.total(0, 1, call.grad_k);
  *call.grad_k += of_planes;
}

}  // namespace

void plane_logits(const PlaneLogitsCall& call, int threads) {
  if (call.x.dtype == DType::float64) return planes_in<double>(call, threads);
  planes_in<float>(call, threads);
}

void plane_point(const PlanePointCall& call, int threads) {
  if (call.x.dtype == DType::float64) return planes_in<double>(call, threads);
  planes_in<float>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
