#include "share/ipc/state_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include "share/settings.h"
#include "support/error.h"

namespace sluice::share {
namespace {

// Only root can give a file away, but any member can give it to the group.
void give_to_owner(const Descriptor& file, const struct stat& owner, mode_t mode) {
  if (fchown(file.get(), owner.st_uid, owner.st_gid) != 0) {
    std::ignore = fchown(file.get(), -1, owner.st_gid);
  }
  fchmod(file.get(), mode);
}

}  // namespace

StateFolder::StateFolder()
    : is_default_(variable(kStateVariable).empty()),
      path_(std::filesystem::absolute(is_default_ ? fmt::format("/dev/shm/sluice-{}", geteuid())
                                                  : variable(kStateVariable))) {}

const std::filesystem::path& StateFolder::prepare() {
  const std::string action = fmt::format("can't use the state folder {}", path_.string());
  std::error_code error;
  if (create_directories(path_, error)) {
    const Descriptor made(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW));
    fchmod(made.get(), S_IRWXU);
    if (last_seen_) give_to_owner(made, *last_seen_, last_seen_->st_mode);
  }
  if (error) fail("{}: {}", action, error.message());

  struct stat status{};
  if (access(path_.c_str(), R_OK | W_OK | X_OK) != 0 ||
      (is_default_ ? lstat : stat)(path_.c_str(), &status) != 0) {
    fail_with_errno<InputError>(action);
  }
  // Anyone can make this name first, so it has to prove that it is ours.
  if (is_default_ && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
                      chmod(path_.c_str(), S_IRWXU) != 0)) {
    fail("{}: it is not this user's own folder; remove it or set {}", action, kStateVariable);
  }
  last_seen_ = status;
  return path_;
}

Descriptor open_state_file(const std::filesystem::path& path) {
  const std::string action = fmt::format("can't use the state file {}", path.string());
  constexpr int kFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  // A sticky folder may forbid O_CREAT on another user's file.
  Descriptor file(open(path.c_str(), kFlags | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR));
  if (!file && errno == EEXIST) file = Descriptor(open(path.c_str(), kFlags));

  struct stat status{}, folder{};
  if (!file || fstat(file.get(), &status) != 0) fail_with_errno<InputError>(action);
  if (!S_ISREG(status.st_mode) || status.st_nlink > 1) fail("{}: it is not a plain file", action);
  if (status.st_uid == geteuid() && stat(path.parent_path().c_str(), &folder) == 0) {
    const mode_t writers = folder.st_mode & (S_IWGRP | S_IWOTH);
    give_to_owner(file, folder, S_IRUSR | S_IWUSR | writers | writers << 1);
  }
  return file;
}

}  // namespace sluice::share
