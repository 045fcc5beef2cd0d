#include "runtime/kernel_cache.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "support/error.h"
#include "support/files.h"

namespace sluice::runtime {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 16;
constexpr size_t kMaxBinaryBytes = size_t{1} << 30;
constexpr uintmax_t kMostCacheBytes = uintmax_t{512} << 20;
// A file's time is that of its last use, to within half of this.
constexpr std::chrono::minutes kInUse(60);

std::mutex used_files_mutex;
std::vector<fs::path> used_files;

void note_use(fs::path file) {
  const std::scoped_lock lock(used_files_mutex);
  used_files.push_back(std::move(file));
}

struct CachedFile {
  fs::path path;
  fs::file_time_type used;
  uintmax_t bytes;
};

// Other processes may be adding and deleting files meanwhile.
std::vector<CachedFile> cached_files(const fs::path& root) {
  std::vector<CachedFile> files;
  std::error_code gone;
  for (const fs::directory_entry& folder : fs::directory_iterator(root, gone)) {
    const std::string name = folder.path().filename();
    if (name.size() != kDigestLength || name.find_first_not_of("0123456789abcdef") != name.npos)
      continue;
    for (const fs::directory_entry& file : fs::directory_iterator(folder, gone)) {
      const fs::path kind = file.path().extension();
      if (kind != ".cubin" && kind != ".so" && kind != ".winner") continue;
      const uintmax_t bytes = file.file_size(gone);
      if (gone) continue;
      const uintmax_t names = std::max<uintmax_t>(file.hard_link_count(gone), 1);
      files.push_back({file.path(), file.last_write_time(gone), bytes / names});
    }
  }
  return files;
}

}  // namespace

fs::path cache_root() {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value ? value : "");
  };
  if (const fs::path own = variable("SLUICE_CACHE_DIR"); !own.empty()) return fs::absolute(own);
  if (const fs::path xdg = variable("XDG_CACHE_HOME"); !xdg.empty()) return xdg / "sluice";
  if (const fs::path home = variable("HOME"); !home.empty()) return home / ".cache" / "sluice";
  fail("there is nowhere to keep compiled kernels: set SLUICE_CACHE_DIR");
}

std::vector<fs::path> used_cache_files(size_t skipped) {
  const std::scoped_lock lock(used_files_mutex);
  return {used_files.begin() + std::min(skipped, used_files.size()), used_files.end()};
}

std::string digest(std::string_view text) {
  return fmt::format("{:0{}x}", std::hash<std::string_view>()(text), kDigestLength);
}

KernelCache::KernelCache(std::string_view context, std::string extension)
    : folder_(cache_root() / digest(context)), extension_(std::move(extension)) {}

fs::path KernelCache::path_of(std::string_view kernel) const {
  return folder_ / (std::string(kernel) + extension_);
}

std::optional<std::string> KernelCache::read(std::string_view kernel) const {
  std::error_code unreadable;
  if (!fs::is_regular_file(path_of(kernel), unreadable)) return {};
  const auto now = fs::file_time_type::clock::now();
  if (fs::last_write_time(path_of(kernel), unreadable) < now - kInUse / 2) {
    fs::last_write_time(path_of(kernel), now, unreadable);
  }
  std::string binary = read_file(path_of(kernel), kMaxBinaryBytes);
  if (binary.size() < kDigestLength) return {};
  const std::string expected = binary.substr(binary.size() - kDigestLength);
  binary.resize(binary.size() - kDigestLength);
  if (digest(binary) != expected) return {};
  note_use(path_of(kernel));
  return binary;
}

void KernelCache::write(std::span<const std::string> kernels, std::string_view binary) const {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) {
    fail("can't keep compiled kernels in {}: {}; set SLUICE_CACHE_DIR", folder_.string(),
         error.message());
  }
  static std::atomic_flag pruned;
  if (!pruned.test_and_set()) prune_kernels(folder_.parent_path(), kMostCacheBytes);

  const std::string contents = std::string(binary) + digest(binary);
  // Links are made from a name that only this binary has: another writer may replace any other.
  const fs::path shared = path_of(kernels.size() == 1 ? kernels[0] : digest(binary));
  write_file_atomically(shared, contents);
  for (const std::string& kernel : kernels) note_use(path_of(kernel));
  if (kernels.size() == 1) return;
  for (const std::string& kernel : kernels) {
    fs::create_hard_link(shared, path_of(kernel), error);
    if (error) write_file_atomically(path_of(kernel), contents);
  }
}

void prune_kernels(const fs::path& root, uintmax_t most_bytes) {
  std::vector<CachedFile> files = cached_files(root);
  std::ranges::sort(files, std::greater(), &CachedFile::used);
  const auto spared_from = fs::file_time_type::clock::now() - kInUse;
  uintmax_t bytes = 0;
  std::error_code gone;
  for (const CachedFile& file : files) {
    bytes += file.bytes;
    if (bytes > most_bytes && file.used < spared_from) fs::remove(file.path, gone);
  }
}

}  // namespace sluice::runtime
