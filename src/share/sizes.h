#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

namespace sluice::share {

// As --memory takes it.
inline std::string size_text(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.0f}M", mebibytes)
                          : fmt::format("{:.1f}G", mebibytes / 1024);
}

}  // namespace sluice::share
