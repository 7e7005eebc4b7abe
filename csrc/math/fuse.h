// fuse and fuse_tangent as scalar functions of a row's Gram matrix, in two stages:
//
//     Entry   the point h_m = own v_m + of_bias b that each manifold starts from
//     Walk    f_m = Σ share[n] h_n, after one move towards each of the other manifolds
#pragma once

#include "math/mobius.h"
#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET::fuse {

// h = move(lift(v), b)
template <class T>
struct TangentEntry {
  T own, of_bias, z;

  TangentEntry() = default;
  FMGNN_INLINE explicit TangentEntry(Products<T> vb)
      : vb_(vb), lift_(limited_exp(vb.xx, reach_limit())) {
    const T lift = lift_.value;
    move_ = Move<T>({lift * (lift * vb.xx), lift * vb.xy, vb.yy});
    own = move_.keep * lift, of_bias = move_.add, z = move_.z;
  }

  FMGNN_INLINE Products<T> back(T d_own, T d_of_bias, T d_z) const {
    const T lift = lift_.value;
    const Products<T> d = move_.back(d_own * lift, d_of_bias, d_z);
    const T d_lift = d_own * move_.keep + 2 * d.xx * lift * vb_.xx + d.xy * vb_.xy;
    return {d.xx * lift * lift + d_lift * lift_.slope, d.xy * lift, d.yy};
  }

 private:
  Products<T> vb_;
  Factor<T> lift_;
  Move<T> move_;
};

// h = cap(x)
template <class T>
struct PointEntry {
  T own, z;

  PointEntry() = default;
  FMGNN_INLINE explicit PointEntry(Products<T> x) : cap_(x.xx, cap_limit()) {
    own = cap_.value, z = cap_.z_after;
  }

  FMGNN_INLINE Products<T> back(T d_own, T, T d_z) const {
    return {cap_.back(d_own, d_z), T{}, T{}};
  }

 private:
  Shorten<T> cap_;
};

// The points h as the walks see them, or the gradients of that.
template <int M, class T>
struct Points {
  T dot[M][M];  // <h_m, h_n>
  T z[M];       // k_m ‖h_m‖²
  T log[M];     // log_m(h_m) = log[m] h_m
};

template <int M, class T>
struct Walk {
  T share[M], z;

  static FMGNN_INLINE int source(int m, int step) { return step + (step >= m); }

  FMGNN_INLINE void start(int m, const Points<M, T>& h) {
    FMGNN_UNROLL
    for (int n = 0; n < M; ++n) share[n] = splat<T>(n == m);
    z = h.z[m];
  }

  FMGNN_INLINE void advance(int m, int step, const Points<M, T>& h, const Params<Scalar<T>>& p) {
    const int n = source(m, step);
    Step& s = steps_[step];
    s.dot = T{};
    FMGNN_UNROLL
    for (int j = 0; j < M; ++j) s.dot += (s.share[j] = share[j]) * h.dot[j][n];
    const T step_factor = p.lam[n][m] * h.log[n], k_step_factor = p.k[m] * step_factor;
    s.move = Move<T>({z, k_step_factor * s.dot, k_step_factor * step_factor * h.dot[n][n]});
    FMGNN_UNROLL
    for (int j = 0; j < M; ++j) share[j] *= s.move.keep;
    share[n] = s.move.add * step_factor;
    z = s.move.z;
  }

  // Uses up `d_share`, and adds to `d_h` and `d_params`.
  FMGNN_SHARED_ON_CPU void back(int m, const Points<M, T>& h, const Params<Scalar<T>>& p,
                                T (&d_share)[M], T d_z, Points<M, T>& d_h, T* d_params) const {
    FMGNN_UNROLL_ON_GPU
    for (int step = M - 2; step >= 0; --step) {
      const int n = source(m, step);
      const Step& s = steps_[step];
      const T step_factor = p.lam[n][m] * h.log[n], k_step_factor = p.k[m] * step_factor,
              d_new = d_share[n];
      T d_keep{};
      FMGNN_UNROLL
      for (int j = 0; j < M; ++j) d_keep += d_share[j] * s.share[j];
      const Products<T> d = s.move.back(d_keep, d_new * step_factor, d_z);
      const T along = d.xy * s.dot, square = d.yy * step_factor * h.dot[n][n],
              d_dot = d.xy * k_step_factor;
      const T d_step_factor = d_new * s.move.add + p.k[m] * (along + 2 * square);
      FMGNN_UNROLL
      for (int j = 0; j < M; ++j) {
        d_share[j] = d_share[j] * s.move.keep + d_dot * h.dot[j][n];
        d_h.dot[j][n] += d_dot * s.share[j];
      }
      d_h.dot[n][n] += d.yy * k_step_factor * step_factor;
      d_h.log[n] += d_step_factor * p.lam[n][m];
      d_params[m] += step_factor * (along + square);
      d_params[M + n * M + m] += d_step_factor * h.log[n];
      d_z = d.xx;
    }
    d_h.z[m] += d_z;
  }

 private:
  struct Step {
    T share[M], dot;  // f before the move, and <f, h_n>
    Move<T> move;
  } steps_[M > 1 ? M - 1 : 1];
};

// The walks take each step together: they are independent, so their latencies overlap.
template <int M, class T>
FMGNN_SHARED_ON_CPU void walk_all(const Points<M, T>& h, const Params<Scalar<T>>& p,
                                  Walk<M, T> (&walks)[M]) {
  FMGNN_UNROLL
  for (int m = 0; m < M; ++m) walks[m].start(m, h);
  FMGNN_UNROLL_ON_GPU
  for (int step = 0; step < M - 1; ++step) {
    FMGNN_UNROLL_ON_GPU
    for (int m = 0; m < M; ++m) walks[m].advance(m, step, h, p);
  }
}

// Basis: the `FromX` vectors v (M, or one for all manifolds) and, if `Tangent`, the bias.
template <int M, int FromX, bool Tangent>
struct Fusion : RowShape<Signature{.from_x = FromX,
                                   .second = Tangent ? Second::bias : Second::none,
                                   .outputs = M,
                                   .k_count = M,
                                   .has_lam = true}> {
  static constexpr int B = FromX + Tangent, bias = B - 1;
  static FMGNN_INLINE int own(int m) { return FromX == 1 ? 0 : m; }

  template <class T>
  struct Start {
    std::conditional_t<Tangent, TangentEntry<T>, PointEntry<T>> entry[M];
    T with_basis[M][B];  // <h_m, basis vector>
    T log_slope[M];
    Points<M, T> h;

    FMGNN_INLINE Start(const T (&gram)[B][B], const Params<Scalar<T>>& p) {
      FMGNN_UNROLL_ON_GPU
      for (int m = 0; m < M; ++m) {
        const int v = own(m);
        entry[m] = std::remove_cvref_t<decltype(entry[m])>(
            {p.k[m] * gram[v][v], p.k[m] * gram[v][bias], p.k[m] * gram[bias][bias]});
      }
      FMGNN_UNROLL_ON_GPU
      for (int m = 0; m < M; ++m) {
        const Factor<T> log = log_ratio(entry[m].z, p.k[m]);
        h.z[m] = entry[m].z, h.log[m] = log.value, log_slope[m] = log.slope;
      }
      FMGNN_UNROLL
      for (int m = 0; m < M; ++m) {
        FMGNN_UNROLL
        for (int i = 0; i < B; ++i) with_basis[m][i] = apply(m, gram[i]);
        FMGNN_UNROLL
        for (int n = 0; n <= m; ++n) h.dot[m][n] = h.dot[n][m] = apply(n, with_basis[m]);
      }
    }

    // A linear form, given on the basis, at h_m.
    FMGNN_INLINE T apply(int m, const T (&form)[B]) const {
      if constexpr (Tangent) return entry[m].own * form[own(m)] + entry[m].of_bias * form[bias];
      return entry[m].own * form[own(m)];
    }

    // vector += scale h_m, in the basis.
    FMGNN_INLINE void add(int m, T scale, T (&vector)[B]) const {
      vector[own(m)] += scale * entry[m].own;
      if constexpr (Tangent) vector[bias] += scale * entry[m].of_bias;
    }

    // Writes f_m, or log_m(f_m), in the basis, and returns the factor between the two.
    FMGNN_INLINE Factor<T> finish(const Walk<M, T>& walk, Scalar<T> k, T (&out)[B]) const {
      const Factor<T> log = Tangent ? log_ratio(walk.z, k) : Factor<T>{splat<T>(1), T{}};
      FMGNN_UNROLL
      for (int i = 0; i < B; ++i) out[i] = T{};
      FMGNN_UNROLL
      for (int n = 0; n < M; ++n) add(n, log.value * walk.share[n], out);
      return log;
    }
  };

  template <class T>
  static FMGNN_INLINE void forward(const T (&gram)[B][B], const Params<Scalar<T>>& p,
                                   T (&out)[M][B]) {
    const Start<T> start(gram, p);
    Walk<M, T> walks[M];
    walk_all(start.h, p, walks);
    FMGNN_UNROLL_ON_GPU
    for (int m = 0; m < M; ++m) start.finish(walks[m], p.k[m], out[m]);
  }

  template <class T>
  static FMGNN_INLINE void backward(const T (&gram)[B][B], const Params<Scalar<T>>& p,
                                    const T (&d_out)[M][B], T (&out)[M][B], T (&d_gram)[B][B],
                                    T* d_params) {
    const Start<T> start(gram, p);
    Walk<M, T> walks[M];
    walk_all(start.h, p, walks);

    Points<M, T> d_h{};
    T d_own[M] = {}, d_of_bias[M] = {};
    FMGNN_UNROLL_ON_GPU
    for (int m = 0; m < M; ++m) {
      const Factor<T> log = start.finish(walks[m], p.k[m], out[m]);
      T d_share[M], d_log{};
      FMGNN_UNROLL
      for (int n = 0; n < M; ++n) {
        const T d_scaled = start.apply(n, d_out[m]), scaled = log.value * walks[m].share[n];
        d_share[n] = d_scaled * log.value;
        d_log += d_scaled * walks[m].share[n];
        d_own[n] += scaled * d_out[m][own(n)];
        d_of_bias[n] += scaled * d_out[m][bias];
      }
      walks[m].back(m, start.h, p, d_share, d_log * log.slope, d_h, d_params);
    }

    FMGNN_UNROLL_ON_GPU
    for (int m = 0; m < M; ++m) {
      const int v = own(m);
      T partner[B] = {};  // Σ_n d<h_m, h_n> h_n
      FMGNN_UNROLL
      for (int n = 0; n < M; ++n) {
        const T both = d_h.dot[m][n] + d_h.dot[n][m];
        d_own[m] += both * start.with_basis[n][v];
        d_of_bias[m] += both * start.with_basis[n][bias];
        start.add(n, d_h.dot[m][n], partner);
      }
      FMGNN_UNROLL
      for (int i = 0; i < B; ++i) start.add(m, partner[i], d_gram[i]);
      const Products<T> d =
          start.entry[m].back(d_own[m], d_of_bias[m], d_h.z[m] + d_h.log[m] * start.log_slope[m]);
      d_gram[v][v] += d.xx * p.k[m];
      d_gram[v][bias] += d.xy * p.k[m];
      d_gram[bias][bias] += d.yy * p.k[m];
      d_params[m] += d.xx * gram[v][v] + d.xy * gram[v][bias] + d.yy * gram[bias][bias];
    }
  }
};

template <int M>
using Fuse = Fusion<M, M, false>;
template <int M, int FromX>
using FuseTangent = Fusion<M, FromX, true>;

}  // namespace fmgnn::FMGNN_TARGET::fuse
