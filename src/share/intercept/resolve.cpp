// Programs reach a function by linking, by dlsym or by cuGetProcAddress. All three lead to its
// hook.

#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "share/intercept/hook.h"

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
  return "libcuda.so";
}

void* find_at_home(const Symbol& symbol) {
  if (is_driver_function(symbol)) return find_symbol(driver_library(), symbol.name);

  struct Search {
    std::string_view home;
    const void* inside;
  } search{home_of(symbol.name), nullptr};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* data) {
        auto& search = *static_cast<Search*>(data);
        if (!std::string_view(basename(object->dlpi_name)).starts_with(search.home)) return 0;
        search.inside = object->dlpi_phdr;
        return 1;
      },
      &search);
  return search.inside ? find_symbol(library_holding(search.inside), symbol.name) : nullptr;
}

// Our own look-ups come first, so that dlerror is left as the program's look-up sets it.
void* dlsym_of_hooked(void* handle, const char* name) {
  const Symbol& symbol = *find_hooked(name);
  void* real = find_at_home(symbol);
  void* found = real_dlsym()(handle, name);
  // Without Sluice, a search that ends at our export would have gone on.
  if (is_ours(found) && !real) found = real_dlsym()(RTLD_NEXT, name);
  return found && found == real ? symbol.hook() : found;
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
      *function = symbol->hook();
      return result;
    }
  }
  if (is_launch(name)) Rehearsal::forbid();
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
  static auto* const known = new std::map<std::pair<const Symbol*, const void*>, Target>;
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  if (const auto found = known->find({&symbol, caller}); found != known->end())
    return found->second;
  lock.unlock();

  void* function = find_symbol(library_holding(caller), symbol.name);
  if (!function) function = find_symbol(RTLD_NEXT, symbol.name);
  if (!function) function = find_at_home(symbol);
  if (!function) return {};
  const Target target{function, library_holding(function)};
  lock.lock();
  return (*known)[{&symbol, caller}] = target;
}

void note_first_call(Symbol& symbol) {
  if (!symbol.was_called.exchange(true)) log::info("intercepted {}", symbol.name);
}

SLUICE_HOOK(cuGetProcAddress_v2, get_proc_address);
SLUICE_HOOK_AS(cuGetProcAddress, CUresult(const char*, void**, int, cuuint64_t), get_proc_address);

// This runs inside every dlsym of the process, even while the C library or a sanitizer is starting.
extern "C" [[gnu::used, gnu::no_sanitize("address", "thread", "undefined")]] Dlsym
sluice_choose_dlsym(void* handle, const char* name) {
  const bool may_be_hooked =
      handle != RTLD_NEXT && name &&
      ((name[0] == 'c' && name[1] == 'u') || (name[0] == 'n' && name[1] == 'c'));
  return may_be_hooked && find_hooked(name) ? dlsym_of_hooked : real_dlsym();
}

// dlsym looks at its return address to find its caller, so it has to be reached by a jump.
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

}  // namespace sluice::share
