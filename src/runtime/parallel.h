#pragma once

#include <cstddef>
#include <functional>

namespace sluice::runtime {

// How many compilers it pays to run at once.
int available_cores();
// Calls job(0) to job(count - 1) on that many threads, and throws what a failed one threw.
void run_in_parallel(size_t count, const std::function<void(size_t)>& job);

}  // namespace sluice::runtime
