// Work is cut into tasks by its shape alone, and sums are added in the order of the tasks. The
// bits of a result therefore depend neither on the schedule nor on the number of threads.
#pragma once

#include <atomic>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "cpu/stage.h"

namespace fmgnn::FMGNN_TARGET {

inline constexpr int64_t kMaxTasks = 256;
inline constexpr int64_t kTaskWork = 1 << 15;  // elements: below this a task is not worth a thread

// `rows` rows in runs of whole blocks.
struct Split {
  int64_t rows, rows_per_task, tasks;

  Split(int64_t rows, int64_t work_per_row, int64_t max_tasks = kMaxTasks) : rows(rows) {
    const int64_t least = ceil_div(kTaskWork, larger(work_per_row, 1));
    rows_per_task = padded<float>(larger(least, ceil_div(rows, max_tasks)));
    tasks = ceil_div(rows, rows_per_task);
  }

  // Calls `run(first, count)` for each block of a task.
  template <class S, int Rows = kLanes<S>, class Run>
  FMGNN_INLINE void for_blocks(int64_t task, Run run) const {
    const int64_t end = smaller(rows, (task + 1) * rows_per_task);
    for (int64_t first = task * rows_per_task; first < end; first += Rows) {
      run(first, int(smaller(Rows, end - first)));
    }
  }
};

// Fewer tasks where each keeps `bytes` of sums, so that together they stay near 32 MB.
inline int64_t max_tasks_keeping(int64_t bytes) {
  return smaller(kMaxTasks, larger(8, (int64_t{32} << 20) / larger(bytes, 1)));
}

// A thread starts on a run of tasks of its own, which keeps threads from faulting in the same huge
// page, and then helps with the runs of the others.
class TaskQueue {
 public:
  struct alignas(kCacheLine) Run {
    int64_t next, end;
  };

  TaskQueue(Run* runs, int count, int own) : runs_(runs), count_(count), at_(own), left_(count) {}

  bool next(int64_t& task) {
    for (; left_ > 0; --left_, at_ = (at_ + 1) % count_) {
      task = __atomic_fetch_add(&runs_[at_].next, 1, __ATOMIC_RELAXED);
      if (task < runs_[at_].end) return true;
    }
    return false;
  }

 private:
  Run* runs_;
  int count_, at_, left_;
};

// Out of line, so that a kernel is compiled once for its two callers.
template <class Work>
__attribute__((noinline)) void run_queue(Work& work, TaskQueue& queue) {
  work(queue);
}

// Calls `work(queue)` on each thread that has something to do.
template <class Work>
void in_parallel(int threads, int64_t tasks, Work work) {
  const int count = int(larger(1, smaller(threads, tasks)));
  if (count == 1) {  // even a team of one would cost more than a small kernel
    TaskQueue::Run all{0, tasks};
    TaskQueue queue(&all, 1, 0);
    return run_queue(work, queue);
  }
  Buffer<TaskQueue::Run> runs(count);
  for (int t = 0; t < count; ++t) runs[t] = {tasks * t / count, tasks * (t + 1) / count};
  std::exception_ptr error;
  // The team keeps torch's size: OpenMP would otherwise stop and start threads.
#pragma omp parallel num_threads(threads)
  try {
#ifdef _OPENMP
    const int thread = omp_get_thread_num();
#else
    const int thread = 0;
#endif
    TaskQueue queue(runs, count, thread);
    if (thread < count) run_queue(work, queue);
  } catch (...) {
#pragma omp critical
    error = std::current_exception();
  }
  if (error) std::rethrow_exception(error);
}

// A row of `size` sums for each task.
template <class S>
class TaskSums {
 public:
  TaskSums(int64_t tasks, int64_t size)
      : tasks_(tasks), pitch_(padded<S>(size)), sums_(tasks * pitch_) {}

  S* of(int64_t task) const { return sums_ + task * pitch_; }

  // Adds up `count` entries from `start`, over `tasks` tasks from `first_task`.
  void total(int64_t start, int64_t count, double* to, int64_t first_task, int64_t tasks) const {
    for (int64_t i = 0; i < count; ++i) to[i] = 0;
    for (int64_t task = first_task; task < first_task + tasks; ++task) {
      const S* const from = of(task) + start;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] += from[i];
    }
  }

  void total(int64_t start, int64_t count, double* to) const { total(start, count, to, 0, tasks_); }

  // For sums that are `rows` padded rows of `width`.
  void write_totals(const Rows& to, int64_t rows, int64_t width) const {
    Buffer<double> row(padded<double>(width));
    for (int64_t r = 0; r < rows; ++r) {
      total(r * padded<S>(width), width, row);
      write_row<double>(to, r, 0, width, row);
    }
  }

 private:
  int64_t tasks_, pitch_;
  Buffer<S> sums_;
};

}  // namespace fmgnn::FMGNN_TARGET
