#include "share/ipc/notice.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <sstream>

#include "share/ipc/slot.h"
#include "share/ipc/state_folder.h"

namespace sluice::share {

constexpr std::string_view kNoticeExtension = ".unscheduled";

Mapping Notice::post(const std::filesystem::path& folder) const {
  std::string text = fmt::format("{} {} {} {} {}", gpu, client, pid, priority, name.substr(0, 128));
  std::ranges::replace(text, '/', '_');
  const Descriptor file = open_state_file(folder / text.append(kNoticeExtension));
  flock(file.get(), LOCK_SH | LOCK_NB);
  return Mapping(kPageSize, file.get());
}

std::optional<Notice> Notice::read(const std::filesystem::path& path) {
  if (path.extension() != kNoticeExtension) return std::nullopt;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || flock(file.get(), LOCK_EX | LOCK_NB) == 0) {
    unlink(path.c_str());
    return std::nullopt;
  }
  Notice notice;
  std::istringstream words(path.stem());
  words >> notice.gpu >> notice.client >> notice.pid >> notice.priority;
  std::getline(words.ignore(), notice.name, '\0');
  return notice;
}

}  // namespace sluice::share
