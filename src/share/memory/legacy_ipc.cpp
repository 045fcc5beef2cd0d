#include "share/memory/legacy_ipc.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace sluice::share {
namespace {

constexpr uint64_t kMark = 0x3176656369756c73;  // "sluicev1"

struct SharedRange {
  uint64_t mark, socket_name, token, bytes;
  std::array<uint64_t, 4> unused{};
};

// In the abstract namespace, which needs no file.
sockaddr_un socket_address(uint64_t name) {
  sockaddr_un address{AF_UNIX};
  fmt::format_to(address.sun_path + 1, "sluice-{:016x}", name);
  return address;
}

Descriptor new_socket() { return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

// The other side may be stopped.
void limit_waits(const Descriptor& socket) {
  const timeval limit{timing::kSwapPatience / 1s};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket.get(), SOL_SOCKET, option, &limit, sizeof limit);
}

// A chunk's size, with its descriptor.
struct ChunkMessage {
  ChunkMessage() = default;
  ChunkMessage(const ChunkMessage&) = delete;

  uint64_t bytes = 0;
  iovec body{&bytes, sizeof bytes};
  struct {
    size_t length = CMSG_LEN(sizeof(int));
    int level = SOL_SOCKET, type = SCM_RIGHTS;
    int descriptor = -1, padding = 0;
  } control;
  msghdr header{
      .msg_iov = &body, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
};

}  // namespace

std::optional<CUresult> LegacyIpc::share(CUipcMemHandle& handle, CUdeviceptr address) {
  const auto range = allocator_.find(address);
  if (!range) return std::nullopt;
  const std::lock_guard lock(sharing_);
  if (!server_ && !listen()) return CUDA_ERROR_OPERATING_SYSTEM;
  movable_.fix(range->start, range->reserved);
  const uint64_t token = tokens_.try_emplace(range->start, random_id()).first->second;
  handle = std::bit_cast<CUipcMemHandle>(SharedRange{kMark, socket_name_, token, range->reserved});
  return CUDA_SUCCESS;
}

void LegacyIpc::withdraw(CUdeviceptr start) {
  const std::lock_guard lock(sharing_);
  tokens_.erase(start);
}

bool LegacyIpc::listen() {
  socket_ = new_socket();
  const sockaddr_un address = socket_address(socket_name_);
  if (bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ||
      ::listen(socket_.get(), SOMAXCONN))
    return false;
  server_ = environment_.clock.repeat("sluice-ipc", [this] {
    pollfd caller{socket_.get(), POLLIN};
    if (poll(&caller, 1, timing::kMemorySurvey / 1ms) <= 0) return 0ns;
    if (caller.revents & POLLNVAL) return Clock::kNever;
    const Descriptor peer(accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (peer) answer(peer);
    return peer ? 0ns : timing::kMemorySurvey;
  });
  return true;
}

void LegacyIpc::answer(const Descriptor& peer) {
  limit_waits(peer);
  uint64_t token = 0;
  if (recv(peer.get(), &token, sizeof token, 0) != sizeof token) return;
  const std::lock_guard lock(sharing_);
  const auto shared =
      std::ranges::find_if(tokens_, [&](const auto& one) { return one.second == token; });
  const auto range = shared == tokens_.end() ? std::nullopt : allocator_.find(shared->first);
  if (!range) return;

  const DriverScope scope(driver_, range->context);
  for (const auto& [physical, bytes] : movable_.fix(range->start, range->reserved)) {
    ChunkMessage message;
    message.bytes = bytes;
    if (driver_.cuMemExportToShareableHandle(&message.control.descriptor, physical,
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0))
      return;
    const Descriptor chunk(message.control.descriptor);
    if (sendmsg(peer.get(), &message.header, MSG_NOSIGNAL) < 0) return;
  }
}

std::optional<CUresult> LegacyIpc::open(CUdeviceptr& pointer, const CUipcMemHandle& handle) {
  const auto shared = std::bit_cast<SharedRange>(handle);
  if (shared.mark != kMark) return std::nullopt;
  if (shared.socket_name == socket_name_)
    return CUDA_ERROR_INVALID_CONTEXT;  // As the driver has it.
  const std::lock_guard lock(opening_);
  for (auto& [start, opened] : opened_) {
    if (opened.token == shared.token) return ++opened.references, pointer = start, CUDA_SUCCESS;
  }

  const Descriptor maker = new_socket();
  limit_waits(maker);
  const sockaddr_un address = socket_address(shared.socket_name);
  if (connect(maker.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ||
      send(maker.get(), &shared.token, sizeof shared.token, MSG_NOSIGNAL) < 0) {
    return CUDA_ERROR_INVALID_HANDLE;
  }
  CUdeviceptr start = 0;
  if (const CUresult failure = driver_.cuMemAddressReserve(&start, shared.bytes, 0, 0, 0))
    return failure;
  size_t mapped = 0;
  if (const CUresult failure = receive(maker, start, shared.bytes, mapped)) {
    if (mapped > 0) driver_.cuMemUnmap(start, mapped);
    driver_.cuMemAddressFree(start, shared.bytes);
    return failure;
  }
  opened_[pointer = start] = {shared.token, shared.bytes};
  return CUDA_SUCCESS;
}

CUresult LegacyIpc::receive(const Descriptor& maker, CUdeviceptr start, size_t bytes,
                            size_t& mapped) {
  while (mapped < bytes) {
    ChunkMessage message;
    const bool has_come =
        TEMP_FAILURE_RETRY(recvmsg(maker.get(), &message.header, MSG_CMSG_CLOEXEC)) > 0;
    const Descriptor chunk(message.control.descriptor);
    if (!has_come || !chunk) return CUDA_ERROR_INVALID_HANDLE;
    MemoryHandle physical = 0;
    CUresult result = driver_.cuMemImportFromShareableHandle(
        &physical, reinterpret_cast<void*>(intptr_t{chunk.get()}),
        CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    if (result) return result;
    result = driver_.cuMemMap(start + mapped, message.bytes, 0, physical, 0);
    driver_.cuMemRelease(physical);
    if (result) return result;
    mapped += message.bytes;
  }
  CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  if (const CUresult failure = driver_.cuCtxGetDevice(&access.location.id)) return failure;
  return driver_.cuMemSetAccess(start, bytes, &access, 1);
}

std::optional<CUresult> LegacyIpc::close(CUdeviceptr pointer) {
  const std::lock_guard lock(opening_);
  const auto found = opened_.find(pointer);
  if (found == opened_.end()) return std::nullopt;
  if (--found->second.references > 0) return CUDA_SUCCESS;
  const size_t bytes = opened_.extract(found).mapped().bytes;
  driver_.cuCtxSynchronize();
  const CUresult result = driver_.cuMemUnmap(pointer, bytes);
  return result ? result : driver_.cuMemAddressFree(pointer, bytes);
}

}  // namespace sluice::share
