#include "share/assignment.h"

#include <unistd.h>

#include "support/files.h"
#include "support/text.h"

namespace sluice::share {

std::optional<std::string_view> assigned(std::string_view name) {
  // Never destroyed, since the program's threads may outlive its statics.
  static const std::string* const text = [] {
    constexpr size_t kLongest = 1 << 16;
    try {
      return access(kAssignmentFile, R_OK) == 0
                 ? new std::string(read_file(kAssignmentFile, kLongest))
                 : nullptr;
    } catch (const std::exception&) {
      return static_cast<std::string*>(nullptr);
    }
  }();
  if (!text) return std::nullopt;
  for (const std::string_view line : split_words(*text, "\r\n")) {
    if (line.starts_with(name) && line.substr(name.size()).starts_with('='))
      return line.substr(name.size() + 1);
  }
  return std::nullopt;
}

}  // namespace sluice::share
