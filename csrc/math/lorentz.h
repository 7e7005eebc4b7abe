// geoopt's methods of the hyperboloid <x, x> = -k, where k is the squared radius. docs/geoopt.md
// has the formulas. The Gram matrix is that of the space parts, and its last column holds the
// times.
#pragma once

#include "math/dual.h"

namespace fmgnn::FMGNN_TARGET::lorentz {

template <class D, int B>
FMGNN_INLINE const D& time_of(const Given<D, B>& g, int i) {
  return g.gram[i][B - 1];
}

template <class D, int B>
FMGNN_INLINE D minkowski(const Given<D, B>& g, int i, int j) {
  return g.gram[i][j] - time_of(g, i) * time_of(g, j);
}

// Gives the result's time the coefficients of its space part.
template <class D, int B>
FMGNN_INLINE void combine_times(const Given<D, B>& g, D* out) {
  FMGNN_UNROLL
  for (int i = 0; i < B - 1; ++i) out[B - 1] = out[B - 1] + out[i] * time_of(g, i);
}

// cosh √z and sinh √z / √z, for 0 <= z <= 300².
template <class T>
struct Boost {
  Factor<T> cosh, sinh;

  FMGNN_INLINE explicit Boost(T z) {
    const Factor<T> tanh = tan_ratio(-at_most(z, 1));
    const T length = root(z), falling = exp_nonpositive(-length), rising = 1 / falling;
    const auto near = z <= 1;
    cosh.value = 0.5 * (rising + falling);
    sinh.value = select(near, tanh.value * cosh.value, 0.5 * (rising - falling) / length);
    cosh.slope = 0.5 * sinh.value;
    sinh.slope = select(near, tanh.value * cosh.slope - tanh.slope * cosh.value,
                        (cosh.value - sinh.value) / (2 * z));
  }
};

// a / sinh a at q = cosh a - 1.
template <class T>
FMGNN_INLINE Factor<T> arc_ratio(T q) {
  const T inverse = 1 / (q + 2), z = -q * inverse;  // -tanh²(a/2)
  const Factor<T> log = log_ratio(z, Conformal(2 * inverse, 0), -1.0);
  const T value = 2 * inverse * log.value;
  return {value, -inverse * (value + 4 * inverse * inverse * log.slope)};
}

// √k a at q = cosh a - 1. It never squares q, which would overflow at half the distance.
template <class D>
FMGNN_INLINE D arc_length(const D& q, const D& k) {
  const auto sinh = root(q.value) * root(2 + q.value);
  const auto slope = select(sinh == 0, decltype(q.value){}, 1 / sinh);
  return square_root(k) * q.into({log_one_plus(q.value + sinh), slope});
}

// Points x and y, at 0 and 1 in a basis that ends with x - y and the time axis.
template <class D, int B>
struct Pair {
  const Given<D, B>& g;
  D q;  // cosh(distance/√k) - 1
  decltype(q.value < 0) close;

  // The rounding of close points swamps q in <x, y>, but not in <x - y, x - y>.
  FMGNN_INLINE explicit Pair(const Given<D, B>& g) : g(g) {
    const D by_product = -1 + -minkowski(g, 0, 1) / g.k;
    const auto times = time_of(g, 0).value * time_of(g, 1).value, lag = time_of(g, B - 2).value;
    close = (by_product.value * g.k.value < 0x1p-10 * times) & (lag * lag < times);
    close |= g.gram[B - 2][B - 2].value + lag * lag == 0;  // a half can round a point past that
    q = floored(choose(close, 0.5 * minkowski(g, B - 2, B - 2) / g.k, by_product), 0);
  }

  // √k sinh over the length of `to - (1 + q) from`: 1 on the hyperboloid. It gives geoopt's
  // Euclidean gradients, and is left at 1 where rounding would swamp it.
  FMGNN_INLINE D stretch(int from, int to) const {
    const D cosh = 1 + q;
    const D square = minkowski(g, to, to) + cosh * cosh * (2 * g.k + minkowski(g, from, from));
    const D ratio = g.k * q * (2 + q) / square;
    return choose((close == 0) & (magnitude(ratio.value - 1) < 0x1p-8), square_root(ratio), 1);
  }
};

// Basis: u, v.
struct Inner : DualShape<Signature{.second = Second::vector, .has_time = true, .outputs = 0}> {
  static FMGNN_INLINE constexpr bool uses(int i, int j) { return i < j; }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = minkowski(g, 0, 1);
  }
};

struct Project : DualShape<Signature{.has_time = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = 1;
    out[1] = square_root(g.k + g.gram[0][0]);
  }
};

// Basis: x, u. The gradient with its time negated, projected to the tangent space.
struct Egrad2rgrad : DualShape<Signature{.second = Second::vector, .has_time = true}> {
  static FMGNN_INLINE constexpr bool uses(int i, int j) { return i < j; }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    out[0] = (g.gram[0][1] + time_of(g, 0) * time_of(g, 1)) / g.k;
    out[1] = 1;
    out[2] = out[0] * time_of(g, 0) - time_of(g, 1);
  }
};

// Basis: x, u. The step is u + along x.
struct Expmap : DualShape<Signature{.second = Second::vector, .has_time = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D xu = minkowski(g, 0, 1), along = g.fixed.options.to_tangent ? xu / g.k : D(0);
    const D square = minkowski(g, 1, 1) + along * (2 * xu + along * minkowski(g, 0, 0));
    const D z = -floored(-floored(square / g.k, 0), -300.0 * 300.0);
    const Boost boost(z.value);
    out[1] = z.into(boost.sinh);
    out[0] = z.into(boost.cosh) + out[1] * along;
    if (!g.fixed.options.project) return combine_times(g, out);
    const D space = out[0] * (out[0] * g.gram[0][0] + 2 * out[1] * g.gram[0][1]) +
                    out[1] * out[1] * g.gram[1][1];
    out[2] = square_root(g.k + floored(space, 0));
  }
};

// Basis: x, y, x - y.
struct Dist : DualShape<Signature{.second = Second::difference, .has_time = true, .outputs = 0}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D q = Pair(g).q;
    out[0] = arc_length(q, g.k);
  }
};

// Dist from the origin (√k, 0, ...).
struct Dist0 : DualShape<Signature{.has_time = true, .outputs = 0}> {
  // Pair's `close`. For any other point the time alone decides.
  template <class T>
  static FMGNN_INLINE auto needs_space(T time, const Params<T>& p) {
    const T lag = time - p.metric.root_k, times = time * p.metric.root_k;
    return (lag * p.metric.root_k < 0x1p-10 * times) & (lag * lag < times);
  }

  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const D radius = square_root(g.k), lag = time_of(g, 0) - radius;
    const auto close = needs_space(time_of(g, 0).value, g.fixed);
    const D q = floored(choose(close, 0.5 * (g.gram[0][0] - lag * lag) / g.k, lag / radius), 0);
    out[0] = arc_length(q, g.k);
  }
};

// Basis: x, y, x - y. The direction is y - (1 + q) x.
struct Logmap : DualShape<Signature{.second = Second::difference, .has_time = true}> {
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const Pair pair(g);
    out[2] = -(pair.q.into(arc_ratio(pair.q.value)) * pair.stretch(0, 1));
    out[0] = out[2] * pair.q;
    combine_times(g, out);
  }
};

// Basis: x, y, v, x - y. On the hyperboloid it is v + <y - (1 + q) x, v> (x + y) / (k (2 + q)).
struct Transp
    : DualShape<Signature{.second = Second::difference, .has_z = true, .has_time = true}> {
  static FMGNN_INLINE constexpr bool uses(int i, int j) {
    return RowShape::uses(i, j) && !(i == 2 && j == 2);
  }
  template <class D>
  static FMGNN_INLINE void coefficients(const Given<D, basis>& g, D* out) {
    const Pair pair(g);
    const D there = pair.stretch(0, 1), back = pair.stretch(1, 0);
    const D along = minkowski(g, 1, 2) - (1 + pair.q) * minkowski(g, 0, 2);
    const D scale = there * along / (g.k * (2 + pair.q));
    out[0] = scale * there;
    out[1] = scale * back;
    out[2] = 1;
    out[3] = scale * (there - back) / floored(pair.q, kConformalDenomFloor);
    combine_times(g, out);
  }
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz
