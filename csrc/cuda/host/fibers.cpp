// A thread runs until it has to wait at a barrier, so one that misses a barrier races far ahead.
// Every other block runs its threads in reverse order, which shows a race in either direction.
#include <platform.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

namespace fmgnn::gpu {
namespace {

constexpr int kWarp = 32, kMostThreads = 1024, kStackBytes = 256 << 10;
constexpr int kMostSharedBytes = 99 << 10;  // on the smallest cards, sm_86 and sm_89

struct Copy {
  void* to;
  const void* from;
  int size;
};

struct Barrier {
  int arrived = 0, votes = 0;
  uint64_t round = 0;
  bool outcome = false;
};

struct Fiber {
  void* resume[5];
  const void* stack = nullptr;
  size_t stack_size = 0;
  bool is_done = false;
  const Barrier* waits_at = nullptr;
  uint64_t round = 0;
  uint64_t offered[2];  // by the parity of the warp's round, so a shuffle needs one barrier
  std::vector<Copy> copies;
};

Fiber scheduler, fibers[kMostThreads];
Barrier block_barrier, warp_barriers[kMostThreads / kWarp];
int block_threads;
const std::function<void()>* block_kernel;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, rule);
  std::abort();
}

// AddressSanitizer has to be told of each change of stack.
void leave_for([[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_size);
#endif
}
void arrive_from([[maybe_unused]] Fiber& from) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(nullptr, &from.stack, &from.stack_size);
#endif
}

// The library's longjmp under AddressSanitizer, like swapcontext anywhere, makes system calls.
[[gnu::noipa, gnu::no_sanitize_address]] void jump_to(Fiber& to) {
  __builtin_longjmp(to.resume, 1);
}

[[gnu::noinline]] void switch_between(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.resume) == 0) {
    leave_for(to);
    jump_to(to);
  }
  arrive_from(to);
}

void fiber_main() {
  arrive_from(scheduler);
  for (Fiber& self = fibers[threadIdx.x];; self.is_done = true) {
    switch_between(self, scheduler);
    (*block_kernel)();
    require(self.copies.empty(), "ended with copies under way");
  }
}

[[gnu::noinline]] void create(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  fiber.stack = context.uc_stack.ss_sp = std::malloc(kStackBytes);
  fiber.stack_size = context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler.resume) == 0) {
    leave_for(fiber);
    setcontext(&context);
  }
  arrive_from(fiber);
}

bool wait_at(Barrier& barrier, int members, bool vote) {
  Fiber& self = fibers[threadIdx.x];
  self.waits_at = &barrier, self.round = barrier.round;
  barrier.votes += vote;
  if (++barrier.arrived == members) barrier = {0, 0, barrier.round + 1, barrier.votes > 0};
  switch_between(self, scheduler);
  self.waits_at = nullptr;
  return barrier.outcome;
}

void run_block(bool reversed) {
  for (int i = 0; i < block_threads; ++i) fibers[i].is_done = false;
  for (int running = block_threads; running > 0;) {
    bool has_moved = false;
    for (int i = 0; i < block_threads; ++i) {
      Fiber& fiber = fibers[threadIdx.x = reversed ? block_threads - 1 - i : i];
      if (fiber.is_done || (fiber.waits_at && fiber.waits_at->round == fiber.round)) continue;
      switch_between(scheduler, fiber);
      has_moved = true, running -= fiber.is_done;
    }
    require(has_moved, "waits at a barrier that some threads never reach");
  }
}

}  // namespace

void host::run_grid(int blocks, int threads, int shared_size, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  static bool reversed = false;
  const std::lock_guard lock(one_at_a_time);
  require(threads % kWarp == 0 && threads <= kMostThreads, "no such block");
  require(shared_size <= kMostSharedBytes, "too much shared memory");
  for (threadIdx.x = 0; int(threadIdx.x) < threads; ++threadIdx.x) {
    if (!fibers[threadIdx.x].stack) create(fibers[threadIdx.x]);
  }
  const auto shared = std::make_unique<char[]>(shared_size);
  shared_bytes = shared.get(), block_threads = threads, block_kernel = &kernel, gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    memset(shared_bytes, 0xff, shared_size);
    run_block(reversed = !reversed);
  }
}

uint64_t host::exchange(uint64_t bits, int lane_mask) {
  const int parity = warp_barriers[threadIdx.x / kWarp].round % 2;
  fibers[threadIdx.x].offered[parity] = bits;
  __syncwarp();
  return fibers[threadIdx.x ^ lane_mask].offered[parity];
}

void host::defer_copy(void* to, const void* from, int size) {
  require((uintptr_t(to) | uintptr_t(from)) % size == 0, "a misaligned asynchronous copy");
  memset(to, 0xff, size);
  fibers[threadIdx.x].copies.push_back({to, from, size});
}

void finish_copies() {
  std::vector<Copy>& copies = fibers[threadIdx.x].copies;
  for (const Copy& copy : copies) memcpy(copy.to, copy.from, copy.size);
  copies.clear();
}

void __syncwarp() { wait_at(warp_barriers[threadIdx.x / kWarp], kWarp, false); }

bool __syncthreads_or(bool vote) { return wait_at(block_barrier, block_threads, vote); }

std::string unavailable_reason(int) { return ""; }

}  // namespace fmgnn::gpu
