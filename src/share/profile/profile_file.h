#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "share/policy/admission.h"

// Learned profiles as JSON, so that a job's next run starts with them.
namespace sluice::share {

struct SavedKernel {
  Nanos duration{};
  int sm_needed = 0;
  Bound bound = Bound::kMemory;
};

using SavedKernels = std::map<std::string, SavedKernel, std::less<>>;

// Nothing if the file is missing or empty; an InputError if it is not a profile.
SavedKernels load_profile(const std::filesystem::path& path);

// Adds to what the file holds, which other processes of the client may have written.
void save_profile(const std::filesystem::path& path, SavedKernels kernels);

}  // namespace sluice::share
