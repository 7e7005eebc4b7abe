// The two forms in which the row kernel takes an operand, whose rows have `size` elements. Each has
//
//     read(first, count)      a block of up to kRows rows
//     target(first, count)    where to write one; an absent operand swallows it
//     flush(first, count)     completes what was written
#pragma once

#include "cpu/stage.h"

namespace fmgnn::FMGNN_TARGET {

template <class E>
struct Strided {
  E* first = nullptr;
  int64_t stride = 0;

  FMGNN_INLINE E* operator[](int64_t i) const { return first + i * stride; }
};

// `block[r]` is a row of elements E: in place if the operand has that type, else in a buffer.
template <class E>
class RowStage {
 public:
  static constexpr int kRows = kLanes<E>;

  RowStage(const Rows& rows, int64_t size)
      : rows_(rows),
        size_(size),
        in_place_(rows.data && element_size(rows.dtype) == sizeof(E)),
        buffer_(in_place_ ? 0 : kRows * padded<E>(size)) {}

  Strided<E> read(int64_t first, int count) {
    Strided<E> block = target(first, count);
    if (in_place_) return block;
    if (rows_.stride == 0) block.stride = 0, count = 1;
    for (int r = 0; r < count; ++r) read_row(rows_, first + r, 0, size_, block[r]);
    return block;
  }

  Strided<E> target(int64_t first, int) {
    if (!in_place_) return {buffer_, padded<E>(size_)};
    return {static_cast<E*>(rows_.data) + first * rows_.stride, rows_.stride};
  }

  void flush(int64_t first, int count) {
    if (in_place_ || !rows_.data) return;
    for (int r = 0; r < count; ++r) write_row(rows_, first + r, 0, size_, target(first, count)[r]);
  }

 private:
  Rows rows_;
  int64_t size_;
  bool in_place_;
  Buffer<E> buffer_;
};

// Narrow rows would leave most lanes empty, so here they are transposed. `block[g]` is a group of
// one row for each lane, as `size` vectors. Lanes past the block's end repeat its last row.
template <class S>
class ColumnStage {
 public:
  static constexpr int kGroups = 4, kRows = kGroups * kLanes<S>;

  ColumnStage(const Rows& rows, int64_t size)
      : rows_(rows),
        size_(size),
        group_size_(padded<S>(size) * n),
        buffer_(kGroups * group_size_) {}

  Strided<S> read(int64_t first, int count) {
    const bool repeats = rows_.stride == 0;
    if (!(repeats && was_read_)) {
      with_element(rows_.dtype, [&]<class E>() { fill(row_at<E>(first), repeats ? 1 : count); });
    }
    was_read_ = true;
    return {buffer_, repeats ? 0 : group_size_};
  }

  Strided<S> target(int64_t, int) { return {buffer_, group_size_}; }

  void flush(int64_t first, int count) {
    if (rows_.data) with_element(rows_.dtype, [&]<class E>() { drain(row_at<E>(first), count); });
  }

  // For a bias's gradient, which each lane sums over its own rows: adds them up, and starts anew.
  void move_sums_to(S* row) {
    for (int64_t c = 0; c < size_; ++c) {
      V sum{};
      for (int g = 0; g < kGroups; ++g) sum += load<S>(buffer_ + g * group_size_ + c * n);
      row[c] = lane_sum(sum);
    }
    buffer_.clear();
  }

 private:
  using V = Vec<S>;
  static constexpr int n = kLanes<S>;

  template <class E>
  E* row_at(int64_t row) const {
    return static_cast<E*>(rows_.data) + row * rows_.stride;
  }

  template <class E>
  __attribute__((noinline)) void fill(const E* from, int count) {
    const int64_t size = size_, stride = rows_.stride, last = (count - 1) * stride;
    S* to = buffer_;
    for (int top = 0; top < count; top += n) {
      for (int64_t left = 0; left < size; left += n, to += n * n) {
        V tile[n];
        const int64_t start = top * stride + left;
        // Where whole vectors stay within the rows, what they take beyond a row is never used.
        if (start + (n - 1) * stride + n <= last + size) {
          FMGNN_UNROLL
          for (int r = 0; r < n; ++r) tile[r] = load<S>(from + start + r * stride);
        } else {
          FMGNN_UNROLL
          for (int r = 0; r < n; ++r) {
            const int64_t at = smaller(start + r * stride, last + left);
            tile[r] = load<S>(from + at, smaller(n, size - left));
          }
        }
        transpose(tile);
        FMGNN_UNROLL
        for (int c = 0; c < n; ++c) store(to + c * n, tile[c]);
      }
    }
  }

  template <class E>
  __attribute__((noinline)) void drain(E* to, int count) const {
    const int64_t size = size_, stride = rows_.stride, group_size = group_size_;
    // A whole vector may spill into the block's later elements, since those are written afterwards.
    const int64_t spill_end = stride == size ? count * size : 0;
    const S* from = buffer_;
    for (int top = 0; top < count; top += n, from += group_size) {
      for (int64_t left = group_size / n - n; left >= 0; left -= n) {
        V tile[n];
        FMGNN_UNROLL
        for (int c = 0; c < n; ++c) tile[c] = load<S>(from + (left + c) * n);
        transpose(tile);
        const int64_t start = top * stride + left;
        if (start + (n - 1) * stride + n <= spill_end) {
          FMGNN_UNROLL
          for (int r = 0; r < n; ++r) store(to + start + r * stride, tile[r]);
        } else {
          FMGNN_UNROLL
          for (int r = 0; r < n; ++r) {
            if (top + r < count) store(to + start + r * stride, tile[r], smaller(n, size - left));
          }
        }
      }
    }
  }

  Rows rows_;
  int64_t size_, group_size_;
  bool was_read_ = false;
  Buffer<S> buffer_;
};

}  // namespace fmgnn::FMGNN_TARGET
