#include "sluice/share.h"

#include <dlfcn.h>

#include "share/api/status.h"
#include "share/engine/submit.h"
#include "share/engine/thread_client.h"
#include "support/error.h"

namespace sluice::share {
namespace {

// A server may be a client for each request, and its jobs must stay ready to yield in between.
constexpr Nanos kGraceBetweenUses = 2s;

thread_local std::string last_error;

// Tenants are reused, never freed: PyTorch's allocator keeps memory by their streams.
class SpareTenants {
 public:
  Tenant& take(int priority, const std::string& name) {
    const std::lock_guard lock(mutex_);
    auto spare = spare_.extract({priority, name});
    if (!spare) return make_thread_tenant(priority, name);
    Process::require().resume(*spare.mapped());
    return *spare.mapped();
  }

  void give_back(Tenant& tenant, const std::string& name) {
    attempt([&](Process& process) { process.release(tenant, kGraceBetweenUses); });
    const std::lock_guard lock(mutex_);
    spare_.emplace(std::pair(tenant.settings.priority, name), &tenant);
  }

 private:
  std::mutex mutex_;
  std::multimap<std::pair<int, std::string>, Tenant*> spare_;
};

SpareTenants& spare_tenants() {
  static auto* const instance = new SpareTenants;
  return *instance;
}

struct Scope {
  Tenant* tenant;
  std::string name;
  Binding binding;
};

// A thread that ends as a client gives its tenants back. PyTorch's state for it may be gone.
struct Scopes {
  std::vector<Scope> open;

  ~Scopes() {
    this_thread_state = {};
    for (const Scope& scope : open) spare_tenants().give_back(*scope.tenant, scope.name);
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
    Scope scope{.name = name ? name : ""};
    scope.tenant = &spare_tenants().take(priority, scope.name);
    try {
      scope.binding.enter(*scope.tenant);
    } catch (...) {
      spare_tenants().give_back(*scope.tenant, scope.name);
      throw;
    }
    scopes.open.push_back(std::move(scope));
  });
}

int sluice_client_end() {
  return status_of([] {
    if (scopes.open.empty()) sluice::fail("this thread is not a client");
    Scope& scope = scopes.open.back();
    scope.binding.leave();
    spare_tenants().give_back(*scope.tenant, scope.name);
    scopes.open.pop_back();
  });
}

void* sluice_client_stream() {
  CUstream stream = nullptr;
  if (Tenant* tenant = this_thread_state.tenant) {
    attempt([&](Process& process) { stream = process.own_stream(*tenant); });
  }
  return stream;
}

void sluice_declare_cost(double flops, double bytes) { declare_next_operation({flops, bytes}); }

double sluice_slice_seconds(void* given) {
  CUstream stream = destination(given ? static_cast<CUstream>(given) : CU_STREAM_LEGACY);
  const Client* client = client_of(stream);
  return client ? seconds(client->slice_length(stream)) : 0;
}

double sluice_shortest_slice_seconds() {
  const Client* client = client_of(destination(CU_STREAM_LEGACY));
  return client ? seconds(client->settings().shortest_slice()) : 0;
}

int sluice_slices_may_round() {
  const Client* client = client_of(destination(CU_STREAM_LEGACY));
  return client && client->settings().slicing == Slicing::kAlways;
}

const char* sluice_last_error() { return last_error.c_str(); }
