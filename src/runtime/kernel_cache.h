#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::runtime {

// 16 hexadecimal digits that tell texts apart. It is no defence against a forger.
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

// The cache's folder, and the files in it that this process has read or written, in order.
std::filesystem::path cache_root();
std::vector<std::filesystem::path> used_cache_files(size_t skipped);

// If the kernels under `root` take more than `most_bytes`, deletes those that were used least
// recently. It spares any used in the last half hour, and files of other kinds. A process's first
// write calls it.
void prune_kernels(const std::filesystem::path& root, uintmax_t most_bytes);

}  // namespace sluice::runtime
