#pragma once

#include "share/hooks/lifetime.h"

namespace sluice::share {

// The calling thread works for a tenant, on its stream, from enter() until leave().
class Binding {
 public:
  void enter(Tenant& tenant);
  void leave();

 private:
  ThreadState::Binding before_;
  void* torch_guard_ = nullptr;
};

}  // namespace sluice::share
