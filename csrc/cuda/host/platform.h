// gpu/platform.h for the tests: the kernels run on the host, one block at a time, with a fiber for
// each thread. It judges indexing, barriers and sums, not the GPU's memory ordering or its speed.
#pragma once

#include <bit>
#include <cstring>
#include <functional>
#include <stdexcept>

#include "cuda/context.h"

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define FMGNN_ROLLED
#define FMGNN_UNROLL_BY_8
#define FMGNN_OUT_OF_LINE

namespace fmgnn::gpu {

using Float16 = _Float16;

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

namespace host {

// Starts as NaN in every dtype, and ends where the kernel said that it would.
inline char* shared_bytes;

void run_grid(int blocks, int threads, int shared_size, const std::function<void()>& kernel);
uint64_t exchange(uint64_t bits, int lane_mask);
void defer_copy(void* to, const void* from, int size);

}  // namespace host

void __syncwarp();
bool __syncthreads_or(bool vote);
inline void __syncthreads() { __syncthreads_or(false); }
inline int __clz(int x) { return std::countl_zero(unsigned(x)); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_mask) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = host::exchange(bits, lane_mask);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(host::shared_bytes);
}

// The destination holds NaN until finish_copies().
template <class Unit>
void start_copy(Unit* to, const Unit* from) {
  host::defer_copy(to, from, sizeof(Unit));
}
void finish_copies();

template <class Arguments>
class Launcher {
 public:
  Launcher(const Context&, void (*kernel)(Arguments), int threads, int shared_bytes)
      : kernel_(kernel), threads_(threads), shared_bytes_(shared_bytes) {}

  // So few that small inputs go round the kernels' loops, and enough to split cdist's sums.
  int resident_blocks() const { return 6; }

  void operator()(int blocks, Arguments arguments) const {
    host::run_grid(blocks, threads_, shared_bytes_, [&] { kernel_(arguments); });
  }

 private:
  void (*kernel_)(Arguments);
  int threads_, shared_bytes_;
};

}  // namespace fmgnn::gpu
