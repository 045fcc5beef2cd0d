#include "share/runtime/symbols.h"

#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <span>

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

// Not by dladdr, which also searches the file's symbols: half a millisecond in one of PyTorch's.
std::optional<std::string_view> file_holding(const void* address) {
  struct Search {
    uintptr_t address;
    std::optional<std::string_view> file;
  } search{reinterpret_cast<uintptr_t>(address)};
  const auto visit = [](dl_phdr_info* object, size_t, void* data) -> int {
    auto& [wanted, file] = *static_cast<Search*>(data);
    for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      const uintptr_t offset = wanted - object->dlpi_addr - segment.p_vaddr;
      if (segment.p_type == PT_LOAD && offset < segment.p_memsz) file = basename(object->dlpi_name);
    }
    return file.has_value();
  };
  dl_iterate_phdr(visit, &search);
  return search.file;
}

bool is_ours(const void* address) { return address >= __ehdr_start && address < __etext; }

}  // namespace sluice::share
