// The interface of Orion-style interposers, for programs written against one.
// Client 0 is high priority and the others are best-effort. Errors give -1 and are logged.

#include <cstdlib>

#include "share/api/status.h"
#include "share/api/thread_client.h"
#include "share/hooks/hook.h"
#include "sluice/share.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr int kMostOrionClients = 128;

class OrionClients {
 public:
  void start(int count) {
    if (count < 1 || count > kMostOrionClients) {
      fail("the number of clients is 1 to {}, not {}", kMostOrionClients, count);
    }
    const std::lock_guard lock(mutex_);
    if (count_ > 0) fail("the scheduler has already started");
    require_process();
    count_ = count;
    for (const auto& [index, tenant] : tenants_) schedule(*tenant, index < count);
  }

  void stop() {
    const std::lock_guard lock(mutex_);
    count_ = 0;
    for (const auto& [index, tenant] : tenants_) schedule(*tenant, false);
  }

  // A thread may take its index before the start.
  Tenant& tenant(int index) {
    const std::lock_guard lock(mutex_);
    const int limit = count_ > 0 ? count_ : kMostOrionClients;
    if (index >= limit) fail("client {} is out of range: there are {}", index, limit);
    if (const auto found = tenants_.find(index); found != tenants_.end()) return *found->second;
    Tenant& made = require_process().add_thread_tenant(
        index == 0 ? kHighestPriority : kLowestPriority, fmt::format("client {}", index));
    schedule(made, count_ > 0);
    return *(tenants_[index] = &made);
  }

 private:
  static void schedule(Tenant& tenant, bool scheduled) {
    tenant.is_scheduled = scheduled;
    attempt([&](Process& process) {
      scheduled ? process.resume(tenant) : process.release(tenant, 0ns);
    });
  }

  std::mutex mutex_;
  int count_ = 0;
  std::map<int, Tenant*> tenants_;
};

thread_local constinit int orion_index = -1;
thread_local constinit Binding orion_binding;

int logged_status(const char* function, const std::function<void()>& body) {
  const int status = status_of(body);
  if (status != 0) log::error("{}: {}", function, sluice_last_error());
  return status;
}

[[gnu::constructor]] void apply_orion_log_level() {
  const char* setting = std::getenv("ORION_LOG_LEVEL");
  if (!setting) return;
  constexpr log::Level kLevels[] = {log::Level::kError, log::Level::kWarn, log::Level::kInfo,
                                    log::Level::kDebug};
  log::set_level(kLevels[std::clamp(std::atoi(setting), 1, 4) - 1]);
  log::info("loaded; {} functions are intercepted", hooked_symbols().size());
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int orion_start_scheduler(int clients) {
  return logged_status(__func__, [&] {
    require_preloading();
    immortal<OrionClients>().start(clients);
  });
}

void orion_stop_scheduler() { immortal<OrionClients>().stop(); }

int orion_set_client_idx(int index) {
  return logged_status(__func__, [&] {
    Tenant* tenant = index >= 0 ? &immortal<OrionClients>().tenant(index) : nullptr;
    if (std::exchange(orion_index, -1) >= 0) orion_binding.leave();
    if (tenant) orion_binding.enter(*tenant);
    orion_index = index;
  });
}

int orion_get_client_idx() { return orion_index; }
}
#pragma GCC visibility pop

}  // namespace sluice::share
