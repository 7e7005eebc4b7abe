// Givens rotations and reflections: alone, and as the first step of a query (math/queries.h), whose
// turned vectors wait in cache for the row skeleton.
#include "generated/calls/givens.h"

#include "cpu/lane_block.h"
#include "cpu/parallel.h"
#include "generated/calls/attend_and_translate.h"
#include "generated/calls/rotate_and_translate.h"
#include "math/queries.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

// Adjacent lanes hold a complex number. A rotation multiplies it by the unit number of its pair,
// and a reflection first takes its conjugate. A zero pair counts as 1, and has no gradient.
template <class S>
class Turn {
  using V = Vec<S>;

 public:
  FMGNN_INLINE Turn(V pair, bool reflect) : mirror_(reflect ? -signs() : splat<V>(1)) {
    constexpr S large = kIsDouble<S> ? 0x1p600 : 0x1p90, small = 1 / large;
    V square = both(pair * pair), scale = splat<V>(1);
    if (!all_lanes((square > small) & (square < large))) {  // its digits may be lost
      scale =
          select(square > small, select(square < large, scale, splat<V>(small)), splat<V>(large));
      pair *= scale, square = both(pair * pair);
      const auto is_zero = square == 0;
      pair = select(is_zero, S(0.5) - S(0.5) * signs(), pair);
      square = select(is_zero, splat<V>(1), square), scale = select(is_zero, V{}, scale);
    }
    const V inverse = 1 / root(square), unit = pair * inverse;
    cosine_ = spread<false>(unit), sine_ = spread<true>(unit);
    by_angle_ = times_i(unit) * inverse * scale;
  }

  FMGNN_INLINE V apply(V x) const { return cosine_ * (mirror_ * x) + sine_ * times_i(mirror_ * x); }

  // The gradients of x and of the pair, from the result and its gradient.
  FMGNN_INLINE V x_gradient(V grad) const {
    return mirror_ * (cosine_ * grad - sine_ * times_i(grad));
  }
  FMGNN_INLINE V pair_gradient(V turned, V grad) const {
    return both(grad * times_i(turned)) * by_angle_;
  }

 private:
  static constexpr auto kOrder = std::make_integer_sequence<int, kLanes<S>>{};

  // The real or the imaginary part, in both lanes.
  template <bool Imaginary>
  static FMGNN_INLINE V spread(V x) {
    return halves<1, Imaginary>(x, x, kOrder);
  }
  static FMGNN_INLINE V signs() { return halves<1, false>(splat<V>(-1), splat<V>(1), kOrder); }
  static FMGNN_INLINE V swapped(V x) { return halves<1, false>(spread<true>(x), x, kOrder); }
  static FMGNN_INLINE V times_i(V x) { return signs() * swapped(x); }
  // The sum of a number's two lanes. Both lanes get the same bits, whatever the compiler fuses.
  static FMGNN_INLINE V both(V x) { return spread<false>(x) + spread<true>(x); }

  V mirror_, cosine_, sine_;
  V by_angle_;  // the gradient of the angle in the pair
};

// An argument's block of rows, and the block of its gradient.
template <class S>
class Argument {
 public:
  Block<S> rows, gradient;

  template <class Call>
  Argument(const Call& call, const Rows& values, const Rows& gradients)
      : values_(values, 1, call.width), gradients_(gradients, bool(call.grad.data), call.width) {}

  void read(int64_t first, int count) {
    rows = values_.read(first, count), gradient = gradients_.target(first, count);
  }
  void flush(int64_t first, int count) { gradients_.flush(first, count); }

  FMGNN_INLINE Vec<S> at(int r, int64_t column) const { return load<S>(rows.row[r] + column); }
  FMGNN_INLINE void set_gradient(int r, int64_t column, Vec<S> value) const {
    store(gradient.row[r] + column, value);
  }

 private:
  Stage<S> values_, gradients_;
};

// Calls `run(r, column)` for each vector of a block.
template <class S, class Run>
FMGNN_INLINE void for_vectors(int count, int64_t width, Run run) {
  for (int r = 0; r < count; ++r) {
    for (int64_t column = 0; column < width; column += kLanes<S>) run(r, column);
  }
}

template <class S>
void run_givens(const GivensCall& call, int threads) {
  const bool backward = call.grad.data, reflect = call.reflect;
  const Split split(call.rows, 3 * padded<S>(call.width));
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    Argument<S> x(call, call.x, call.grad_x), pairs(call, call.pairs, call.grad_pairs);
    Stage<S> result(backward ? call.grad : call.out, 1, call.width);
    const auto run_block = [&](int64_t first, int count) {
      x.read(first, count), pairs.read(first, count);
      if (!backward) {
        const Block<S> out = result.target(first, count);
        for_vectors<S>(count, call.width, [&](int r, int64_t c) {
          store(out.row[r] + c, Turn<S>(pairs.at(r, c), reflect).apply(x.at(r, c)));
        });
        return result.flush(first, count);
      }
      const Block<S> grads = result.read(first, count);
      for_vectors<S>(count, call.width, [&](int r, int64_t c) {
        const Turn<S> turn(pairs.at(r, c), reflect);
        const Vec<S> turned = turn.apply(x.at(r, c)), grad = load<S>(grads.row[r] + c);
        x.set_gradient(r, c, turn.x_gradient(grad));
        pairs.set_gradient(r, c, turn.pair_gradient(turned, grad));
      });
      x.flush(first, count), pairs.flush(first, count);
    };
    for (int64_t task; queue.next(task);) split.for_blocks<S>(task, run_block);
  });
}

using V = Vec<double>;

// The two turned vectors that begin a query's basis, or their gradients.
struct Turned {
  V first, second;
};

// A query holds its arguments, of which `y()` and `z()` end the basis, and turns the others.
struct RotationQuery {
  using Formula = queries::RotateAndTranslate;
  Argument<double> v, pairs, before, after;
  bool reflect;

  explicit RotationQuery(const RotateAndTranslateCall& call)
      : v(call, call.v, call.grad_v),
        pairs(call, call.pairs, call.grad_pairs),
        before(call, call.before, call.grad_before),
        after(call, call.after, call.grad_after),
        reflect(call.reflect) {}

  auto arguments() { return std::array{&v, &pairs, &before, &after}; }
  const Argument<double>& y() const { return after; }
  const Argument<double>& z() const { return after; }  // the formula has none

  FMGNN_INLINE Turned turn(int r, int64_t c) const {
    const Turn<double> turn(pairs.at(r, c), reflect);
    return {turn.apply(v.at(r, c)), turn.apply(before.at(r, c))};
  }

  FMGNN_INLINE void turn_back(int r, int64_t c, Turned turned, Turned grad) const {
    const Turn<double> turn(pairs.at(r, c), reflect);
    v.set_gradient(r, c, turn.x_gradient(grad.first));
    before.set_gradient(r, c, turn.x_gradient(grad.second));
    const V of_first = turn.pair_gradient(turned.first, grad.first);
    pairs.set_gradient(r, c, of_first + turn.pair_gradient(turned.second, grad.second));
  }
};

struct AttentionQuery {
  using Formula = queries::AttendAndTranslate;
  Argument<double> v, rotation, reflection, context, after;

  explicit AttentionQuery(const AttendAndTranslateCall& call)
      : v(call, call.v, call.grad_v),
        rotation(call, call.rotation, call.grad_rotation),
        reflection(call, call.reflection, call.grad_reflection),
        context(call, call.context, call.grad_context),
        after(call, call.after, call.grad_after) {}

  auto arguments() { return std::array{&v, &rotation, &reflection, &context, &after}; }
  const Argument<double>& y() const { return context; }
  const Argument<double>& z() const { return after; }

  FMGNN_INLINE Turned turn(int r, int64_t c) const {
    const Turn<double> rotate(rotation.at(r, c), false), reflect(reflection.at(r, c), true);
    return {rotate.apply(v.at(r, c)), reflect.apply(v.at(r, c))};
  }

  FMGNN_INLINE void turn_back(int r, int64_t c, Turned turned, Turned grad) const {
    const Turn<double> rotate(rotation.at(r, c), false), reflect(reflection.at(r, c), true);
    v.set_gradient(r, c, rotate.x_gradient(grad.first) + reflect.x_gradient(grad.second));
    rotation.set_gradient(r, c, rotate.pair_gradient(turned.first, grad.first));
    reflection.set_gradient(r, c, reflect.pair_gradient(turned.second, grad.second));
  }
};

template <class Query, template <class> class PassOf, class Call>
void run_query(const Call& call, int threads) {
  using Pass = PassOf<RowOpOf<typename Query::Formula>>;
  constexpr int lanes = kLanes<double>;
  const int64_t width = call.width, pitch = padded<double>(width);
  const bool k_by_row = call.rows_of_k > 1;
  const Split split(call.rows, 8 * (width + 16));
  const TaskSums<double> k_sums(split.tasks, 1);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    const bool is_half = element_size(call.v.dtype) == 2;
    Params<V> params = make_params<V>(call.k, 1, is_half ? call.v.dtype : DType::float64);
    params.temperature = 1 / std::sqrt(double(width));
    Query query(call);
    Stage<double> result(Pass::backward ? call.grad : call.out, 1, width);
    Buffer<double> turned((Pass::backward ? 4 : 2) * lanes * pitch);  // then their gradients
    RowBlock<Pass, double> block(width);
    const auto read_turned = [&](const Block<double>& from, int r, int64_t c) {
      return Turned{load<double>(from.row[r] + c), load<double>(from.row[r] + pitch + c)};
    };

    for (int64_t task; queue.next(task);) {
      split.for_blocks<double>(task, [&](int64_t first, int count) {
        for (Argument<double>* argument : query.arguments()) argument->read(first, count);
        if (k_by_row) set_curvature(params, numbers_of_rows(call.k, first, first + count));
        block.x = Block<double>::strided(turned, 2 * pitch, count);
        block.y = query.y().rows, block.z = query.z().rows;
        if (Pass::backward) block.grad = result.read(first, count);
        for_vectors<double>(count, width, [&](int r, int64_t c) {
          const Turned both = query.turn(r, c);
          store(block.x.row[r] + c, both.first), store(block.x.row[r] + pitch + c, both.second);
        });
        Prefetcher nothing;
        block.multiply(nothing);
        block.find_coefficients(params);
        if constexpr (!Pass::backward) {
          const Block<double> out = result.target(first, count);
          block.combine(out, out, out, nothing);
          result.flush(first, count);
        } else {
          const Block<double> d_turned = block.x.shifted(2 * lanes * pitch);
          block.combine(d_turned, query.y().gradient, query.z().gradient, nothing);
          for_vectors<double>(count, width, [&](int r, int64_t c) {
            query.turn_back(r, c, read_turned(block.x, r, c), read_turned(d_turned, r, c));
          });
          for (Argument<double>* argument : query.arguments()) argument->flush(first, count);
          if (call.grad_k && k_by_row) store(call.grad_k + first, block.d_param(0), count);
          *k_sums.of(task) += lane_sum(block.d_param(0));
        }
      });
    }
  });
  if (call.grad_k && !k_by_row) k_sums.total(0, 1, call.grad_k);
}

}  // namespace

void givens(const GivensCall& call, int threads) {
  if (call.x.dtype == DType::float64) return run_givens<double>(call, threads);
  run_givens<float>(call, threads);
}

void rotate_and_translate(const RotateAndTranslateCall& call, int threads) {
  if (call.grad.data) return run_query<RotationQuery, Backward>(call, threads);
  run_query<RotationQuery, Forward>(call, threads);
}

void attend_and_translate(const AttendAndTranslateCall& call, int threads) {
  if (call.grad.data) return run_query<AttentionQuery, Backward>(call, threads);
  run_query<AttentionQuery, Forward>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
