#include "share/profile/profile_file.h"

#include <fcntl.h>

#include "share/ipc/file_lock.h"
#include "support/document.h"
#include "support/json.h"

namespace sluice::share {
namespace {

constexpr int kProfileVersion = 1;
constexpr double kLongestMilliseconds = 1e9;
constexpr std::string_view kProfileTypes[] = {"compute", "memory"};

SavedKernel read_kernel(const Value& entry) {
  const double milliseconds = entry["duration_ms"].number();
  if (!(milliseconds >= 0 && milliseconds <= kLongestMilliseconds)) {
    entry["duration_ms"].refuse("expected a duration from 0 to 1e9 ms");
  }
  const bool compute = entry["profile_type"].choice(kProfileTypes) == 0;
  return {.duration = std::chrono::round<Nanos>(milliseconds * 1.0ms),
          .sm_needed = static_cast<int>(entry["sm_needed"].integer(0, 1 << 30)),
          .bound = compute ? Bound::kCompute : Bound::kMemory};
}

}  // namespace

SavedKernels load_profile(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!exists(path, ignored) || file_size(path, ignored) == 0) return {};

  const Document document = Document::read_json(path);
  const Value root = document.root();
  root["version"].refuse_newer_than(kProfileVersion);
  if (!root["kernels"].is_array()) root["kernels"].refuse("expected a list of kernels");

  SavedKernels kernels;
  for (const Value& entry : root["kernels"].items()) {
    kernels[std::string(entry["kernel_id"].text())] = read_kernel(entry);
  }
  return kernels;
}

void save_profile(const std::filesystem::path& path, SavedKernels kernels) {
  // The folder's lock, since the file itself is replaced. Without it we may lose a sibling's news.
  const Descriptor folder(open(absolute(path).parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  const FileLock lock(folder, timing::kFileLockWait);
  kernels.merge(load_profile(path));

  Json document{{"version", kProfileVersion}, {"kernels", Json::array()}};
  for (const auto& [id, kernel] : kernels) {
    document["kernels"].push_back(
        {{"kernel_id", id},
         {"duration_ms", kernel.duration / 1.0ms},
         {"sm_needed", kernel.sm_needed},
         {"profile_type", kProfileTypes[kernel.bound != Bound::kCompute]}});
  }
  write_file_atomically(path, json_text(document, 2) + '\n');
}

}  // namespace sluice::share
