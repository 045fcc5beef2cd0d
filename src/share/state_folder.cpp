#include "share/state_folder.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "support/error.h"

namespace sluice::share {

std::filesystem::path state_folder() {
  const char* chosen = std::getenv(kStateVariable);
  const bool is_default = !chosen || !*chosen;
  const auto folder =
      std::filesystem::absolute(is_default ? fmt::format("/dev/shm/sluice-{}", geteuid()) : chosen);
  const std::string action = fmt::format("can't use the state folder {}", folder.string());

  std::error_code error;
  if (std::filesystem::create_directories(folder, error)) chmod(folder.c_str(), S_IRWXU);
  if (error) fail("{}: {}", action, error.message());
  if (access(folder.c_str(), R_OK | W_OK | X_OK) != 0) fail_with_errno<InputError>(action);

  // Anyone can make this name first, so it has to prove that it is ours.
  struct stat status{};
  if (is_default && (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
                     status.st_uid != geteuid() || chmod(folder.c_str(), S_IRWXU) != 0)) {
    fail("{}: it is not this user's own folder; remove it or set {}", action, kStateVariable);
  }
  return folder;
}

bool is_in_memory(const std::filesystem::path& folder) {
  struct statfs status{};
  return statfs(folder.c_str(), &status) == 0 && status.f_type == TMPFS_MAGIC;
}

Descriptor open_state_file(const std::filesystem::path& path) {
  const std::string action = fmt::format("can't use the state file {}", path.string());
  constexpr int kFlags = O_RDWR | O_CLOEXEC | O_NOFOLLOW;
  struct stat status{};

  Descriptor file(open(path.c_str(), kFlags | O_CREAT | O_EXCL, S_IRUSR | S_IWUSR));
  if (file && stat(path.parent_path().c_str(), &status) == 0) {
    const mode_t writers = status.st_mode & (S_IWGRP | S_IWOTH);
    fchmod(file.get(), S_IRUSR | S_IWUSR | writers | writers << 1);
  } else if (errno == EEXIST) {
    file = Descriptor(open(path.c_str(), kFlags));
  }
  if (!file || fstat(file.get(), &status) != 0) fail_with_errno<InputError>(action);
  if (!S_ISREG(status.st_mode) || status.st_nlink > 1) fail("{}: it is not a plain file", action);
  return file;
}

}  // namespace sluice::share
