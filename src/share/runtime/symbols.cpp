#include "share/runtime/symbols.h"

#include <dlfcn.h>

#include <cstring>

// The linker's marks around this library's code.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[];
extern "C" [[gnu::visibility("hidden")]] const char __etext[];

namespace sluice::share {

// The version of dlsym that every release of glibc has.
#ifdef __aarch64__
constexpr const char* kFirstGlibc = "GLIBC_2.17";
#else
constexpr const char* kFirstGlibc = "GLIBC_2.2.5";
#endif

// A sanitizer's own start-up comes through here, before it can check anything.
[[gnu::no_sanitize("address", "thread", "undefined")]] Dlsym real_dlsym() {
  static void* found = nullptr;
  void* function = __atomic_load_n(&found, __ATOMIC_RELAXED);
  if (!function) {
    function = dlvsym(RTLD_NEXT, "dlsym", kFirstGlibc);
    __atomic_store_n(&found, function, __ATOMIC_RELAXED);
  }
  return reinterpret_cast<Dlsym>(function);
}

void* find_symbol(void* library, const char* name) {
  void* found = library ? real_dlsym()(library, name) : nullptr;
  if (!found) dlerror();
  return is_ours(found) ? nullptr : found;
}

void* library_holding(const void* address) {
  Dl_info info;
  if (!dladdr(address, &info)) return nullptr;
  void* library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (!library) dlerror();
  return library;
}

std::optional<std::string_view> file_holding(const void* address) {
  Dl_info object{};
  return dladdr(address, &object) ? std::optional(basename(object.dli_fname)) : std::nullopt;
}

bool is_ours(const void* address) { return address >= __ehdr_start && address < __etext; }

}  // namespace sluice::share
