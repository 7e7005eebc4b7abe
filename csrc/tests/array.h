// A matrix in a heap block of exactly its size, so that AddressSanitizer sees any stray access.
#pragma once

#include <memory>
#include <vector>

#include "cpu/stage.h"

namespace fmgnn::tests {

class Array {
 public:
  Array(const std::vector<double>& values, int64_t width, DType dtype)
      : size_(values.size()),
        width_(width),
        dtype_(dtype),
        bytes_(new char[size_ * element_size(dtype)]) {
    std::vector<double> whole = values;
    whole.resize(padded<double>(size_));
    write_row(rows(), 0, 0, size_, whole.data());
  }

  Rows rows() const { return {bytes_.get(), dtype_, width_}; }
  Rows repeated_row() const { return {bytes_.get(), dtype_, 0}; }
  double* doubles() const { return reinterpret_cast<double*>(bytes_.get()); }

  std::vector<double> values() const {
    std::vector<double> whole(padded<double>(size_));
    read_row(rows(), 0, 0, size_, whole.data());
    whole.resize(size_);
    return whole;
  }

 private:
  int64_t size_, width_;
  DType dtype_;
  std::unique_ptr<char[]> bytes_;
};

}  // namespace fmgnn::tests
