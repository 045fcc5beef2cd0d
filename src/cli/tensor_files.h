#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "support/npy.h"

// Tensors on the command line.
namespace sluice::cli {

using NamedArrays = std::map<std::string, NpyArray>;

// Reads the files of a repeated flag such as `--input NAME=x.npy`. `flag` is for messages.
NamedArrays read_arrays(const std::string& flag, const std::vector<std::string>& assignments);

// Writes FOLDER/NAME.npy for each array, and makes the folder if it is missing.
void write_arrays(const std::filesystem::path& folder, const NamedArrays& arrays);

}  // namespace sluice::cli
