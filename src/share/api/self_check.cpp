// What `sluice doctor` runs inside a preloaded process.

#include <dlfcn.h>
#include <fmt/ranges.h>

#include <set>

#include "gpu/loader.h"
#include "share/api/status.h"
#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

using Say = void (*)(bool is_good, const char* topic, const char* finding);

// As a program would get it.
template <class Function>
Function* look_up(const char* name) {
  auto* function = reinterpret_cast<Function*>(dlsym(gpu::loaded_driver(), name));
  if (!is_ours(reinterpret_cast<void*>(function)))
    fail<Error>("dlsym doesn't give the hook of {}", name);
  return function;
}

// A driver function's name has no underscore before its version and stream suffixes.
std::string stem(std::string_view symbol) {
  return std::string(symbol.substr(0, symbol.find('_')));
}

void check_symbols(Say say) {
  int version = 0;
  driver().cuDriverGetVersion.checked(&version);
  auto* const resolve = look_up<decltype(cuGetProcAddress)>("cuGetProcAddress_v2");

  std::set<std::string> missing;
  std::set<std::string> newer;
  for (const Symbol* symbol : hooked_symbols()) {
    if (!is_driver_function(*symbol)) continue;
    const std::string name = stem(symbol->name);
    void* function = nullptr;
    CUdriverProcAddressQueryResult ignored{};
    resolve(name.c_str(), &function, version, CU_GET_PROC_ADDRESS_DEFAULT, &ignored);
    if (!function) missing.insert(name);
    if (function && !is_ours(function)) newer.insert(name);
  }
  if (!missing.empty()) {
    say(true, "symbols", fmt::format("this driver lacks {}", fmt::join(missing, ", ")).c_str());
  }
  if (!newer.empty()) {
    const auto finding = fmt::format(
        "calls pass through unscheduled where the driver has a newer "
        "version than the hooks: {}",
        fmt::join(newer, ", "));
    say(false, "symbols", finding.c_str());
  }
}

void check_scheduling(Say say) {
  CUcontext context = nullptr;
  driver().cuDevicePrimaryCtxRetain.checked(&context, 0);
  driver().cuCtxSetCurrent.checked(context);
  CUdeviceptr memory = 0;
  driver().check(look_up<decltype(cuMemAlloc)>("cuMemAlloc_v2")(&memory, 64), "cuMemAlloc");
  driver().check(look_up<decltype(cuMemsetD8)>("cuMemsetD8_v2")(memory, 0, 64), "cuMemsetD8");

  Process& process = require_process();
  Client* client = process.own_client();
  if (!client || client->membership.totals.operations == 0) fail<Error>("GPU work went by unseen");
  say(true, "hooks", "they take hold");

  const CUdeviceptr gate = client->gate.address(process.context(context));
  const bool works = gate && driver().cuStreamWaitValue32(CU_STREAM_LEGACY, gate, 0U,
                                                          CU_STREAM_WAIT_VALUE_GEQ) == CUDA_SUCCESS;
  say(works, "gates",
      works ? "the GPU can wait on the shared state" : "launches are held on the host instead");
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void sluice_self_check(Say say) {
  try {
    require_preloading();
    check_symbols(say);
    check_scheduling(say);
  } catch (const std::exception& error) {
    say(false, "hooks", error.what());
  }
}

}  // namespace sluice::share
