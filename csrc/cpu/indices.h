// The checks that stand before every kernel that takes indices. Each is one vectorised pass, which
// costs little beside the scattered reads that the indices then direct.
#pragma once

#include <algorithm>
#include <limits>
#include <string>

#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {

// Whether `is_bad(i)` for any i below `count`.
template <class IsBad>
bool any_bad(int64_t count, int threads, IsBad is_bad) {
  const Split split(count, 1);
  std::atomic<bool> found = false;
  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    for (int64_t task; queue.next(task);) {
      const int64_t first = task * split.rows_per_task;
      const int64_t end = smaller(count, first + split.rows_per_task);
      int bad = 0;
#pragma omp simd reduction(| : bad)
      for (int64_t i = first; i < end; ++i) bad |= is_bad(i);
      if (bad) found = true;
    }
  });
  return found;
}

template <class Index>
void check_indices(const char* name, const Index* index, int64_t count, int64_t size, int threads) {
  const Index last = Index(smaller(size - 1, std::numeric_limits<Index>::max()));
  const auto is_outside = [last](Index value) { return (value < 0) | (value > last); };
  if (!any_bad(count, threads, [=](int64_t i) { return is_outside(index[i]); })) return;
  throw std::out_of_range(std::string(name) + " must hold indices in the range [0, " +
                          std::to_string(size) + "), got " +
                          std::to_string(*std::find_if(index, index + count, is_outside)));
}

inline void check_offsets(const char* name, const int64_t* offsets, int64_t count, int64_t size,
                          int threads) {
  const auto descends = [=](int64_t i) { return offsets[i] > offsets[i + 1]; };
  if (offsets[0] != 0 || offsets[count - 1] != size || any_bad(count - 1, threads, descends)) {
    throw std::out_of_range(std::string(name) + " must ascend from 0 to " + std::to_string(size));
  }
}

}  // namespace fmgnn::FMGNN_TARGET
