#include "cuda/gpu/platform.h"

namespace fmgnn::gpu {

std::string unavailable_reason(int device) {
  int major = 0;
  const cudaError_t status =
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (status != cudaSuccess) {
    cudaGetLastError();
    return "it needs an NVIDIA GPU and a driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
           " (" + cudaGetErrorString(status) + ")";
  }
  return major < 8 ? "it needs compute capability 8.0 or later" : "";
}

}  // namespace fmgnn::gpu
