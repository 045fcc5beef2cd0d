#include "cli/tensor_files.h"

#include "support/error.h"
#include "support/files.h"
#include "support/npy.h"
#include "support/output_folder.h"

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

NamedTensors read_tensors(const std::string& flag, const std::vector<std::string>& assignments) {
  NamedTensors tensors;
  for (const std::string& assignment : assignments) {
    const size_t split = end_of_tensor_name(assignment);
    if (split == assignment.npos) fail("{} takes NAME=FILE.npy, not '{}'", flag, assignment);
    const std::string name = assignment.substr(0, split);
    if (tensors.contains(name)) fail("{} gives '{}' twice", flag, name);
    tensors[name] = read_npy(assignment.substr(split + 1));
  }
  return tensors;
}

void write_tensors(const std::filesystem::path& folder, const NamedTensors& tensors) {
  OutputFolder output(folder);
  for (const auto& [name, tensor] : tensors)
    output.add(safe_file_name(name) + ".npy", format_npy(tensor));
  output.commit();
}

}  // namespace sluice::cli
