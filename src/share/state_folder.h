#pragma once

#include <filesystem>

#include "support/files.h"

namespace sluice::share {

constexpr const char* kStateVariable = "SLUICE_STATE_DIR";

// SLUICE_STATE_DIR, or else a folder private to the user. It is made if it is missing.
// An InputError if it can't be used.
std::filesystem::path state_folder();

// The driver can pin, and so gate on, only memory that no disk backs.
bool is_in_memory(const std::filesystem::path& folder);

// Opens or makes a file that is open to whoever may write to its folder.
Descriptor open_state_file(const std::filesystem::path& path);

}  // namespace sluice::share
