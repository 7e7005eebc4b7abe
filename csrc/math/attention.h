// The readout's attention is a row op too. Its vectors are a node's M rows of distances D, and its
// result is the mean of the rows of softmax(temperature D Dᵀ) D.
#pragma once

#include "math/skeleton.h"

namespace fmgnn::FMGNN_TARGET {

// Equal logits give the plain mean of the rows.
template <class S>
FMGNN_INLINE S attention_temperature(Attention attention, int64_t landmarks) {
  return attention == Attention::mean ? 0 : 1 / root(S(landmarks));
}

template <int M>
struct Attend : RowShape<Signature{.from_x = M, .k_count = 0}> {
  // One row of the softmax, divided by M.
  template <class T>
  static FMGNN_INLINE void softmax(const T (&logits)[M], Scalar<T> temperature, T (&weights)[M]) {
    T top = logits[0], total{};
    for (int n = 1; n < M; ++n) top = select(logits[n] > top, logits[n], top);
    for (int n = 0; n < M; ++n) {
      total += weights[n] = exp_nonpositive(temperature * (logits[n] - top));
    }
    const T inverse = 1 / (Scalar<T>(M) * total);
    for (int n = 0; n < M; ++n) weights[n] *= inverse;
  }

  template <class T>
  static FMGNN_INLINE void forward(const T (&gram)[M][M], const Params<Scalar<T>>& p,
                                   T (&out)[1][M]) {
    T weights[M];
    for (int n = 0; n < M; ++n) out[0][n] = T{};
    for (int m = 0; m < M; ++m) {
      softmax(gram[m], p.temperature, weights);
      for (int n = 0; n < M; ++n) out[0][n] += weights[n];
    }
  }

  template <class T>
  static FMGNN_INLINE void backward(const T (&gram)[M][M], const Params<Scalar<T>>& p,
                                    const T (&d_out)[1][M], T (&out)[1][M], T (&d_gram)[M][M], T*) {
    T weights[M];
    for (int n = 0; n < M; ++n) out[0][n] = T{};
    for (int m = 0; m < M; ++m) {
      softmax(gram[m], p.temperature, weights);
      for (int n = 0; n < M; ++n) {
        // Differences first: a saturated softmax then has no cancellation.
        T lead{};
        for (int j = 0; j < M; ++j) lead += weights[j] * (d_out[0][n] - d_out[0][j]);
        out[0][n] += weights[n];
        d_gram[m][n] += (p.temperature * M) * weights[n] * lead;
      }
    }
  }
};

}  // namespace fmgnn::FMGNN_TARGET
