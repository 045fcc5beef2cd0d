#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "sluice/tensor.h"

// Tensors on the command line.
namespace sluice::cli {

using NamedTensors = std::map<std::string, Tensor>;

// Reads the files of a repeated flag such as `--input NAME=x.npy`. `flag` is for messages.
NamedTensors read_tensors(const std::string& flag, const std::vector<std::string>& assignments);

// Writes FOLDER/NAME.npy for each tensor, all at once, and makes the folder if it is missing.
void write_tensors(const std::filesystem::path& folder, const NamedTensors& tensors);

}  // namespace sluice::cli
