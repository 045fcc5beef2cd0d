#include "support/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>

#include "support/text.h"

namespace sluice::log {
namespace {

spdlog::level::level_enum to_spdlog(Level level) {
  return static_cast<spdlog::level::level_enum>(level);
}

// Never destroyed: the host's threads may still log while it exits.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto* made = new spdlog::logger("sluice", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("sluice: %l: %v");
    made->set_level(spdlog::level::warn);
    if (const char* setting = std::getenv("SLUICE_LOG_LEVEL"); setting && *setting) {
      const std::string name = lowercase(setting);
      const auto level = spdlog::level::from_str(name);
      if (level != spdlog::level::off || name == "off") {
        made->set_level(level);
      } else {
        made->warn("SLUICE_LOG_LEVEL is '{}', not debug, info, warn, error or off", setting);
      }
    }
    return made;
  }();
  return *instance;
}

}  // namespace

bool enabled(Level level) { return logger().should_log(to_spdlog(level)); }

void set_level(Level level) { logger().set_level(to_spdlog(level)); }

void write(Level level, std::string_view message) { logger().log(to_spdlog(level), message); }

}  // namespace sluice::log
