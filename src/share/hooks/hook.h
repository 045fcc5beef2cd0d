#pragma once

#include <span>
#include <string_view>
#include <type_traits>

#include "share/hooks/lifetime.h"
#include "share/runtime/symbols.h"
#include "share/slicing/slicer.h"

// A hook is one line:
//
//   SLUICE_HOOK(cuStreamSynchronize, handler);
//
// That exports the symbol, and has dlsym and cuGetProcAddress hand out the hook too. The handler
// gets the real function, as a Next, and then the call's arguments.
namespace sluice::share {

// A real function, and the library that it is from.
struct Target {
  void* function = nullptr;
  void* library = nullptr;
};

// A process may hold several releases of a library. A call through entry 0 goes to the one that
// its caller was linked with; dlsym hands out a further entry for each that it is asked about.
struct Symbol {
  const char* name;
  const void* entries;                // An array of pointers to functions.
  std::atomic<void*> next = nullptr;  // Of a driver function.
  std::array<Target, 3> releases;
  std::atomic<bool> was_called = false;

  void* entry(size_t index) const { return static_cast<void* const*>(entries)[index]; }
};

std::span<Symbol* const> hooked_symbols();
bool is_driver_function(const Symbol& symbol);
void* find_driver_function(Symbol& symbol);
Target find_library_function(const Symbol& symbol, const void* caller);
void note_first_call(Symbol& symbol);

// Where the thread's work on a stream really goes: a thread client's default stream is its own.
inline CUstream destination(CUstream stream) {
  const auto [tenant, moves] = this_thread.binding;
  const bool is_default = stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  if (!moves || !is_default || !tenant->is_scheduled) return stream;
  CUstream own =
      attempt([&](Process& process) { return process.own_stream(*this_thread.binding.tenant); });
  return own ? own : stream;
}

// Makes a call that waits for the GPU.
CUresult synchronising(auto call) {
  Synchronisation wait;
  attempt([&](Process& process) { wait.begin(process); });
  const CUresult result = call();
  attempt([&](Process& process) { wait.end(process); });
  return result;
}

inline Client* own_client(std::optional<CUdevice> device = {}) {
  return attempt([&](Process& process) { return process.own_client(device); });
}

// Null in a process that has no clients. Unlike scheduling, it never stops, since the program's
// addresses and handles may be ours.
inline Memory* memory() {
  Process* process = started_process();
  return process ? &process->memory : nullptr;
}

// Makes a call that reads, writes or asks about device memory.
CUresult while_resident(const auto& call) {
  Memory* own = memory();
  return own ? Residence().run(own->swapper, call) : call();
}

constexpr auto resident = [](auto next, auto... args) {
  return while_resident([&] { return next(args...); });
};

// Makes a call for which the driver takes device memory of its own, and makes room if there is
// none.
CUresult with_room(const auto& call, std::optional<CUdevice> device = {}) {
  const CUresult result = call();
  Client* client = result == CUDA_ERROR_OUT_OF_MEMORY ? own_client(device) : nullptr;
  return client ? memory()->swapper.with_room(*client, 0, call) : result;
}

template <class Launch>
CUresult schedule(const Launch& launch) {
  Process* process = started_process();
  return process ? with_room([&] { return submit(*process, launch); }) : launch.issue();
}

// The handler of a function that may wait for the whole GPU.
constexpr auto may_block = [](auto next, auto... args) {
  Client* client = own_client();
  const Blocked blocked(client ? &client->membership : nullptr);
  return next(args...);
};

// The same, for one that takes device memory too.
constexpr auto may_allocate = [](auto next, auto... args) {
  return with_room([&] { return may_block(next, args...); });
};

// For a library's call on that stream.
inline SliceRequest slices_wanted(CUstream stream, const Annotation* call = nullptr) {
  return attempt([&](Process& process) {
    return request_slices(process, destination(stream ? stream : CU_STREAM_LEGACY), call);
  });
}

inline bool may_slice(const Matmul& matmul) {
  return is_candidate(matmul) && attempt([](Process& process) { return process.may_slice(); });
}

// The handler of a library function that gives the GPU work. `kDescribe` runs only if anybody
// wants to know what the call costs: not for a nested call, nor while the client is coasting.
template <auto& kDescribe>
constexpr auto costed = [](auto next, auto... args) {
  const bool is_wanted = attempt([](Process& process) {
    // The call's stream is unknown here, and another client of ours may have company.
    return !this_thread.library_call && !this_thread.dry_run &&
           (!this_thread.is_coasting() || process.has_several_clients());
  });
  if (is_wanted) return kDescribe(next, args...);
  const LibraryCall call({});
  return next(args...);
};

template <class Function>
struct Next {
  Function* function;
  void* library;
  const char* name;
  bool has_per_thread_default;
  const void* caller;

  auto operator()(auto... args) const { return function(args...); }

  // The stream that a stream argument stands for.
  CUstream named(CUstream stream) const {
    return stream ? stream : has_per_thread_default ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  }
  // The same, after a thread client's default stream has been moved.
  CUstream stream(CUstream stream) const { return destination(named(stream)); }

  // Points a stream among a call's arguments to where its work goes, and gives that.
  CUstream redirect(auto&... args) const {
    CUstream found = named(nullptr);
    [[maybe_unused]] const auto follow = [&]<class Argument>(Argument& argument) {
      if constexpr (std::is_same_v<Argument, CUstream>) found = argument = stream(argument);
    };
    (follow(args), ...);
    return found;
  }
};

template <Name kName, class Function, auto& kHandler>
struct Hook;

template <Name kName, class Result, class... Args, auto& kHandler>
struct Hook<kName, Result(Args...), kHandler> {
  using Function = Result(Args...);
  static constexpr bool kIsDriver = std::is_same_v<Result, CUresult>;

  static Result handle(Target target, const void* caller, Args... args) {
    constexpr std::string_view kText = kName.text;
    if (!symbol.was_called.load(std::memory_order_relaxed)) note_first_call(symbol);
    // 1 is a failure in every library's terms.
    if (!target.function) return static_cast<Result>(kIsDriver ? CUDA_ERROR_NOT_SUPPORTED : 1);
    const Next<Function> next{reinterpret_cast<Function*>(target.function), target.library,
                              kName.text, kText.ends_with("_ptsz") || kText.ends_with("_ptds"),
                              caller};
    return kHandler(next, args...);
  }

  static Result call(Args... args) {
    const void* caller = __builtin_return_address(0);
    if constexpr (kIsDriver) {
      void* next = symbol.next.load(std::memory_order_relaxed);
      return handle({next ? next : find_driver_function(symbol)}, caller, args...);
    } else {
      static thread_local constinit std::pair<const void*, Target> last{};
      if (last.first != caller || !last.second.function)
        last = {caller, find_library_function(symbol, caller)};
      return handle(last.second, caller, args...);
    }
  }

  template <size_t kIndex>
  static Result call_release(Args... args) {
    return handle(symbol.releases[kIndex], nullptr, args...);
  }

  static constexpr std::array<Function*, 4> kEntries = [] {
    if constexpr (kIsDriver)
      return std::array<Function*, 4>{call};
    else
      return std::array{call, call_release<0>, call_release<1>, call_release<2>};
  }();
  static inline constinit Symbol symbol{kName.text, kEntries.data()};
};

}  // namespace sluice::share

#ifdef __aarch64__
#define SLUICE_JUMP_THROUGH(pointer) \
  "bti c\nadrp x16, " pointer "\nldr x16, [x16, :lo12:" pointer "]\nbr x16\n"
#else
#define SLUICE_JUMP_THROUGH(pointer) "endbr64\njmp *" pointer "(%rip)\n"
#endif

// The exported symbol is a jump to the hook, so no signature has to be written out again.
#define SLUICE_DEFINE_HOOK(id, name, Function, handler)                                  \
  using id##_type = ::sluice::share::Hook<name, Function, handler>;                      \
  extern "C" [[gnu::used]] constinit const auto id##_entry = id##_type::kEntries[0];     \
  [[gnu::used, gnu::section("sluice_hooks")]] static constinit auto* id##_symbol =       \
      &id##_type::symbol;                                                                \
  asm(".pushsection .text\n.balign 4\n.globl " name "\n.type " name ", @function\n" name \
      ":\n" SLUICE_JUMP_THROUGH(#id "_entry") ".popsection")

#define SLUICE_HOOK(name, handler) \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, decltype(::name), handler)

// Also hooks the twin for per-thread default streams, whose suffix is _ptsz or _ptds.
#define SLUICE_HOOK_BOTH(name, suffix, handler)                             \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, decltype(::name), handler); \
  SLUICE_DEFINE_HOOK(sluice_hook_##name##suffix, #name #suffix, decltype(::name), handler)

// For symbols that the headers don't declare under their own names.
#define SLUICE_HOOK_AS(name, Function, handler) \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, Function, handler)
#define SLUICE_HOOK_BOTH_AS(name, Function, handler)                \
  SLUICE_DEFINE_HOOK(sluice_hook_##name, #name, Function, handler); \
  SLUICE_DEFINE_HOOK(sluice_hook_##name##_ptsz, #name "_ptsz", Function, handler)
