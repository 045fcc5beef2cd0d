#include "cli/tensor_files.h"

#include "support/error.h"

namespace sluice::cli {
namespace {

// Both the name and the path may hold '=', so prefer the first split that names a file.
size_t end_of_tensor_name(const std::string& assignment) {
  const size_t first = assignment.find('=');
  for (size_t at = first; at != assignment.npos; at = assignment.find('=', at + 1)) {
    std::error_code ignored;
    if (std::filesystem::exists(assignment.substr(at + 1), ignored)) return at;
  }
  return first;
}

}  // namespace

NamedArrays read_arrays(const std::string& flag, const std::vector<std::string>& assignments) {
  NamedArrays arrays;
  for (const std::string& assignment : assignments) {
    const size_t split = end_of_tensor_name(assignment);
    if (split == assignment.npos) fail("{} takes NAME=FILE.npy, not '{}'", flag, assignment);
    const std::string name = assignment.substr(0, split);
    if (arrays.contains(name)) fail("{} gives '{}' twice", flag, name);
    arrays[name] = read_npy(assignment.substr(split + 1));
  }
  return arrays;
}

void write_arrays(const std::filesystem::path& folder, const NamedArrays& arrays) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("can't make the folder {}: {}", folder.string(), error.message());
  for (const auto& [name, array] : arrays)
    write_npy(folder / (safe_file_name(name) + ".npy"), array);
}

}  // namespace sluice::cli
