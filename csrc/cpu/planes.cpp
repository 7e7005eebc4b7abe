// What follows the matrix product of points and hyperplanes: the logits, and from those the point
// of a Poincaré linear layer. Lanes run along a row, and a block's rows share their scalar steps.
#include "math/planes.h"

#include "cpu/landmarks.h"
#include "cpu/parallel.h"
#include "generated/calls/logits_to_point.h"
#include "generated/calls/plane_logits.h"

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
void for_planes(const PlaneLogitsCall& call, double k, Run run) {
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

  Points(const Block<S>& x, int64_t pitch, double k, Planes form) {
    for (int first = 0; first < kLanes<S>; first += wide_lanes) {
      W parts[wide_lanes];
      for (int r = 0; r < wide_lanes; ++r) parts[r] = norm_parts(x.row[first + r], pitch);
      const W squares = lane_sums(parts);
      const PointOverPlanes<W> point(k * squares, form);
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
  Logits(const PlaneLogitsCall& call, double k)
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
double planes_back(const PlaneLogitsCall& call, double k, const double* d_terms, int64_t pitch) {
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

template <class S>
void plane_logits_in(const PlaneLogitsCall& call, int threads) {
  const double k = *call.k + (*call.k - *call.k);  // NaN if it is not finite
  const int64_t pitch = padded<S>(call.columns), x_pitch = padded<S>(call.width);
  const bool backward = call.grad.data;
  const Logits<S> logits(call, k);
  const Split split(call.rows, 4 * pitch + x_pitch, max_tasks_keeping(3 * pitch * sizeof(S)));
  const TaskSums<S> term_sums(split.tasks, backward * 3 * pitch);
  const TaskSums<double> k_sums(split.tasks, call.grad_k ? 1 : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> x(call.x, 1, call.width), grad_x(call.grad_x, backward, call.width);
    Stage<S> products(call.products, 1, call.columns);
    Stage<S> grad_products(call.grad_products, backward, call.columns);
    Stage<S> result(backward ? call.grad : call.out, 1, call.columns);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        const Block<S> rows = x.read(first, count), given = products.read(first, count);
        const Points<S> points(rows, x_pitch, k, call.planes);
        if (!backward) {
          logits.forward(points, given, result.target(first, count));
          return result.flush(first, count);
        }
        const auto back = call.grad_k ? &Logits<S>::template backward<true>
                                      : &Logits<S>::template backward<false>;
        const Vec<S> d_z =
            (logits.*back)(points, given, result.read(first, count),
                           grad_products.target(first, count), term_sums.of(task), k_sums.of(task));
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

template <class S>
void logits_to_point_in(const LogitsToPointCall& call, int threads) {
  using V = Vec<S>;
  constexpr int lanes = kLanes<S>;
  const Params<S> params = make_params<S>(call.k, 1, call.v.dtype);
  const S k = at_most(params.k[0], 0), longest = kLongestLogit<S> / root(magnitude(k));
  const int64_t pitch = padded<S>(call.width);
  const bool backward = call.grad.data;
  const Split split(call.rows, 4 * pitch);
  const TaskSums<double> k_sums(split.tasks, 1);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Stage<S> logits(call.v, 1, call.width), grad(call.grad, backward, call.width);
    Stage<S> result(backward ? call.grad_v : call.out, 1, call.width);
    // The coordinates wait in the result's rows for their factor, and their slopes here.
    Buffer<S> by_logit(lanes * pitch), by_k(lanes * pitch);
    for (int64_t task; queue.next(task);) {
      split.for_blocks<S>(task, [&](int64_t first, int count) {
        const Block<S> v = logits.read(first, count), w = result.target(first, count);
        const Block<S> g = backward ? grad.read(first, count) : v;
        V squares[lanes] = {}, along[lanes] = {};
        for (int r = 0; r < count; ++r) {
          const S top = top_of(v.row[r], pitch, longest);
          for (int64_t c = 0; c < pitch; c += lanes) {
            const Coordinate<V> coordinate(load<S>(v.row[r] + c), top, longest, k);
            store(w.row[r] + c, coordinate.value);
            squares[r] += coordinate.value * coordinate.value;
            if (!backward) continue;
            along[r] += coordinate.value * load<S>(g.row[r] + c);
            store(by_logit + r * pitch + c, coordinate.by_logit);
            store(by_k + r * pitch + c, coordinate.by_k);
          }
        }
        const V square = lane_sums(squares);
        const Factor<V> factor = into_ball(k * square, params.rim);
        const V d_z = lane_sums(along) * factor.slope;
        V d_k = d_z * square;
        for (int r = 0; r < count; ++r) {
          const S of_row = factor.value[r], of_w = 2 * k * d_z[r];
          for (int64_t c = 0, at = r * pitch; c < pitch; c += lanes) {
            const V own = load<S>(w.row[r] + c);
            if (!backward) {
              store(w.row[r] + c, of_row * own);
              continue;
            }
            const V d_w = of_row * load<S>(g.row[r] + c) + of_w * own;
            store(w.row[r] + c, d_w * load<S>(by_logit + at + c));
            d_k += d_w * load<S>(by_k + at + c);
          }
        }
        result.flush(first, count);
        if (call.grad_k && !(params.k[0] > 0)) *k_sums.of(task) += lane_sum(d_k);
      });
    }
  });
  if (call.grad_k) k_sums.total(0, 1, call.grad_k);
}

}  // namespace

void plane_logits(const PlaneLogitsCall& call, int threads) {
  if (call.x.dtype == DType::float64) return plane_logits_in<double>(call, threads);
  plane_logits_in<float>(call, threads);
}

void logits_to_point(const LogitsToPointCall& call, int threads) {
  if (call.v.dtype == DType::float64) return logits_to_point_in<double>(call, threads);
  logits_to_point_in<float>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
