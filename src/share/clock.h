#pragma once

#include <chrono>

namespace sluice::share {

using namespace std::chrono_literals;

// A span of time, or a time on the monotonic clock, which all processes of a machine share.
using Nanos = std::chrono::nanoseconds;

inline Nanos now() { return std::chrono::steady_clock::now().time_since_epoch(); }

inline double seconds(Nanos span) { return std::chrono::duration<double>(span).count(); }

inline Nanos scaled(Nanos span, double factor) {
  return Nanos(static_cast<int64_t>(static_cast<double>(span.count()) * factor));
}

}  // namespace sluice::share
