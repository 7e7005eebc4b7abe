// Matrix products of bfloat16 operands by vdpbf16ps, which multiplies two numbers in each lane and
// adds both products in float32. The operands come widened to float32. Two of them then share the
// bits of one float, so that Product's tiles serve unchanged, at half the depth.
#pragma once

#include "cpu/product.h"

namespace fmgnn::FMGNN_TARGET {

// On Zen 4 and 5 the instruction has the rate of an FMA. It has not been timed on Intel's cores.
inline bool bfloat16_pairs_pay() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

struct MultiplyAddPairs {
  template <class V>
  static FMGNN_INLINE void add([[maybe_unused]] V& sums, [[maybe_unused]] V a,
                               [[maybe_unused]] V b) {
#if defined(__AVX512F__)
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // the build's flags lack it
#endif
  }
};

// Along the depth of a product, number i is paired with number i + half, or with 0 past the end.
class PairedMatrix {
 public:
  explicit PairedMatrix(int64_t size) : numbers_(size) {}

  // For the left operand, whose rows are zeros from `depth` to the end of their last vector.
  Matrix<float> pair_columns(Matrix<float> from, int64_t rows, int64_t depth, int64_t half) const {
    const Matrix<float> to{numbers_, padded<float>(half)};
    for (int64_t r = 0; r < rows; ++r) {
      const float* const row = from.row(r);
      for (int64_t c = 0; c < half; c += lanes) {
        const V second = c + half < depth ? load<float>(row + c + half) : V{};
        store(to.row(r) + c, pair(load<float>(row + c), second));
      }
    }
    return to;
  }

  // For the right operand, or for the transpose of the left.
  Matrix<float> pair_rows(Matrix<float> from, int64_t depth, int64_t half, int64_t pitch) const {
    const Matrix<float> to{numbers_, pitch};
    for (int64_t r = 0; r < half; ++r) {
      for (int64_t c = 0; c < pitch; c += lanes) {
        const V second = r + half < depth ? load<float>(from.row(r + half) + c) : V{};
        store(to.row(r) + c, pair(load<float>(from.row(r) + c), second));
      }
    }
    return to;
  }

  // The half for `pair_columns`, which reads whole vectors.
  static int64_t half_of_columns(int64_t depth) {
    return smaller(depth, padded<float>(ceil_div(depth, 2)));
  }

 private:
  using V = Vec<float>;
  static constexpr int lanes = kLanes<float>;

  static FMGNN_INLINE V pair(V first, V second) {
    using Words = VectorOf<uint32_t, lanes>;
    return bit_cast<V>(bit_cast<Words>(first) >> 16 | bit_cast<Words>(second));
  }

  Buffer<float> numbers_;
};

}  // namespace fmgnn::FMGNN_TARGET
