#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <optional>

#include "support/files.h"

namespace sluice::share {

constexpr const char* kStateVariable = "SLUICE_STATE_DIR";

// Where clients find each other: SLUICE_STATE_DIR, or else a folder private to the user.
class StateFolder {
 public:
  StateFolder();

  const std::filesystem::path& path() const { return path_; }
  // Makes it if it is missing, with the owner and mode that it had before. Gives its path, or an
  // InputError if it can't be used.
  const std::filesystem::path& prepare();

 private:
  bool is_default_;
  std::filesystem::path path_;
  std::optional<struct stat> last_seen_;
};

// Opens or makes a file that is open to whoever may write to its folder.
Descriptor open_state_file(const std::filesystem::path& path);

}  // namespace sluice::share
