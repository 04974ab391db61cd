// Runs independent tasks on several threads. No result depends on which thread takes a task.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "simd.h"

namespace {

// Where part i of n begins when `size` is cut at multiples of `unit`.
inline i64 cut(i64 size, i64 unit, i64 i, i64 n) {
  return std::min(size, ceil_div(size, unit) * i / n * unit);
}

template <class Task>
void in_parallel(i64 tasks, i64 threads, const Task& task) {
  std::atomic<i64> next{0};
  auto work = [&] {
    for (i64 i = next++; i < tasks; i = next++) task(i);
  };
  if (tasks < 2 || threads < 2) return work();
#if defined(_OPENMP)
#pragma omp parallel num_threads(static_cast<int>(threads))
  work();
#else
  std::vector<std::thread> others;
  for (i64 i = 1; i < threads && i < tasks; ++i) others.emplace_back(work);
  work();
  for (auto& other : others) other.join();
#endif
}

}  // namespace
