#pragma once

#include <omp.h>

#include <cstdint>

namespace sluice::cpu {

// How many threads are worth waking for about this many operations and bytes.
inline int threads_for(int64_t work) { return work < 1 << 17 ? 1 : omp_get_max_threads(); }

// Deals [0, tasks) out as one range for each thread. `run(begin, end)` must not throw.
void share_out(int64_t tasks, int threads, const auto& run) {
  if (threads == 1 || tasks == 1) return run(0, tasks);
#pragma omp parallel
  {
    const int64_t thread = omp_get_thread_num();
    const int64_t team = omp_get_num_threads();
    run(tasks * thread / team, tasks * (thread + 1) / team);
  }
}

}  // namespace sluice::cpu
