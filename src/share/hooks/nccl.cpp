// NCCL. A collective is recorded, and never held by itself, since other ranks may be waiting inside
// it. The ranks on a node meet in front of it.

#include <nccl.h>

#include "share/hooks/hook.h"
#include "share/runtime/rendezvous.h"
#include "support/log.h"

namespace sluice::share {
namespace {

// A group's calls launch nothing until its outermost end.
thread_local constinit int group_depth = 0;
thread_local constinit Cost group_cost{};

double element_size(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16: return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    default: return 1;
  }
}

Rendezvous& rendezvous(Process& process) {
  static auto* const instance = new Rendezvous(process);
  return *instance;
}

// A rank's place among its peers, from before its communicator is made. One that is never held
// takes none, so a server's collectives wait for nothing of ours.
class NewRank {
 public:
  NewRank(uint64_t communicator, Client* client) : client_(client) {
    if (!client || client->settings.priority == kHighestPriority) return;
    try {
      table_ = std::make_unique<RankTable>(communicator);
    } catch (const std::exception& error) {
      log::warn("{}; collectives won't wait for this rank", error.what());
    }
  }

  ncclResult_t become(const ncclComm_t* made, ncclResult_t result) {
    if (!table_ || (result != ncclSuccess && result != ncclInProgress) || !*made) return result;
    if (result == ncclSuccess && group_depth == 0) table_->delete_file();
    attempt([&](Process& process) { rendezvous(process).add(*made, std::move(table_), *client_); });
    return result;
  }

 private:
  Client* client_;
  std::unique_ptr<RankTable> table_;
};

NewRank new_rank(const ncclUniqueId* id, int ranks) {
  if (!id || ranks < 2) return {0, nullptr};
  return {std::hash<std::string_view>()({id->internal, sizeof id->internal}), own_client()};
}

constexpr auto init_rank = [](auto next, ncclComm_t* made, int ranks, ncclUniqueId id,
                              auto... rest) {
  NewRank rank = new_rank(&id, ranks);
  return rank.become(made, next(made, ranks, id, rest...));
};

constexpr auto init_rank_scalable = [](auto next, ncclComm_t* made, int ranks, int index, int count,
                                       ncclUniqueId* ids, ncclConfig_t* config) {
  NewRank rank = new_rank(count > 0 ? ids : nullptr, ranks);
  return rank.become(made, next(made, ranks, index, count, ids, config));
};

constexpr auto init_all = [](auto next, ncclComm_t* made, int ranks, const int* devices) {
  const ncclResult_t result = next(made, ranks, devices);
  if (result != ncclSuccess || ranks < 2) return result;
  std::vector<NewRank> all;
  all.reserve(ranks);
  const uint64_t id = random_id();
  for (int i = 0; i < ranks; ++i) all.emplace_back(id, own_client(devices ? devices[i] : i));
  for (NewRank& rank : all) rank.become(made++, result);
  return result;
};

constexpr auto split_communicator = [](auto next, ncclComm_t parent, int color, int key,
                                       ncclComm_t* made, ncclConfig_t* config) {
  const auto [id, client] =
      attempt([&](Process& process) { return rendezvous(process).split(parent, color); });
  NewRank rank(id, color == NCCL_SPLIT_NOCOLOR ? nullptr : client);
  return rank.become(made, next(parent, color, key, made, config));
};

void remove_rank(ncclComm_t communicator) {
  attempt([&](Process& process) { rendezvous(process).remove(communicator); });
}

// The one waits for the collectives that are queued, and the other ends them.
constexpr auto destroy_communicator = [](auto next, ncclComm_t communicator) {
  const ncclResult_t result = next(communicator);
  remove_rank(communicator);
  return result;
};

constexpr auto abort_communicator = [](auto next, ncclComm_t communicator) {
  remove_rank(communicator);
  return next(communicator);
};

constexpr auto communicate = [](auto next, auto... args) {
  const std::tuple all(args...);
  const Cost cost{.bytes = static_cast<double>(std::get<size_t>(all)) *
                           element_size(std::get<ncclDataType_t>(all))};
  if (group_depth > 0) group_cost += cost;
  const LibraryCall call({next.name, Kind::kCollective, cost});
  return next(args...);
};

// What all ranks call, and in one order. All ranks capture it or none, and then they don't meet.
constexpr auto collective = [](auto next, auto... args) {
  const std::tuple all(args...);
  attempt([&](Process& process) {
    if (this_thread.library_call) return;
    if (StreamQueue* queue = process.route(next.named(std::get<cudaStream_t>(all))))
      rendezvous(process).meet(std::get<ncclComm_t>(all), *queue);
  });
  return communicate(next, args...);
};

constexpr auto start_group = [](auto next) {
  ++group_depth;
  return next();
};

constexpr auto end_group = [](auto next) {
  group_depth = std::max(group_depth - 1, 0);
  const LibraryCall call({next.name, Kind::kCollective, group_cost});
  if (group_depth == 0) group_cost = {};
  return next();
};

// A network card may then read and write the buffer at any time.
constexpr auto register_buffer = [](auto next, ncclComm_t communicator, void* buffer, size_t bytes,
                                    auto... rest) {
  const CUresult failure = while_resident([&] {
    if (Memory* own = memory()) own->movable.fix(reinterpret_cast<CUdeviceptr>(buffer), bytes);
    return CUDA_SUCCESS;
  });
  return failure ? ncclUnhandledCudaError : next(communicator, buffer, bytes, rest...);
};

// Older headers lack the functions of these types.
using Exchange = ncclResult_t(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t);
using Register = ncclResult_t(ncclComm_t, void*, size_t, void**);
using RegisterWindow = ncclResult_t(ncclComm_t, void*, size_t, void**, int);
using Rooted = decltype(ncclBroadcast);
using ScalableInit = ncclResult_t(ncclComm_t*, int, int, int, ncclUniqueId*, ncclConfig_t*);

}  // namespace

SLUICE_HOOK(ncclCommInitRank, init_rank);
SLUICE_HOOK(ncclCommInitRankConfig, init_rank);
SLUICE_HOOK_AS(ncclCommInitRankScalable, ScalableInit, init_rank_scalable);
SLUICE_HOOK(ncclCommInitAll, init_all);
SLUICE_HOOK(ncclCommSplit, split_communicator);
SLUICE_HOOK(ncclCommDestroy, destroy_communicator);
SLUICE_HOOK(ncclCommAbort, abort_communicator);
SLUICE_HOOK_AS(ncclCommRegister, Register, register_buffer);
SLUICE_HOOK_AS(ncclCommWindowRegister, RegisterWindow, register_buffer);
SLUICE_HOOK(ncclAllReduce, collective);
SLUICE_HOOK(ncclAllGather, collective);
SLUICE_HOOK(ncclReduceScatter, collective);
SLUICE_HOOK(ncclReduce, collective);
SLUICE_HOOK(ncclBroadcast, collective);
SLUICE_HOOK(ncclBcast, collective);
SLUICE_HOOK_AS(ncclAlltoAll, Exchange, collective);
SLUICE_HOOK_AS(ncclGather, Rooted, collective);
SLUICE_HOOK_AS(ncclScatter, Rooted, collective);
SLUICE_HOOK(ncclSend, communicate);
SLUICE_HOOK(ncclRecv, communicate);
SLUICE_HOOK(ncclGroupStart, start_group);
SLUICE_HOOK(ncclGroupEnd, end_group);

}  // namespace sluice::share
