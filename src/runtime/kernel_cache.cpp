#include "runtime/kernel_cache.h"

#include <sched.h>

#include <atomic>
#include <cstdlib>
#include <future>
#include <vector>

#include "support/error.h"
#include "support/files.h"

namespace sluice::runtime {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 32;
constexpr size_t kMaxBinaryBytes = size_t{1} << 30;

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

}  // namespace

std::string digest(std::string_view text) {
  // 128-bit FNV-1a. Its last bytes reach only the low half, so that is mixed into the high one.
  using Wide = __uint128_t;
  constexpr Wide kPrime = (Wide{1} << 88) + 0x13b;
  Wide hash = (Wide{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
  for (const char byte : text) hash = (hash ^ static_cast<uint8_t>(byte)) * kPrime;
  const auto low = static_cast<uint64_t>(hash);
  return fmt::format("{:016x}{:016x}", static_cast<uint64_t>(hash >> 64) ^ low, low);
}

KernelCache::KernelCache(std::string_view context, std::string extension)
    : folder_(cache_root() / digest(context).substr(0, 16)), extension_(std::move(extension)) {}

fs::path KernelCache::path_of(std::string_view kernel) const {
  return folder_ / (std::string(kernel) + extension_);
}

std::optional<std::string> KernelCache::read(std::string_view kernel) const {
  std::error_code unreadable;
  if (!fs::is_regular_file(path_of(kernel), unreadable)) return {};
  std::string binary = read_file(path_of(kernel), kMaxBinaryBytes);
  if (binary.size() < kDigestLength) return {};
  const std::string expected = binary.substr(binary.size() - kDigestLength);
  binary.resize(binary.size() - kDigestLength);
  return digest(binary) == expected ? std::optional(std::move(binary)) : std::nullopt;
}

void KernelCache::write(std::span<const std::string> kernels, std::string_view binary) const {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) {
    fail("can't keep compiled kernels in {}: {}; set SLUICE_CACHE_DIR", folder_.string(),
         error.message());
  }
  const std::string contents = std::string(binary) + digest(binary);
  // Links are made from a name that only this binary has: another writer may replace any other.
  const fs::path shared = path_of(kernels.size() == 1 ? kernels[0] : digest(binary));
  write_file_atomically(shared, contents);
  if (kernels.size() == 1) return;
  for (const std::string& kernel : kernels) {
    fs::create_hard_link(shared, path_of(kernel), error);
    if (error) write_file_atomically(path_of(kernel), contents);
  }
}

int available_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

void run_in_parallel(size_t count, const std::function<void(size_t)>& job) {
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < count; i = next++) job(i);
  };
  std::vector<std::future<void>> helpers;
  while (helpers.size() + 1 < std::min<size_t>(count, available_cores())) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace sluice::runtime
