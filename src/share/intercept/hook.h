#pragma once

#include <atomic>
#include <span>
#include <string_view>
#include <type_traits>

#include "share/engine/submit.h"
#include "share/engine/symbols.h"

// A hook is one line:
//
//   SLUICE_HOOK(cuStreamSynchronize, handler);
//
// That exports the symbol, and has dlsym and cuGetProcAddress hand out the hook too. The handler
// gets the real function, as a Next, and then the call's arguments.
namespace sluice::share {

struct Symbol {
  const char* name;
  const void* entry;  // Points to the hook's function pointer.
  std::atomic<void*> next = nullptr;
  std::atomic<bool> was_called = false;

  void* hook() const { return *static_cast<void* const*>(entry); }
};

std::span<Symbol* const> hooked_symbols();
bool is_driver_function(const Symbol& symbol);

// A real function, and the library that it is from.
struct Target {
  void* function = nullptr;
  void* library = nullptr;
};

void* find_driver_function(Symbol& symbol);
// A process may hold two releases of a library, so this is the one that `caller` was linked with.
Target find_library_function(const Symbol& symbol, const void* caller);
void note_first_call(Symbol& symbol);

template <class Function>
struct Next {
  Function* function;
  void* library;
  const char* name;
  bool has_per_thread_default;

  template <class... Args>
  auto operator()(Args... args) const {
    return function(args...);
  }

  // The stream that a stream argument stands for.
  CUstream named(CUstream stream) const {
    return stream ? stream : has_per_thread_default ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  }
  // The same, after a thread client's default stream has been moved.
  CUstream stream(CUstream stream) const { return destination(named(stream)); }

  // Points a stream among a call's arguments to where its work goes, and gives that.
  template <class... Args>
  CUstream redirect(Args&... args) const {
    CUstream found = named(nullptr);
    [[maybe_unused]] const auto follow = [&]<class Argument>(Argument& argument) {
      if constexpr (std::is_same_v<Argument, CUstream>) found = argument = stream(argument);
    };
    (follow(args), ...);
    return found;
  }
};

// The handler of a library function that gives the GPU work. `kDescribe` runs only if anybody
// wants to know what the call costs.
template <auto& kDescribe>
constexpr auto costed = [](auto next, auto... args) {
  if (wants_library_call()) return kDescribe(next, args...);
  const LibraryCall call(kNameless);
  return next(args...);
};

// Another function of the library that a hooked one is from. Null if it has none.
template <Name kName, class Function>
Function* find_sibling(void* library) {
  static thread_local constinit Target found{};
  if (found.library != library) found = {find_symbol(library, kName.text), library};
  return reinterpret_cast<Function*>(found.function);
}

template <Name kName, class Function, auto& kHandler>
struct Hook;

template <Name kName, class Result, class... Args, auto& kHandler>
struct Hook<kName, Result(Args...), kHandler> {
  using Function = Result(Args...);

  static Result call(Args... args) {
    constexpr std::string_view kText = kName.text;
    if (!symbol.was_called.load(std::memory_order_relaxed)) note_first_call(symbol);

    Target target;
    if constexpr (std::is_same_v<Result, CUresult>) {
      target.function = symbol.next.load(std::memory_order_relaxed);
      if (!target.function) target.function = find_driver_function(symbol);
      if (!target.function) return CUDA_ERROR_NOT_SUPPORTED;
    } else {
      static thread_local constinit std::pair<const void*, Target> last{};
      const void* caller = __builtin_return_address(0);
      if (last.first != caller || !last.second.function) {
        last = {caller, find_library_function(symbol, caller)};
      }
      target = last.second;
      if (!target.function) return static_cast<Result>(1);  // A failure in every library's terms.
    }
    const Next<Function> next{reinterpret_cast<Function*>(target.function), target.library,
                              kName.text, kText.ends_with("_ptsz") || kText.ends_with("_ptds")};
    return kHandler(next, args...);
  }

  static constexpr Function* kEntry = call;
  static inline constinit Symbol symbol{kName.text, &kEntry};
};

}  // namespace sluice::share

// The exported symbol is a jump to the hook, so no signature has to be written out again.
#define SLUICE_DEFINE_HOOK(id, name, Function, handler)                            \
  using id##_type = ::sluice::share::Hook<name, Function, handler>;                \
  extern "C" [[gnu::used]] constinit const auto id##_entry = id##_type::kEntry;    \
  [[gnu::used, gnu::section("sluice_hooks")]] static constinit auto* id##_symbol = \
      &id##_type::symbol;                                                          \
  asm(".pushsection .text\n.globl " name "\n.type " name ", @function\n" name      \
      ":\n  endbr64\n  jmp *" #id "_entry(%rip)\n.popsection")

// For a symbol that the headers don't declare under its own name.
#define SLUICE_HOOK_AS(name, Function, handler) \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, Function, handler)

#define SLUICE_HOOK(name, handler) \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, decltype(::name), handler)

// Also hooks the twin for per-thread default streams, whose suffix is _ptsz or _ptds.
#define SLUICE_HOOK_BOTH(name, suffix, handler)                             \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, decltype(::name), handler); \
  SLUICE_DEFINE_HOOK(sluice_hook_##name##suffix, #name #suffix, decltype(::name), handler)

#define SLUICE_SIBLING(library, function) \
  ::sluice::share::find_sibling<SLUICE_EXPORTED_NAME(function), decltype(function)>(library)
