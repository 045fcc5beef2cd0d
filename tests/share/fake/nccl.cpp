// Just enough of NCCL for collectives whose kernels spin until every rank has started them. A
// unique id is the path of a file, in which the ranks count.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "../programs/ranks.h"
#include "fake.h"

struct ncclComm {
  std::string file;
  int ranks, rank;
  std::atomic<long>* started;  // By each rank. Making the communicator counts as one.
  long issued = 1;
  int splits = 0;
  std::atomic<bool> is_aborted = false;

  bool have_all_started(long collective) const {
    for (int other = 0; other < ranks; ++other) {
      if (started[other] < collective) return false;
    }
    return true;
  }
};

namespace {

std::atomic<long> spinning_collectives = 0, finished_collectives = 0;
thread_local int open_groups = 0;
thread_local std::vector<std::function<void()>> grouped;

ncclComm_t make_rank(const std::string& path, int ranks, int rank) {
  constexpr size_t kSize = 4096;
  const int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  if (ftruncate(file, kSize) != 0) std::abort();
  auto* started = static_cast<std::atomic<long>*>(
      mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
  started[rank] = 1;
  return new ncclComm{path, ranks, rank, started};
}

ncclResult_t await_ranks(ncclComm_t communicator) {
  while (!communicator->have_all_started(1)) usleep(100);
  return ncclSuccess;
}

void start_collective(const FakeKernelArguments& kernel) {
  auto& communicator = *reinterpret_cast<ncclComm_t>(kernel.payload[0]);
  ++communicator.started[communicator.rank];
  ++spinning_collectives;
}

void launch_collective(ncclComm_t communicator, CUstream stream, bool waits) {
  if (!communicator) return fake::launch("collective", 4, 1, stream, {.microseconds = 100});
  const long collective = ++communicator->issued;
  fake::launch("collective", 4, 1, stream,
               {100, start_collective, {reinterpret_cast<long>(communicator)}});
  const auto finish = [] { --spinning_collectives, ++finished_collectives; };
  const auto may_finish = [=] {
    return !waits || communicator->is_aborted || communicator->have_all_started(collective);
  };
  fake_enqueue(stream, {.action = finish, .is_ready = may_finish});
}

ncclResult_t issue_collective(ncclComm_t communicator, CUstream stream, bool waits) {
  ncclGroupStart();
  grouped.emplace_back([=] { launch_collective(communicator, stream, waits); });
  return ncclGroupEnd();
}

}  // namespace

long fake_spinning_collectives() { return spinning_collectives; }
long fake_finished_collectives() { return finished_collectives; }

ncclResult_t ncclCommInitRank(ncclComm_t* made, int ranks, ncclUniqueId id, int rank) {
  return await_ranks(*made = make_rank(id.internal, ranks, rank));
}

ncclResult_t ncclCommInitAll(ncclComm_t* made, int ranks, const int*) {
  const std::string path = "/proc/self/fd/" + std::to_string(memfd_create("ranks", 0));
  for (int rank = 0; rank < ranks; ++rank) made[rank] = make_rank(path, ranks, rank);
  return ncclSuccess;
}

// Into pairs, in which the key is the rank.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* made, ncclConfig_t*) {
  const std::string suffix = "." + std::to_string(++parent->splits) + "." + std::to_string(color);
  *made = color == NCCL_SPLIT_NOCOLOR ? nullptr : make_rank(parent->file + suffix, 2, key);
  return *made ? await_ranks(*made) : ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
  return communicator->is_aborted = true, ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ++open_groups, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (--open_groups > 0) return ncclSuccess;
  for (const auto& launch : std::exchange(grouped, {})) launch();
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t,
                           ncclComm_t communicator, cudaStream_t stream) {
  return issue_collective(communicator, stream, true);
}

// The root's data fits in a buffer, so it waits for nobody.
ncclResult_t ncclBroadcast(const void*, void*, size_t, ncclDataType_t, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
  return issue_collective(communicator, stream, communicator->rank != root);
}
