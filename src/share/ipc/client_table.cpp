#include "share/ipc/client_table.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "share/ipc/state_folder.h"
#include "support/error.h"

namespace sluice::share {

struct ClientTable::Layout {
  std::atomic<uint32_t> used;  // Only a hint to keep scans short; each heartbeat repairs it.
  Slot slots[kPlaces];
};

namespace {

// A slot's owner locks one byte of the file, and the kernel unlocks it when the owner ends.
struct flock place_lock(size_t index) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = off_t(index), .l_len = 1};
}

bool is_taken(const Descriptor& file, size_t index) {
  auto lock = place_lock(index);
  return fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

size_t take_place(const Descriptor& file, size_t places) {
  for (size_t index = 0; index < places; ++index) {
    if (auto lock = place_lock(index); fcntl(file.get(), F_OFD_SETLK, &lock) == 0) return index;
  }
  fail("all {} places on the GPU are taken", places);
}

Descriptor open_to_read(const std::filesystem::path& file) {
  return Descriptor(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
}

// A busy client may itself be waiting for a gated one, in a collective or a module load.
bool may_await_others(const Slot& slot, Nanos time) {
  const Nanos blocked_since = sane(slot.blocked_since);
  if (blocked_since > 0ns && time - blocked_since > timing::kBlockedAfter) return true;
  const Nanos overdue = time - sane(slot.due);
  return overdue > timing::kStallAfter && overdue % timing::kStallAfter < timing::kStallOpening;
}

ClientState state_of(const Slot& slot, Nanos time) {
  return {.client = slot.client,
          .domain = slot.domain,
          .priority = slot.priority,
          .busy = slot.busy && !may_await_others(slot, time),
          .backlogged = slot.backlogged != 0,
          .exempt = slot.exempt != 0,
          .overlap_level = slot.overlap_level,
          .bound = slot.bound,
          .served = sane(slot.served),
          .throttled = slot.throttled_until.load() > time &&
                       sane(slot.throttled_until) - time <= timing::kDutyPeriod};
}

}  // namespace

bool is_live(const Slot& slot, Nanos time, Nanos max_age) {
  const Nanos age = time - std::max(slot.heartbeat.load(), 0ns);
  return slot.client != 0 && age < max_age && age > -timing::kClockSkew;
}

ClientTable::ClientTable() : mapping_(sizeof(Layout)), own_(layout().slots) {
  own().gate = kAdmitAll;
}

void ClientTable::join(const std::filesystem::path& path, int priority) {
  const Descriptor file = open_state_file(path);
  // Reserved now, since touching an unbacked page on a full disk would be a fault.
  errno = posix_fallocate(file.get(), 0, sizeof(Layout));
  if (errno) fail_with_errno<InputError>("can't make room in the state folder");
  const size_t index = take_place(file, priority == kHighestPriority ? kPlaces : kCommonPlaces);

  Mapping joined(sizeof(Layout), file.get());
  Slot& slot = static_cast<Layout*>(joined.data())->slots[index];
  slot.client = 0;
  // Word by word and atomically, as others are reading. The gate is theirs to write.
  auto* words = reinterpret_cast<std::atomic<uint64_t>*>(&slot);
  for (size_t i = 1; i < sizeof(Slot) / sizeof(uint64_t); ++i) words[i] = 0;
  slot.gate = kAdmitAll;

  struct stat status{};
  fstat(file.get(), &status);
  inode_ = status.st_ino;
  own_ = &layout().slots[index];
  mapping_.replace(std::move(joined));
}

void ClientTable::leave(Nanos time) {
  own().client = 0;
  own().gate = kAdmitAll;
  move_gates(time);
  mapping_.replace(Mapping(sizeof(Layout)));
  own().gate = kAdmitAll;
}

bool ClientTable::is_current(const std::filesystem::path& file) const {
  struct stat status{};
  return !mapping_.is_blank() && stat(file.c_str(), &status) == 0 && status.st_ino == inode_ &&
         status.st_size >= off_t{sizeof(Layout)};
}

std::span<Slot> ClientTable::slots() const {
  return {layout().slots, std::min<size_t>(layout().used, kPlaces)};
}

bool ClientTable::beat(Nanos last, Nanos time) {
  const auto needed = static_cast<uint32_t>(own_.load() - layout().slots + 1);
  if (layout().used < needed) layout().used = needed;
  return own().heartbeat.compare_exchange_strong(last, time);
}

void ClientTable::move_gates(Nanos time) const {
  // A word that we store may rest on a state that has just changed, and may replace the word that
  // its owner stored. So look again after storing.
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds && write_gates(time); ++round) {
  }
}

bool ClientTable::write_gates(Nanos time) const {
  const std::span<Slot> all = slots();
  ClientState busy[kPlaces];
  size_t busy_count = 0;
  for (const Slot& slot : all) {
    if (slot.busy && is_live(slot, time)) busy[busy_count++] = state_of(slot, time);
  }

  bool changed = false;
  for (Slot& slot : all) {
    // The work that a dead or stopped client left in its queues must be able to drain.
    const Mask mask =
        is_live(slot, time) ? admit(state_of(slot, time), {busy, busy_count}) : kAdmitAll;
    if (slot.gate == mask) continue;
    slot.gate = mask;
    changed = true;
  }
  return changed;
}

void ClientTable::read(const std::filesystem::path& path,
                       const std::function<void(const Slot&)>& visit) {
  const Descriptor file = open_to_read(path);
  for (size_t index = 0; index < kPlaces; ++index) {
    const auto offset = static_cast<off_t>(offsetof(Layout, slots) + index * sizeof(Slot));
    if (Slot slot; is_taken(file, index) &&
                   pread(file.get(), &slot, sizeof slot, offset) == sizeof slot && slot.client) {
      visit(slot);
    }
  }
}

void ClientTable::send(const std::filesystem::path& path, uint64_t client, Slot::Command command) {
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC | O_NONBLOCK));
  if (!file) fail_with_errno<InputError>(fmt::format("can't open {}", path.string()));
  for (size_t index = 0; index < kPlaces; ++index) {
    const auto offset = static_cast<off_t>(offsetof(Layout, slots) + index * sizeof(Slot));
    uint64_t owner = 0;
    const bool is_theirs =
        pread(file.get(), &owner, sizeof owner, offset + off_t{offsetof(Slot, client)}) > 0 &&
        owner == client;
    if (is_theirs && pwrite(file.get(), &command, 1, offset + off_t{offsetof(Slot, command)}) != 1)
      fail_with_errno(fmt::format("can't write to {}", path.string()));
  }
}

bool ClientTable::is_owned(const Slot& slot, const std::filesystem::path& file) const {
  return is_taken(open_to_read(file), &slot - layout().slots);
}

}  // namespace sluice::share
