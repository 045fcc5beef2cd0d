#pragma once

#include <fmt/format.h>

#include <string_view>

// Messages to standard error. SLUICE_LOG_LEVEL is debug, info, warn (the default), error or off.
namespace sluice::log {

enum class Level { kDebug = 1, kInfo, kWarn, kError };

bool enabled(Level level);
void set_level(Level level);
void write(Level level, std::string_view message);

template <Level kLevel>
struct Writer {
  template <class... Args>
  void operator()(fmt::format_string<Args...> message, Args&&... args) const {
    if (enabled(kLevel)) write(kLevel, fmt::format(message, std::forward<Args>(args)...));
  }
};

inline constexpr Writer<Level::kDebug> debug;
inline constexpr Writer<Level::kInfo> info;
inline constexpr Writer<Level::kWarn> warn;
inline constexpr Writer<Level::kError> error;

}  // namespace sluice::log
