// Stands in for the CUDA driver under Triton's launcher. driver.py links every other call that
// Triton makes to `succeed`.
#include <stdint.h>

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
} LaunchShape;  // how a CUlaunchConfig starts

void (*launch_handler)(const LaunchShape* shape, void** parameters);

int succeed(void) { return 0; }

int cuLaunchKernelEx(const LaunchShape* shape, void* function, void** parameters, void** extra) {
  launch_handler(shape, parameters);
  return 0;
}

// The launcher asks for a tensor's address on the device, which here is its address on the host.
int cuPointerGetAttribute(uint64_t* answer, int attribute, uint64_t pointer) {
  *answer = pointer;
  return 0;
}
