#pragma once

#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "support/draft.h"

namespace sluice {

// Files that belong together, and appear in a folder all at once or not at all.
//
// A new folder is renamed into place. One that exists may hold other files, or be someone's working
// folder, so it stays: under its lock one rename commits the draft, whose files then move in. If
// the writer is killed meanwhile, whoever locks the folder next moves the rest.
class OutputFolder {
 public:
  explicit OutputFolder(const std::filesystem::path& folder);

  void add(const std::string& name, std::string_view contents);
  void add_streamed(const std::string& name, const std::function<void(const Sink&)>& produce);
  const std::set<std::string>& names() const { return names_; }

  // If the folder exists, `make_room` runs under its lock, and names files that are to go.
  void commit(const std::function<std::set<std::string>()>& make_room = {});

 private:
  std::string action_;
  std::filesystem::path folder_;
  Draft draft_;
  std::set<std::string> names_;
};

// While it lives, the folder holds whole commits and no other process commits to it.
class FolderLock {
 public:
  enum class Access : bool { kRead, kWrite };
  FolderLock(const std::filesystem::path& folder, Access access);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  Descriptor folder_;
};

}  // namespace sluice
