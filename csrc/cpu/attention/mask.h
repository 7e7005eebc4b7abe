// What is added to a tile's logits: the op's mask, and -∞ for the pairs that are acausal or
// dropped. The centroid does not change with the scale of its weights, so dropout needs no factor.
#pragma once

#include "cpu/attention/head.h"
#include "cpu/dropout.h"

namespace fmgnn::FMGNN_TARGET::lorentz_attention {

// The heads that share each matrix of the mask.
struct MaskSharing {
  const Call& call;

  int64_t matrices() const { return call.batches_or_1 * call.heads_or_1; }
  int64_t heads_each() const { return call.batches * call.heads / matrices(); }

  int64_t matrix_of(int64_t head) const {
    return head / call.heads % call.batches_or_1 * call.heads_or_1 + head % call.heads_or_1;
  }

  // The head of this number among those of a matrix.
  int64_t head_of(int64_t matrix, int64_t number) const {
    const int64_t across = call.heads / call.heads_or_1;
    const int64_t batch = matrix / call.heads_or_1 + number / across;
    return batch * call.heads + matrix % call.heads_or_1 + number % across;
  }
};

enum class TileKind { open, biased, closed };

template <class S>
class HeadMask {
  using V = Vec<S>;
  static constexpr int lanes = kLanes<S>;

 public:
  explicit HeadMask(const Call& call)
      : call_(call), staged_(call.mask.data ? Landmarks<S>::kPanel * kChunk : 0) {
    if (call.seed) dropout_.emplace(call.seed, call.rate);
  }

  void select_head(int64_t head) {
    head_ = head;
    if (!call_.mask.data) return;
    mask_ = rows_of_head(call_.mask, MaskSharing{call_}.matrix_of(head), call_.columns);
    if (call_.rows_or_1 == 1) mask_.stride = 0;
  }

  // Only the keys before this one can be seen by these queries.
  int64_t end_of_keys(Span queries) const {
    return call_.is_causal ? smaller(queries.end, call_.columns) : call_.columns;
  }

  // Of a pair that is not closed.
  double at(int64_t query, int64_t key) const {
    return mask_.data ? read_column<double>(column(key), query, 1)[0] : 0;
  }

  // For a biased tile it fills `to`, with a row for each key, up to a whole group of them.
  TileKind write(Span queries, Span keys, Matrix<S> to) const {
    const TileKind kind = mask_.data ? stage(queries, keys) : TileKind::open;
    const bool is_crossed = call_.is_causal && keys.end - 1 > queries.first;
    const bool is_plain = !is_crossed && !dropout_ && keys.size() % kGroup == 0;
    if (kind == TileKind::closed || (kind == TileKind::open && is_plain)) return kind;

    const V closed = splat<V>(-INFINITY);
    for (int64_t i = 0; i < queries.size(); i += lanes) {
      for (int64_t j = 0; j < ceil_div(keys.size(), kGroup) * kGroup; j += lanes) {
        V square[lanes] = {};
        if (kind == TileKind::biased) read_square(i, queries.size(), j, square);
        for (int r = 0; r < lanes; ++r) {
          const int64_t query = queries.first + i, key = keys.first + j + r;
          V bias = key < keys.end ? square[r] : closed;
          if (is_crossed) bias = select(lane_numbers<S>() < S(key - query), closed, bias);
          if (dropout_) {
            const int64_t position = (head_ * call_.columns + key) * call_.rows + query;
            bias = select(dropout_->factors(position) == 0, closed, bias);
          }
          store(to.row(j + r) + i, bias);
        }
      }
    }
    return TileKind::biased;
  }

 private:
  Rows column(int64_t key) const {
    return {static_cast<char*>(mask_.data) + key * element_size(mask_.dtype), mask_.dtype,
            mask_.stride};
  }

  // Copies the tile's part of the mask, and tells its kind.
  TileKind stage(Span queries, Span keys) const {
    const int64_t rows = mask_.stride ? queries.size() : 1;
    int64_t closed = 0;
    Bits<V> is_biased{};
    for (int64_t r = 0; r < rows; ++r) {
      read_row<S>(mask_, queries.first + r, keys.first, keys.size(), staged_ + r * kChunk);
      for (int64_t j = 0; j < keys.size(); j += lanes) {
        const V some = load<S>(staged_ + r * kChunk + j);
        closed += std::popcount(lane_bits(some == S(-INFINITY)));
        is_biased |= some != 0;
      }
    }
    if (closed == rows * keys.size()) return TileKind::closed;
    return lane_bits(is_biased) ? TileKind::biased : TileKind::open;
  }

  // From the staged query i and key j on, with the queries across the lanes.
  FMGNN_INLINE void read_square(int64_t i, int64_t queries, int64_t j, V (&square)[lanes]) const {
    if (!mask_.stride) {
      for (int r = 0; r < lanes; ++r) square[r] = splat<V>(staged_[j + r]);
      return;
    }
    for (int r = 0; r < lanes; ++r) {
      square[r] = load<S>(staged_ + smaller(i + r, queries - 1) * kChunk + j);
    }
    transpose(square);
  }

  const Call& call_;
  int64_t head_ = 0;
  Rows mask_;
  std::optional<DropoutMask<S>> dropout_;
  Buffer<S> staged_;
};

}  // namespace fmgnn::FMGNN_TARGET::lorentz_attention
