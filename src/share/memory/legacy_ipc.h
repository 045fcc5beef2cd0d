#pragma once

#include "share/memory/allocator.h"
#include "support/files.h"

namespace sluice::share {

// cuIpcGetMemHandle and its relatives for the allocator's memory, which the driver's own refuse. A
// handle names a socket, on which its maker gives out the memory's descriptors for the right token.
// So the process that opens one must run under Sluice too, as the maker's children do.
class LegacyIpc {
 public:
  LegacyIpc(Environment& environment, MovableMemory& movable, Allocator& allocator)
      : environment_(environment), movable_(movable), allocator_(allocator) {}

  // These give nothing for memory or a handle that isn't ours. Shared memory must be resident, and
  // never moves again.
  std::optional<CUresult> share(CUipcMemHandle& handle, CUdeviceptr address);
  std::optional<CUresult> open(CUdeviceptr& pointer, const CUipcMemHandle& handle);
  std::optional<CUresult> close(CUdeviceptr pointer);
  // Before the memory is freed.
  void withdraw(CUdeviceptr start);

 private:
  struct Opened {
    uint64_t token;
    size_t bytes;
    int references = 1;
  };

  bool listen();
  void answer(const Descriptor& peer);
  CUresult receive(const Descriptor& maker, CUdeviceptr start, size_t bytes, size_t& mapped);

  Environment& environment_;
  const Driver& driver_ = environment_.driver;
  MovableMemory& movable_;
  Allocator& allocator_;
  const uint64_t socket_name_ = random_id();
  std::mutex sharing_, opening_;
  std::map<CUdeviceptr, uint64_t> tokens_;
  std::map<CUdeviceptr, Opened> opened_;
  Descriptor socket_;
  std::unique_ptr<Timer> server_;
};

}  // namespace sluice::share
