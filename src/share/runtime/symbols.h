#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
#include <utility>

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

// A handle of the loaded object that holds `address`, or null.
void* library_holding(const void* address);

// The name of the loaded file that holds `address`, without its folder.
std::optional<std::string_view> file_holding(const void* address);

bool is_ours(const void* address);

template <Name kName, class Function>
Function* find_sibling(void* library) {
  static thread_local constinit std::pair<void*, void*> found{};
  if (found.first != library) found = {library, find_symbol(library, kName.text)};
  return reinterpret_cast<Function*>(found.second);
}

}  // namespace sluice::share

// Another function of the library that a hooked one is from. Null if it has none.
#define SLUICE_SIBLING(library, function) SLUICE_SIBLING_EXPANDED(library, function)
#define SLUICE_SIBLING_EXPANDED(library, function) \
  ::sluice::share::find_sibling<#function, decltype(function)>(library)
