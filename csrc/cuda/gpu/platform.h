// All that the kernels take from the CUDA toolkit. host/platform.h has the same names, so the
// tests can run the same kernels with no GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/context.h"

#define FMGNN_ROLLED _Pragma("unroll 1")
#define FMGNN_UNROLL_BY_8 _Pragma("unroll 8")
#define FMGNN_OUT_OF_LINE __noinline__

namespace fmgnn::gpu {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

// The block's dynamic shared memory.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return reinterpret_cast<T*>(bytes);
}

// From global to shared memory, past the registers. The bytes are there after finish_copies().
template <class Unit>
__device__ __forceinline__ void start_copy(Unit* to, const Unit* from) {
  __pipeline_memcpy_async(to, from, sizeof(Unit));
}

__device__ __forceinline__ void finish_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// A kernel with the shape of its blocks, on the context's device and stream.
template <class Arguments>
class Launcher {
 public:
  Launcher(const Context& context, void (*kernel)(Arguments), int threads, int shared_bytes)
      : context_(context), kernel_(kernel), threads_(threads), shared_bytes_(shared_bytes) {
    // This module has its own copy of the runtime, and autograd's threads start with no device.
    check(cudaSetDevice(context.device));
    if (shared_bytes > 48 * 1024) {
      check(
          cudaFuncSetAttribute(entry(), cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    }
  }

  // How many blocks the device runs at once.
  int resident_blocks() const {
    int processors = 0, each = 0;
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, context_.device));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, entry(), threads_, shared_bytes_));
    if (each == 0) check(cudaErrorLaunchOutOfResources);
    return processors * each;
  }

  void operator()(int blocks, Arguments arguments) const {
    if (blocks == 0) return;
    void* pointers[] = {&arguments};
    check(cudaLaunchKernel(entry(), dim3(blocks), dim3(threads_), pointers, shared_bytes_,
                           reinterpret_cast<cudaStream_t>(context_.stream)));
  }

 private:
  const void* entry() const { return reinterpret_cast<const void*>(kernel_); }

  const Context& context_;
  void (*kernel_)(Arguments);
  int threads_, shared_bytes_;
};

}  // namespace fmgnn::gpu
