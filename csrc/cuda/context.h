// The entry points of the CUDA back end. They queue kernels and return; none waits for the device.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "generated/kernels.h"

namespace fmgnn::gpu {

struct Context {
  int device;
  uintptr_t stream;
  // Returns the address of that many bytes on the device, good for the work queued by this call.
  std::function<uintptr_t(int64_t)> allocate;

  template <class T>
  T* workspace(int64_t count) const {
    return count ? reinterpret_cast<T*>(allocate(count * int64_t{sizeof(T)})) : nullptr;
  }
};

// Why the kernels cannot run on this device; empty if they can.
std::string unavailable_reason(int device);

#define FMGNN_DECLARE(kernel, Call) void kernel(const Call& call, const Context& context);
FMGNN_CUDA_KERNELS(FMGNN_DECLARE)
#undef FMGNN_DECLARE

}  // namespace fmgnn::gpu
