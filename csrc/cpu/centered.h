// Points that share a direction, as they do after a ReLU, all lie close together, so the matrix
// product for ‖x - y‖² cancels. Seen from one of them they are spread out again.
#pragma once

#include "cpu/differences.h"

namespace fmgnn::FMGNN_TARGET {

// Copies of the landmarks and of a block of rows, less a center. That is one of the landmarks and
// not their mean, so that whole numbers stay whole, and their ties exact.
template <class S>
class Centered {
  static constexpr int lanes = kLanes<S>;

 public:
  Landmarks<S> y;
  Block<S> x;
  BlockTerms<S> x_terms;

  // Whether a sample of the landmarks lies much nearer to the center than to the origin. Each
  // thread would keep copies, so that is only for landmarks that fit a cache.
  static bool pays(const Landmarks<S>& given) {
    const int64_t step = given.count / lanes;
    if (step == 0 || given.count * given.pitch > (1 << 18)) return false;
    Vec<S> norms2;
    for (int j = 0; j < lanes; ++j)
      norms2[j] = given.terms[j * step / lanes].norm2[j * step % lanes];
    const auto sample = [&](int j) { return given.rows + j * step * given.pitch; };
    const Vec<S> squares =
        row_products<PairProduct::difference2>(center_of(given), sample, given.pitch);
    return 3 * lane_sum(squares) < 2 * lane_sum(norms2);
  }

  Centered(int64_t landmarks, int64_t width) : y(landmarks, width), rows_(lanes * y.pitch) {}

  template <class Function>
  void pack(const Landmarks<S>& given, const Function& function) {
    center_ = center_of(given);
    y.resize(given.count);
    for (int64_t at = 0; at < y.count * y.pitch; at += y.pitch) move(given.rows + at, y.rows + at);
    y.pack(function);
  }

  template <class Function>
  void read(const Block<S>& given, const Function& function) {
    x = Block<S>::strided(rows_, y.pitch, given.count);
    for (int r = 0; r < x.count; ++r) move(given.row[r], x.row[r]);
    x_terms.measure(x, y.width, function);
  }

 private:
  static const S* center_of(const Landmarks<S>& given) {
    return given.rows + given.count / 2 * given.pitch;
  }

  FMGNN_INLINE void move(const S* from, S* to) const {
    const S* const center = center_;
    for (int64_t c = 0, pitch = y.pitch; c < pitch; c += lanes) {
      store(to + c, load<S>(from + c) - load<S>(center + c));
    }
  }

  const S* center_ = nullptr;
  Buffer<S> rows_;
};

}  // namespace fmgnn::FMGNN_TARGET
