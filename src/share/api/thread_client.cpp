#include "share/api/thread_client.h"

#include <dlfcn.h>

#include "gpu/loader.h"
#include "share/runtime/symbols.h"

namespace sluice::share {
namespace {

// PyTorch's stable C shim. Its allocator reuses memory by stream, so work moved behind its back
// would let one client take memory that another is still using.
struct Torch {
  int32_t (*current_device)(int32_t* device) = nullptr;
  int32_t (*make_guard)(void* stream, int32_t device, void** guard) = nullptr;
  int32_t (*delete_guard)(void* guard) = nullptr;

  Torch() {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(find_symbol(library, name));
    };
    find(current_device, "aoti_torch_get_current_device_index");
    find(make_guard, "aoti_torch_create_cuda_stream_guard");
    find(delete_guard, "aoti_torch_delete_cuda_stream_guard");
    is_loaded = library != nullptr;
  }

  bool is_loaded;
};

// Null if there is no GPU, or this PyTorch has no shim.
void* guard_torch_stream(const Torch& torch, Tenant& tenant) {
  if (!torch.make_guard || !dlopen(gpu::kDriverFile, RTLD_LAZY) || driver().cuInit(0))
    return nullptr;
  int32_t device = 0;
  if (torch.current_device) torch.current_device(&device);
  CUcontext primary = nullptr;
  driver().cuDevicePrimaryCtxRetain.checked(&primary, device);  // PyTorch never releases it either.
  // Current for good, as PyTorch's first call on this thread would make it.
  if (!driver().current_context()) driver().cuCtxSetCurrent.checked(primary);

  CUstream stream = [&] {
    const DriverScope scope(driver(), primary);
    return require_process().own_stream(tenant);
  }();
  void* guard = nullptr;
  if (torch.make_guard(stream, device, &guard) != 0)
    fail<Error>("PyTorch refused the client's stream");
  return guard;
}

}  // namespace

void Binding::enter(Tenant& tenant) {
  const Torch torch;
  torch_guard_ = guard_torch_stream(torch, tenant);
  before_ = std::exchange(this_thread.binding, {&tenant, !torch.is_loaded});
}

void Binding::leave() {
  this_thread.binding = before_;
  if (torch_guard_) Torch().delete_guard(std::exchange(torch_guard_, nullptr));
}

}  // namespace sluice::share
