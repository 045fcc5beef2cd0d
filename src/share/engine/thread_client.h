#pragma once

#include "share/engine/process.h"

namespace sluice::share {

// A new client for threads of this process, with the process's other settings.
Tenant& make_thread_tenant(int priority, const std::string& name);

// The calling thread works for a tenant, on its stream, from enter() until leave().
class Binding {
 public:
  void enter(Tenant& tenant);
  void leave();

 private:
  ThreadState before_;
  void* torch_guard_ = nullptr;
};

}  // namespace sluice::share
