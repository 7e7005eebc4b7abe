// Kernels work on blocks of one row per lane, in their own number type, padded with zeros to whole
// vectors. A Stage gives them an operand in that form: in place if it has it, else through a buffer
// that stays in cache. So no kernel knows of dtypes, strides or odd widths.
#pragma once

#include <new>

#include "cpu/prefetch.h"

namespace fmgnn::FMGNN_TARGET {

// Aligned, and zero at first.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size)
      : size_(size),
        data_(size ? static_cast<T*>(operator new(size * sizeof(T), kAlignment)) : nullptr) {
    clear();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { operator delete(data_, kAlignment); }

  void clear() {
    if (size_) memset(data_, 0, size_ * sizeof(T));
  }
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  int64_t size_;
  T* data_;
};

// Lanes past `count` repeat the last row, so they are safe to read.
template <class S>
struct Block {
  S* row[kLanes<S>];
  int count;

  static Block strided(S* first, int64_t stride, int count) {
    Block block;
    block.count = count;
    for (int r = 0; r < kLanes<S>; ++r) block.row[r] = first + smaller(r, count - 1) * stride;
    return block;
  }

  Block shifted(int64_t elements) const {
    Block block = *this;
    for (S*& start : block.row) start += elements;
    return block;
  }
};

// Elements `start` to `start + width` of a row, padded to whole vectors.
template <class S>
void read_row(const Rows& rows, int64_t row, int64_t start, int64_t width, S* to) {
  with_element(rows.dtype, [&]<class E>() {
    const E* from = static_cast<const E*>(rows.data) + row * rows.stride + start;
    int64_t i = 0;
    for (; i + kLanes<S> <= width; i += kLanes<S>) store(to + i, load<S>(from + i));
    if (i < width) store(to + i, load<S>(from + i, width - i));
  });
}

template <class S>
void write_row(const Rows& rows, int64_t row, int64_t start, int64_t width, const S* from) {
  with_element(rows.dtype, [&]<class E>() {
    E* to = static_cast<E*>(rows.data) + row * rows.stride + start;
    int64_t i = 0;
    for (; i + kLanes<S> <= width; i += kLanes<S>) store(to + i, load<S>(from + i));
    if (i < width) store(to + i, load<S>(from + i), width - i);
  });
}

// One number for each row of a block.
template <class S>
Vec<S> read_column(const Rows& rows, int64_t first, int count) {
  Vec<S> column{};
  with_element(rows.dtype, [&]<class E>() {
    const E* from = static_cast<const E*>(rows.data);
    if (rows.stride == 1) return void(column = load<S>(from + first, count));
    E numbers[kLanes<S>] = {};
    for (int r = 0; r < count; ++r) numbers[r] = from[(first + r) * rows.stride];
    column = load<S>(numbers);
  });
  return column;
}

// `rows` is contiguous.
template <class V>
void write_column(const Rows& rows, int64_t first, int count, V column) {
  with_element(rows.dtype,
               [&]<class E>() { store(static_cast<E*>(rows.data) + first, column, count); });
}

FMGNN_INLINE int64_t element_size(DType dtype) {
  return dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
}

// An operand whose rows hold `vectors` vectors of `width` elements.
template <class S>
class Stage {
 public:
  Stage(const Rows& rows, int vectors, int64_t width)
      : rows_(rows),
        vectors_(vectors),
        width_(width),
        pitch_(padded<S>(width)),
        in_place_(rows.data && element_size(rows.dtype) == sizeof(S) && pitch_ == width),
        buffer_(in_place_ ? 0 : kLanes<S> * vectors * pitch_) {}

  Block<S> read(int64_t first, int count) {
    if (in_place_) return target(first, count);
    const bool repeated = rows_.stride == 0;
    for (int r = 0; r < (repeated ? 1 : count); ++r) fetch(first + r, r);
    return Block<S>::strided(buffer_, repeated ? 0 : vectors_ * pitch_, count);
  }

  template <class Index>
  Block<S> gather(const Index* index, int count) {
    Block<S> block;
    block.count = count;
    for (int r = 0; r < kLanes<S>; ++r) {
      block.row[r] = r < count ? fetch(index[r], r) : block.row[count - 1];
    }
    return block;
  }

  // Where to write; `flush` then completes the operand. An absent operand swallows the rows.
  Block<S> target(int64_t first, int count) {
    if (!in_place_) return Block<S>::strided(buffer_, vectors_ * pitch_, count);
    return Block<S>::strided(start_of(first), rows_.stride, count);
  }

  void flush(int64_t first, int count) {
    for (int r = 0; !in_place_ && rows_.data && r < count; ++r) put(first + r, r);
  }

  // The same two for rows that lie anywhere.
  Block<S> scattered_target(const int64_t* index, int count) {
    return in_place_ ? gather(index, count) : target(0, count);
  }

  void scatter(const int64_t* index, int count) {
    for (int r = 0; !in_place_ && rows_.data && r < count; ++r) put(index[r], r);
  }

  FMGNN_INLINE void prefetch_row(int64_t row) const {
    const int64_t size = element_size(rows_.dtype);
    prefetch(static_cast<char*>(rows_.data) + row * rows_.stride * size, vectors_ * width_ * size);
  }

  // The block from `first`, of `total` rows in all; nothing if the rows are not adjacent.
  Prefetcher::Range range(int64_t first, int64_t total) const {
    if (!rows_.data || rows_.stride != vectors_ * width_) return {};
    const char* const data = static_cast<const char*>(rows_.data);
    const int64_t bytes = rows_.stride * element_size(rows_.dtype);
    return {data + smaller(first, total) * bytes, data + smaller(first + kLanes<S>, total) * bytes};
  }

 private:
  S* start_of(int64_t row) const { return static_cast<S*>(rows_.data) + row * rows_.stride; }

  S* fetch(int64_t row, int slot) {
    if (in_place_) return start_of(row);
    S* to = buffer_ + slot * vectors_ * pitch_;
    for (int v = 0; v < vectors_; ++v) read_row(rows_, row, v * width_, width_, to + v * pitch_);
    return to;
  }

  void put(int64_t row, int slot) {
    const S* from = buffer_ + slot * vectors_ * pitch_;
    for (int v = 0; v < vectors_; ++v) write_row(rows_, row, v * width_, width_, from + v * pitch_);
  }

  Rows rows_;
  int vectors_;
  int64_t width_, pitch_;
  bool in_place_;
  Buffer<S> buffer_;
};

}  // namespace fmgnn::FMGNN_TARGET
