// Programs reach a function by linking, by dlsym or by cuGetProcAddress. All three lead to its
// hook.

#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "gpu/loader.h"
#include "share/hooks/hook.h"
#include "support/log.h"

// The linker gathers the hooks of all files between these.
extern "C" sluice::share::Symbol* const __start_sluice_hooks[];
extern "C" sluice::share::Symbol* const __stop_sluice_hooks[];

namespace sluice::share {
namespace {

Symbol* find_hooked(std::string_view name) {
  for (Symbol* symbol : hooked_symbols()) {
    if (symbol->name == name) return symbol;
  }
  return nullptr;
}

// The start of the file name of the library that offers a function to programs.
std::string_view home_of(std::string_view function) {
  if (function.starts_with("cublasLt")) return "libcublasLt.so";
  if (function.starts_with("cublas")) return "libcublas.so";
  if (function.starts_with("cudnn")) return "libcudnn.so";
  if (function.starts_with("nccl")) return "libnccl.so";
  if (function.starts_with("nvml")) return "libnvidia-ml.so";
  return "libcuda.so";
}

bool is_home(const char* file, std::string_view function) {
  return std::string_view(basename(file)).starts_with(home_of(function));
}

// In the first release that was loaded.
void* find_at_home(const Symbol& symbol) {
  if (is_driver_function(symbol)) return find_symbol(gpu::loaded_driver(), symbol.name);
  std::pair<const char*, const void*> search{symbol.name, nullptr};
  const auto visit = [](dl_phdr_info* object, size_t, void* data) -> int {
    auto& [name, inside] = *static_cast<decltype(search)*>(data);
    if (is_home(object->dlpi_name, name)) inside = object->dlpi_phdr;
    return inside != nullptr;
  };
  return dl_iterate_phdr(visit, &search) ? find_symbol(library_holding(search.second), symbol.name)
                                         : nullptr;
}

// An entry of the hook that leads to this very function, or the function itself if none is left.
void* bind_release(Symbol& symbol, void* function) {
  const Target target{function, library_holding(function)};
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (size_t index = 0; index < symbol.releases.size(); ++index) {
    if (!symbol.releases[index].function) symbol.releases[index] = target;
    if (symbol.releases[index].function == function) return symbol.entry(index + 1);
  }
  return function;
}

// Our own look-ups come first, so that dlerror is left as the program's look-up sets it.
void* dlsym_of_hooked(void* handle, const char* name) {
  Symbol& symbol = *find_hooked(name);
  const bool is_loaded = find_at_home(symbol) != nullptr;
  void* found = real_dlsym()(handle, name);
  // Without Sluice, a search that ends at our export would have gone on.
  if (is_ours(found)) return is_loaded ? found : real_dlsym()(RTLD_NEXT, name);
  // A library's own look-ups in its parts, such as cuDNN's, stay as they are.
  Dl_info object{};
  if (!found || !dladdr(found, &object) || !is_home(object.dli_fname, name)) return found;
  return is_driver_function(symbol) ? symbol.entry(0) : bind_release(symbol, found);
}

bool is_launch(std::string_view function) {
  return function == "cuLaunchKernel" || function == "cuLaunchKernelEx" ||
         function == "cuLaunchCooperativeKernel";
}

// The driver knows which version of a function the caller needs. We swap its answer only for a
// hook of that very function, so a version newer than our hooks passes through.
constexpr auto get_proc_address = [](auto next, const char* name, void** function, auto... rest) {
  const CUresult result = next(name, function, rest...);
  if (result != CUDA_SUCCESS || !*function || is_ours(*function)) return result;
  for (Symbol* symbol : hooked_symbols()) {
    if (std::string_view(symbol->name).starts_with(name) && find_at_home(*symbol) == *function) {
      *function = symbol->entry(0);
      return result;
    }
  }
  if (is_launch(name)) DryRun::is_safe = false;
  return result;
};

}  // namespace

std::span<Symbol* const> hooked_symbols() { return {__start_sluice_hooks, __stop_sluice_hooks}; }

bool is_driver_function(const Symbol& symbol) { return home_of(symbol.name) == "libcuda.so"; }

void* find_driver_function(Symbol& symbol) {
  void* next = find_symbol(RTLD_NEXT, symbol.name);
  return symbol.next = next ? next : find_at_home(symbol);
}

// A search takes a millisecond in a library the size of PyTorch's, so none is done twice.
Target find_library_function(const Symbol& symbol, const void* caller) {
  auto& known = immortal<LockedMap<std::string, Target>>();
  std::string key;
  if (const Target found = known.find(append_bytes(key, &symbol, caller)); found.function)
    return found;

  void* function = find_symbol(library_holding(caller), symbol.name);
  if (!function) function = find_symbol(RTLD_NEXT, symbol.name);
  if (!function) function = find_at_home(symbol);
  return function ? known.put_if_missing(key, {function, library_holding(function)}) : Target();
}

void note_first_call(Symbol& symbol) {
  if (!symbol.was_called.exchange(true)) log::info("intercepted {}", symbol.name);
}

SLUICE_HOOK(cuGetProcAddress_v2, get_proc_address);
SLUICE_HOOK_AS(cuGetProcAddress, CUresult(const char*, void**, int, cuuint64_t), get_proc_address);

// This runs inside every dlsym of the process, even while the C library or a sanitizer is starting.
extern "C" [[gnu::used, gnu::no_sanitize("address", "thread", "undefined")]] Dlsym
sluice_choose_dlsym(void* handle, const char* name) {
  const bool may_be_hooked = handle != RTLD_NEXT && name &&
                             ((name[0] == 'c' && name[1] == 'u') ||
                              (name[0] == 'n' && (name[1] == 'c' || name[1] == 'v')));
  return may_be_hooked && find_hooked(name) ? dlsym_of_hooked : real_dlsym();
}

// dlsym looks at its return address to find its caller, so it has to be reached by a jump.
#ifdef __aarch64__
asm(R"(
  .pushsection .text
  .balign 4
  .globl dlsym
  .type dlsym, @function
dlsym:
  bti c
  stp x29, x30, [sp, -32]!
  stp x0, x1, [sp, 16]
  bl sluice_choose_dlsym
  mov x16, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  br x16
  .popsection
)");
#else
asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  endbr64
  push %rdi
  push %rsi
  push %rsi
  call sluice_choose_dlsym
  pop %rsi
  pop %rsi
  pop %rdi
  jmp *%rax
  .popsection
)");
#endif

}  // namespace sluice::share
