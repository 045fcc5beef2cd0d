#include "support/output_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <vector>

#include "support/error.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// A committed draft. Its files are to move into the folder around it, and each of its subfolders
// stands for a file that is to go.
constexpr const char* kCommitted = ".sluice-commit";

fs::path resolved_folder(const fs::path& folder, const std::string& action) {
  std::error_code error;
  fs::path real = fs::absolute(folder, error);
  if (!error) real = fs::weakly_canonical(real, error);
  if (error) fail("{}: {}", action, error.message());
  return real.has_filename() ? real : real.parent_path();
}

fs::path place_for_draft(const fs::path& folder) {
  if (access(folder.c_str(), F_OK) != 0) {
    make_folder(folder.parent_path());
    return folder.parent_path();
  }
  Draft::remove_abandoned(folder.parent_path());  // From before the folder was there.
  return folder;
}

void finish_commit(const fs::path& folder) {
  const fs::path committed = folder / kCommitted;
  if (access(committed.c_str(), F_OK) != 0) return;
  try {
    if (fs::is_symlink(committed)) fail("{} is a link: remove it", committed.string());
    const std::vector<fs::directory_entry> entries(fs::directory_iterator(committed), {});
    for (const fs::directory_entry& entry : entries) {
      const fs::path target = folder / entry.path().filename();
      entry.is_directory() ? void(fs::remove(target)) : fs::rename(entry, target);
    }
    fs::remove_all(committed);
  } catch (const fs::filesystem_error& error) {
    fail("can't finish writing {}: {}", folder.string(), error.code().message());
  }
}

}  // namespace

OutputFolder::OutputFolder(const fs::path& folder)
    : action_("can't write the folder " + folder.string()),
      folder_(resolved_folder(folder, action_)),
      draft_(place_for_draft(folder_), S_IFDIR | 0777, action_) {}

void OutputFolder::add(const std::string& name, std::string_view contents) {
  add_streamed(name, [&](const Sink& sink) { sink(contents); });
}

void OutputFolder::add_streamed(const std::string& name,
                                const std::function<void(const Sink&)>& produce) {
  const std::string action = "can't write " + (folder_ / name).string();
  struct stat earlier{};
  const bool exists = stat((folder_ / name).c_str(), &earlier) == 0;
  if (exists && S_ISDIR(earlier.st_mode)) fail("{}: it is a folder", action);
  const mode_t mode = exists ? earlier.st_mode & 0777 : 0666;  // A private file stays private.
  const Descriptor file(openat(draft_.descriptor().get(), name.c_str(),
                               O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file) fail_with_errno<InputError>(action);
  produce([&](std::string_view contents) { write_all(file, contents, action); });
  names_.insert(name);
}

void OutputFolder::commit(const std::function<std::set<std::string>()>& make_room) {
  if (draft_.path().parent_path() != folder_) {
    if (draft_.rename_to(folder_)) return;
    if (errno != ENOTEMPTY && errno != EEXIST) fail_with_errno<InputError>(action_);
  }
  const FolderLock lock(folder_, FolderLock::Access::kWrite);
  for (const std::string& name : make_room ? make_room() : std::set<std::string>())
    if (!names_.contains(name)) make_folder(draft_.path() / name);
  if (!draft_.rename_to(folder_ / kCommitted)) fail_with_errno<InputError>(action_);
  finish_commit(folder_);
}

FolderLock::FolderLock(const fs::path& folder, Access access)
    : folder_(open((folder / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (access == Access::kRead) {
    TEMP_FAILURE_RETRY(flock(folder_.get(), LOCK_SH));
    if (faccessat(folder_.get(), kCommitted, F_OK, 0) != 0) return;
  }
  TEMP_FAILURE_RETRY(flock(folder_.get(), LOCK_EX));
  finish_commit(folder);
}

// Closing is not enough: a child that was forked meanwhile has the descriptor too.
FolderLock::~FolderLock() { flock(folder_.get(), LOCK_UN); }

}  // namespace sluice
