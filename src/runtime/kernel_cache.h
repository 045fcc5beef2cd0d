#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace sluice::runtime {

// 32 hexadecimal digits that tell texts apart. It is no defence against a forger.
std::string digest(std::string_view text);

// Compiled kernels on disk, in SLUICE_CACHE_DIR or else ~/.cache/sluice. It takes no lock: a file
// appears whole or not at all, and ends in a digest, so that a damaged one counts as absent.
class KernelCache {
 public:
  // `context` is all that decides the binary, besides the kernel itself.
  KernelCache(std::string_view context, std::string extension);

  std::filesystem::path path_of(std::string_view kernel) const;
  std::optional<std::string> read(std::string_view kernel) const;
  // One binary, which holds all these kernels.
  void write(std::span<const std::string> kernels, std::string_view binary) const;

 private:
  std::filesystem::path folder_;
  std::string extension_;
};

// How many compilers it pays to run at once.
int available_cores();
// Calls job(0) to job(count - 1) on that many threads, and throws what a failed one threw.
void run_in_parallel(size_t count, const std::function<void(size_t)>& job);

}  // namespace sluice::runtime
