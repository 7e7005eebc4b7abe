// A matrix in a heap block that ends with its last element, so that AddressSanitizer sees any
// stray access.
#pragma once

#include <memory>
#include <vector>

#include "cpu/stage.h"

namespace fmgnn::tests {

using Values = std::vector<double>;

class Array {
 public:
  // It starts `misalignment` elements after an aligned address.
  Array(const Values& values, DType dtype, int misalignment = 0)
      : size_(values.size()),
        bytes_(new char[(misalignment + size_) * element_size(dtype)]),
        rows_{.data = bytes_.get() + misalignment * element_size(dtype), .dtype = dtype} {
    Values whole = values;
    whole.resize(padded<double>(size_));
    write_row(rows_, 0, 0, size_, whole.data());
  }

  template <class Index>
  static Array of_indices(const Values& values) {
    Array array(Values(values.size()), sizeof(Index) == 8 ? DType::float64 : DType::float32);
    std::copy(values.begin(), values.end(), static_cast<Index*>(array.rows_.data));
    return array;
  }

  Rows rows(int64_t stride) const {
    return {.data = rows_.data, .dtype = rows_.dtype, .stride = stride};
  }

  Values values() const {
    Values whole(padded<double>(size_));
    read_row(rows_, 0, 0, size_, whole.data());
    whole.resize(size_);
    return whole;
  }

 private:
  int64_t size_;
  std::unique_ptr<char[]> bytes_;
  Rows rows_;
};

}  // namespace fmgnn::tests
