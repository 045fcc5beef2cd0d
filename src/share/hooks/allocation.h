#pragma once

#include "share/hooks/hook.h"

// What the hooks of all kinds of allocation have in common.
namespace sluice::share {

inline void update_ledger(auto change, auto... args) {
  attempt([&](Process& process) { std::invoke(change, process.memory.ledger, args...); });
}

inline CUresult charge(Client* client, size_t bytes, const Ledger::Allocate& allocate,
                       CUmemoryPool pool = nullptr, CUstream stream = nullptr) {
  Allocation unused{};
  return client ? memory()->ledger.charge({*client, bytes, pool, stream}, allocate)
                : allocate(unused, bytes);
}

// NCCL gives its buffers to network cards in ways that we can't see.
inline bool is_to_be_movable(const Client* client, const void* caller) {
  return client && client->settings.is_swappable() &&
         !file_holding(caller).value_or("").starts_with("libnccl");
}

}  // namespace sluice::share
