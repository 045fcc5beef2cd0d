#include "support/draft.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/error.h"

namespace sluice {
namespace {

constexpr const char* kDraftPattern =
    ".sluice-[0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f][0-9a-f]";

Descriptor open_to_lock(const std::filesystem::path& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
}

}  // namespace

Draft::Draft(const std::filesystem::path& parent, mode_t mode, const std::string& action) {
  remove_abandoned(parent);
  // Until it is locked, another writer may take it for abandoned.
  do {
    path_ = draft_path(parent);
    if (S_ISDIR(mode)) {
      if (mkdir(path_.c_str(), mode & 0777) != 0) fail_with_errno<InputError>(action);
      descriptor_ = open_to_lock(path_);
      if (!descriptor_ && errno != ENOENT) fail_with_errno<InputError>(action);
    } else {
      descriptor_ = Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
      if (!descriptor_) fail_with_errno<InputError>(action);
    }
    TEMP_FAILURE_RETRY(flock(descriptor_.get(), LOCK_EX));
  } while (access(path_.c_str(), F_OK) != 0 && errno == ENOENT);
}

Draft::~Draft() {
  std::error_code ignored;
  if (!path_.empty()) std::filesystem::remove_all(path_, ignored);
}

bool Draft::rename_to(const std::filesystem::path& target) {
  if (rename(path_.c_str(), target.c_str()) != 0) return false;
  path_.clear();
  flock(descriptor_.get(), LOCK_UN);
  return true;
}

void Draft::remove_abandoned(const std::filesystem::path& parent) {
  std::error_code error, ignored;
  for (std::filesystem::directory_iterator entry(parent / ".", error), end; entry != end;
       entry.increment(error)) {
    if (fnmatch(kDraftPattern, entry->path().filename().c_str(), 0) != 0) continue;
    const Descriptor draft = open_to_lock(entry->path());
    if (draft && flock(draft.get(), LOCK_SH | LOCK_NB) == 0)
      std::filesystem::remove_all(entry->path(), ignored);
  }
}

}  // namespace sluice
