#pragma once

#include <string_view>

#include "gpu/driver.h"
#include "gpu/loader.h"

// NVIDIA's libraries, as the compiler calls them.
namespace sluice::cuda {

using gpu::load_nvidia_library;

// An Error if the library lacks it.
void* find_symbol(void* library, const char* name);

// A member that points to the function `name` of `library`, in a struct that declares that first.
// The headers' macros choose the ABI version, as they do for a program that links.
#define SLUICE_IMPORT(name) SLUICE_IMPORT_EXPANDED(name)
// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define SLUICE_IMPORT_EXPANDED(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_symbol(library, #name))
// NOLINTEND(bugprone-macro-parentheses)

// An Error if there is none.
const gpu::Driver& driver();

inline void check(CUresult result, std::string_view action) { driver().check(result, action); }
inline bool is_capturing(CUstream stream) { return driver().is_capturing(stream); }

}  // namespace sluice::cuda
