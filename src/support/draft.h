#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>

#include "support/files.h"

namespace sluice {

// A hidden file or folder that is filled aside and then renamed into place, or else removed.
//
// A killed writer can't clean up. So a draft is locked for as long as its writer lives, and making
// one removes those beside it that nobody holds.
class Draft {
 public:
  // `mode` has S_IFDIR for a folder. An InputError that starts with `action` if it can't be made.
  Draft(const std::filesystem::path& parent, mode_t mode, const std::string& action);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const std::filesystem::path& path() const { return path_; }
  const Descriptor& descriptor() const { return descriptor_; }

  // False, with errno set, if rename(2) fails.
  bool rename_to(const std::filesystem::path& target);

  static void remove_abandoned(const std::filesystem::path& parent);

 private:
  std::filesystem::path path_;  // Empty once it is renamed.
  Descriptor descriptor_;
};

}  // namespace sluice
