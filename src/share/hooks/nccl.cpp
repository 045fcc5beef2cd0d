// NCCL. Collectives are recorded but never gated or held: other ranks may be waiting inside them.

#include <nccl.h>

#include "share/hooks/hook.h"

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

constexpr auto collective = [](auto next, auto... args) {
  const std::tuple all(args...);
  const Cost cost{.bytes = static_cast<double>(std::get<size_t>(all)) *
                           element_size(std::get<ncclDataType_t>(all))};
  if (group_depth > 0) group_cost += cost;
  const LibraryCall call({next.name, Kind::kCollective, cost});
  return next(args...);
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

// Headers before 2.28 lack the functions of these types.
using Exchange = ncclResult_t(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t);
using Rooted = decltype(ncclBroadcast);

}  // namespace

SLUICE_HOOK(ncclAllReduce, collective);
SLUICE_HOOK(ncclAllGather, collective);
SLUICE_HOOK(ncclReduceScatter, collective);
SLUICE_HOOK(ncclReduce, collective);
SLUICE_HOOK(ncclBroadcast, collective);
SLUICE_HOOK(ncclBcast, collective);
SLUICE_HOOK_AS(ncclAlltoAll, Exchange, collective);
SLUICE_HOOK_AS(ncclGather, Rooted, collective);
SLUICE_HOOK_AS(ncclScatter, Rooted, collective);
SLUICE_HOOK(ncclSend, collective);
SLUICE_HOOK(ncclRecv, collective);
SLUICE_HOOK(ncclGroupStart, start_group);
SLUICE_HOOK(ncclGroupEnd, end_group);

}  // namespace sluice::share
