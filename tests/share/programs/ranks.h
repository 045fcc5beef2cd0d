#pragma once

#include <nccl.h>

#include <array>
#include <sstream>

// Of this process, in the fake NCCL.
extern "C" long fake_spinning_collectives();
extern "C" long fake_finished_collectives();

// The actor's communicators. Commands name them by the order in which they were made.
namespace ranks {

inline std::array<ncclComm_t, 8> communicators{};
inline size_t made = 0;

// FILE RANKS RANK
inline long join(std::istringstream& words) {
  ncclUniqueId id{};
  int ranks = 0, rank = 0;
  words >> id.internal >> ranks >> rank;
  return ncclCommInitRank(&communicators.at(made++), ranks, id, rank);
}

// A rank on each of two devices.
inline long join_all(std::istringstream&) {
  made += 2;
  return ncclCommInitAll(&communicators.at(made - 2), 2, nullptr);
}

// COLOR KEY, of the first.
inline long split(std::istringstream& words) {
  int color = 0, key = 0;
  words >> color >> key;
  return ncclCommSplit(communicators[0], color, key, &communicators.at(made++), nullptr);
}

inline long abort(std::istringstream&) { return ncclCommAbort(communicators[0]); }

inline long all_reduce(size_t index, cudaStream_t stream) {
  return ncclAllReduce(nullptr, nullptr, 256, ncclFloat, ncclSum, communicators.at(index), stream);
}

inline long broadcast(size_t index, cudaStream_t stream) {
  return ncclBroadcast(nullptr, nullptr, 256, ncclFloat, 0, communicators.at(index), stream);
}

}  // namespace ranks
