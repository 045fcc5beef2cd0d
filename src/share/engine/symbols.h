#pragma once

#include <algorithm>
#include <cstddef>

// Symbol lookups that pass by Sluice's own hooks.
namespace sluice::share {

// A string literal as a template argument.
template <size_t kSize>
struct Name {
  constexpr Name(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize]{};
};

using Dlsym = void* (*)(void*, const char*);

// The C library's dlsym.
Dlsym real_dlsym();

// Like dlsym, but null for one of our own, and with no trace in dlerror.
void* find_symbol(void* library, const char* name);

// Null unless the program has loaded the driver. We never load it.
void* driver_library();

// A handle of the loaded object that holds `address`, or null.
void* library_holding(const void* address);

bool is_ours(const void* address);

}  // namespace sluice::share

#define SLUICE_QUOTE(name) #name
// The exported name, after the header's macros have added a version to it.
#define SLUICE_EXPORTED_NAME(function) SLUICE_QUOTE(function)
