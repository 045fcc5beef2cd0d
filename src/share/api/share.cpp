#include "sluice/share.h"

#include <dlfcn.h>

#include "share/api/status.h"
#include "share/api/thread_client.h"
#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

thread_local std::string last_error;

// Tenants are reused, never freed: PyTorch's allocator keeps memory by their streams. Each name
// keeps its own, until so many are spare that the oldest takes a new name.
class SpareTenants {
 public:
  Tenant& take(int priority, std::string name) {
    constexpr size_t kMostSpare = 8;
    Process& process = require_process();
    if (name.empty()) name = process.settings.name + " thread";
    const std::lock_guard lock(mutex_);
    std::vector<Tenant*>& spare = spare_[priority];
    auto found = std::ranges::find(spare, name, &Tenant::name);
    if (found == spare.end() && spare.size() < kMostSpare)
      return process.add_thread_tenant(priority, name);
    if (found == spare.end()) found = spare.begin();
    Tenant& tenant = **found;
    spare.erase(found);
    process.resume(tenant, name);
    return tenant;
  }

  void give_back(Tenant& tenant) {
    attempt([&](Process& process) { process.release(tenant, timing::kThreadGrace); });
    const std::lock_guard lock(mutex_);
    spare_[tenant.settings.priority].push_back(&tenant);
  }

 private:
  std::mutex mutex_;
  std::array<std::vector<Tenant*>, kLowestPriority + 1> spare_;
};

struct Scope {
  Tenant* tenant;
  Binding binding;
};

// A thread that ends as a client gives its tenants back. PyTorch's state for it may be gone.
struct Scopes {
  std::vector<Scope> open;

  ~Scopes() {
    this_thread.binding = {};
    for (const Scope& scope : open) immortal<SpareTenants>().give_back(*scope.tenant);
  }
};

thread_local Scopes scopes;

}  // namespace

int status_of(const std::function<void()>& body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return -1;
  }
}

void require_preloading() {
  // Merely loaded, we come after the C library, and its dlsym is the one that programs get.
  if (real_dlsym()(RTLD_DEFAULT, "dlsym") == reinterpret_cast<void*>(real_dlsym())) {
    fail("Sluice's library is not preloaded: start this program with `sluice run`");
  }
}

}  // namespace sluice::share

using namespace sluice::share;

int sluice_client_begin(int priority, const char* name) {
  return status_of([&] {
    require_preloading();
    if (priority < kHighestPriority || priority > kLowestPriority) {
      sluice::fail("a client's priority is 0 (high) to 7 (low), not {}", priority);
    }
    Scope scope{&immortal<SpareTenants>().take(priority, name ? name : "")};
    try {
      scope.binding.enter(*scope.tenant);
    } catch (...) {
      immortal<SpareTenants>().give_back(*scope.tenant);
      throw;
    }
    scopes.open.push_back(scope);
  });
}

int sluice_client_end() {
  return status_of([] {
    if (scopes.open.empty()) sluice::fail("this thread is not a client");
    Scope& scope = scopes.open.back();
    scope.binding.leave();
    immortal<SpareTenants>().give_back(*scope.tenant);
    scopes.open.pop_back();
  });
}

void* sluice_client_stream() {
  Tenant* tenant = this_thread.binding.tenant;
  return attempt([&](Process& process) { return tenant ? process.own_stream(*tenant) : nullptr; });
}

void sluice_declare_cost(double flops, double bytes) {
  this_thread.declared = {"declared", Kind::kKernel, {flops, bytes}};
}

double sluice_slice_seconds(void* stream) {
  return seconds(slices_wanted(static_cast<CUstream>(stream)).length);
}

double sluice_shortest_slice_seconds() {
  const Client* client = slices_wanted(nullptr).client;
  return client ? seconds(client->settings.shortest_slice()) : 0;
}

int sluice_slices_may_round() {
  const Client* client = slices_wanted(nullptr).client;
  return client && client->settings.slicing == Slicing::kAlways;
}

const char* sluice_last_error() { return last_error.c_str(); }
