// Kernels alternate between memory and arithmetic, and the processor's own prefetcher stops when
// the loads do. These requests keep memory busy in between.
#pragma once

#include "cpu/simd.h"

namespace fmgnn::FMGNN_TARGET {

FMGNN_INLINE void prefetch(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(start) + i);
  }
}

// Asks for a few ranges of memory, one cache line of each at a step, so that an inner loop can
// spread the requests: a burst of them would stall it as loads do.
class Prefetcher {
 public:
  struct Range {
    const char *next = nullptr, *end = nullptr;
  };

  Prefetcher(Range a = {nullptr, nullptr}, Range b = {nullptr, nullptr},
             Range c = {nullptr, nullptr})
      : ranges_{a, b, c} {}

  FMGNN_INLINE void step() {
    FMGNN_UNROLL
    for (Range& range : ranges_) {
      if (range.next >= range.end) continue;
      __builtin_prefetch(range.next, 0, 2);
      range.next += kCacheLine;
    }
  }

  FMGNN_INLINE bool done() const {
    const auto ended = [&](int i) { return ranges_[i].next >= ranges_[i].end; };
    return ended(0) && ended(1) && ended(2);
  }

 private:
  Range ranges_[3];
};

}  // namespace fmgnn::FMGNN_TARGET
