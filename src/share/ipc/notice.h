#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "share/ipc/mapping.h"

namespace sluice::share {

// Tells `sluice top` of a client that runs unscheduled. It is the name of an empty, locked file, so
// it fits even in a folder that is full.
struct Notice {
  std::string gpu;
  uint64_t client = 0;
  int pid = 0;
  int priority = 0;
  std::string name;

  // It stands while the result lives. Throws if the folder takes no file.
  Mapping post(const std::filesystem::path& folder) const;
  // Nothing for any other file. A notice that no longer stands is removed.
  static std::optional<Notice> read(const std::filesystem::path& file);
};

}  // namespace sluice::share
