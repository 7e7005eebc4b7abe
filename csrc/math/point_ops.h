// Row ops on one manifold. Those with no limits meet the boundary, where 1 + k‖x‖² cancels, so
// they run in double whatever the dtype, but for the vector work within a Float32Zone.
#pragma once

#include "math/mobius.h"
#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET {
inline namespace point_ops {

// v -> Map::factor(k‖v‖²) v
template <class Map>
struct Radial : RowShape<Signature{}> {
  static constexpr bool needs_double = Map::needs_double;
  static constexpr Float32Zone float32_zone = Map::float32_zone;

  template <class T, class K>
  static FMGNN_INLINE void forward(const Gram<T>& gram, const Params<K>& p, Out<T>& out) {
    out[0][0] = Map::factor(p.k[0] * gram[0][0], p).value;
  }

  template <class T, class K>
  static FMGNN_INLINE void backward(const Gram<T>& gram, const Params<K>& p, const Out<T>& d_out,
                                    Out<T>& out, Gram<T>& d_gram, T* d_k) {
    const Factor<T> factor = Map::factor(p.k[0] * gram[0][0], p);
    const T d_z = d_out[0][0] * factor.slope;
    out[0][0] = factor.value;
    d_gram[0][0] += d_z * p.k[0];
    *d_k += d_z * gram[0][0];
  }
};

struct ExpMap {
  static constexpr bool needs_double = true;
  static constexpr Float32Zone float32_zone{1, reach_limit()};
  template <class T>
  static FMGNN_INLINE Factor<T> factor(T z, const Params<T>& p) {
    return projected_exp(z, p.k[0] < 0, p.rim);
  }
};

struct LogMap {
  static constexpr bool needs_double = true;
  static constexpr Float32Zone float32_zone{1};
  template <class T>
  static FMGNN_INLINE Factor<T> factor(T z, const Params<T>& p) {
    return log_ratio(z, p.k[0]);
  }
};

struct ProjectMap {
  static constexpr bool needs_double = true;
  static constexpr Float32Zone float32_zone{1, {-0.99, INFINITY}};
  template <class T>
  static FMGNN_INLINE Factor<T> factor(T z, const Params<T>& p) {
    return Shorten<T>(z, p.rim);
  }
};

struct LiftMap {
  static constexpr bool needs_double = false;
  static constexpr Float32Zone float32_zone{};
  template <class T>
  static FMGNN_INLINE Factor<T> factor(T z, const Params<Scalar<T>>&) {
    return limited_exp(z, reach_limit());
  }
};

using Expmap0 = Radial<ExpMap>;
using Logmap0 = Radial<LogMap>;
using Project = Radial<ProjectMap>;

// Basis: x, y, s = x + y. Where y is near -x the usual terms cancel, and the same sum is taken as
//     ((1 + k‖x‖²) s - k‖s‖² x) / ((1 + k‖x‖²)(1 + k‖y‖²) - k‖s‖²).
struct MobiusAdd : RowShape<Signature{.second = Second::sum}> {
  static constexpr bool needs_double = true;
  static constexpr Float32Zone float32_zone{2};

  template <class T>
  struct Sum {
    Products<T> z;
    T zs, of_x, of_y, inverse, scale;
    decltype(T{} < T{}) opposed, floored;
    Shorten<T> rim;

    FMGNN_INLINE Sum(const Gram<T>& gram, const Params<T>& p)
        : z{p.k[0] * gram[0][0], p.k[0] * gram[0][1], p.k[0] * gram[1][1]},
          zs(p.k[0] * gram[2][2]),
          opposed(gram[2][2] < gram[1][1]) {
      const MobiusTerms<T> terms(z);
      of_x = select(opposed, -zs, terms.of_x);
      of_y = terms.of_y;
      // Each form is floored at its own rounding error, which keeps the antipode finite.
      const T below = select(opposed, of_y * (1 + z.yy) - zs, terms.below);
      const T floor = select(opposed, splat<T>(0x1p-108), splat<T>(0x1p-54));
      floored = below < floor;
      inverse = 1 / select(floored, floor, below);
      rim = Shorten<T>(zs * inverse, p.rim);
      scale = rim.value * inverse;
    }

    FMGNN_INLINE void write(Out<T>& out) const {
      out[0][0] = scale * of_x;
      out[0][1] = select(opposed, T{}, scale * of_y);
      out[0][2] = select(opposed, scale * of_y, T{});
    }
  };

  template <class T>
  static FMGNN_INLINE void forward(const Gram<T>& gram, const Params<T>& p, Out<T>& out) {
    Sum<T>(gram, p).write(out);
  }

  template <class T>
  static FMGNN_INLINE void backward(const Gram<T>& gram, const Params<T>& p, const Out<T>& d_out,
                                    Out<T>& out, Gram<T>& d_gram, T* d_k) {
    const Sum<T> s(gram, p);
    s.write(out);
    const T d_second = select(s.opposed, d_out[0][2], d_out[0][1]);
    const T d_of_x = d_out[0][0] * s.scale, d_of_y = d_second * s.scale;
    const T d_scale = d_out[0][0] * s.of_x + d_second * s.of_y;
    const T d_sum = d_scale * s.inverse * s.rim.slope * s.inverse;
    const T d_below = select(s.floored, T{}, -(d_scale * s.scale + d_sum * s.zs) * s.inverse);
    const auto usual = MobiusTerms<T>::back(s.z, d_of_x, d_of_y, d_below);
    const T d_xx = select(s.opposed, d_of_y + d_below * (1 + s.z.yy), usual.xx);
    const T d_xy = select(s.opposed, T{}, usual.xy);
    const T d_yy = select(s.opposed, d_below * s.of_y, usual.yy);
    const T d_ss = d_sum - select(s.opposed, d_of_x + d_below, T{});
    d_gram[0][0] += d_xx * p.k[0];
    d_gram[0][1] += d_xy * p.k[0];
    d_gram[1][1] += d_yy * p.k[0];
    d_gram[2][2] += d_ss * p.k[0];
    *d_k += d_xx * gram[0][0] + d_xy * gram[0][1] + d_yy * gram[1][1] + d_ss * gram[2][2];
  }
};

// Basis: x, y, x - y.
struct Dist : RowShape<Signature{.second = Second::difference, .outputs = 0}> {
  static constexpr bool needs_double = true;
  static constexpr Float32Zone float32_zone{2};

  template <class T>
  static FMGNN_INLINE Distance<T, T> of(const Gram<T>& gram, const Params<T>& p) {
    return {{gram[0][0], gram[0][1], gram[1][1], gram[2][2]}, p.metric};
  }

  template <class T>
  static FMGNN_INLINE void forward(const Gram<T>& gram, const Params<T>& p, Out<T>& out) {
    out[0][0] = of(gram, p).value();
  }

  template <class T>
  static FMGNN_INLINE void backward(const Gram<T>& gram, const Params<T>& p, const Out<T>& d_out,
                                    Out<T>&, Gram<T>& d_gram, T* d_k) {
    const Distance<T, T> distance = of(gram, p);
    const auto d = distance.back(d_out[0][0]);
    d_gram[0][0] += d.xx;
    d_gram[1][1] += d.yy;
    d_gram[2][2] += d.difference2;
    // Asking again lets the compiler move its series and logarithm into the branch.
    if (!p.k_is_fixed) *d_k += distance.back(d_out[0][0]).k;
  }
};

}  // namespace point_ops
}  // namespace fmgnn::FMGNN_TARGET
