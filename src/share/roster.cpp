#include "share/roster.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>

#include "share/state_folder.h"
#include "support/error.h"

namespace sluice::share {

struct Roster::Layout {
  std::atomic<uint32_t> used;  // Only a hint to keep scans short; each heartbeat repairs it.
  Slot slots[kCapacity];
};

namespace {

constexpr Nanos kStallAfter = 50ms;
constexpr Nanos kStallOpening = 20ms;  // Of each kStallAfter.
constexpr Nanos kBlockedAfter = 2ms;
constexpr Nanos kDormantAfter = 2s;

std::string roster_suffix() { return fmt::format(".roster{}", kStateVersion); }

struct flock byte_lock(size_t index) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = off_t(index), .l_len = 1};
}

// Clamped, so that arithmetic on a damaged value can't overflow.
Nanos sane(const std::atomic<Nanos>& field) {
  return std::clamp(field.load(), 0ns, Nanos::max() / 2);
}

// A busy client may itself be waiting for a gated one, in a collective or a module load.
bool may_await_others(const Slot& slot, Nanos time) {
  const Nanos blocked_since = sane(slot.blocked_since);
  if (blocked_since > 0ns && time - blocked_since > kBlockedAfter) return true;
  const Nanos overdue = time - sane(slot.due);
  return overdue > kStallAfter && overdue % kStallAfter < kStallOpening;
}

Standing standing_of(const Slot& slot, Nanos time) {
  return {.client = slot.client,
          .domain = slot.domain,
          .priority = slot.priority,
          .busy = slot.busy && !may_await_others(slot, time),
          .backlogged = slot.backlogged != 0,
          .exempt = slot.exempt != 0,
          .latitude = slot.latitude,
          .bound = slot.bound,
          .served = sane(slot.served)};
}

}  // namespace

std::filesystem::path Roster::path_of(const std::filesystem::path& folder, std::string_view gpu) {
  return folder / (std::string(gpu) + roster_suffix());
}

std::vector<std::string> Roster::gpus_in(const std::filesystem::path& folder) {
  std::vector<std::string> gpus;
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    if (file.path().extension() == roster_suffix()) gpus.push_back(file.path().stem());
  }
  std::sort(gpus.begin(), gpus.end());
  return gpus;
}

void Roster::check_folder(const std::filesystem::path& folder) {
  const std::vector<std::string> gpus = gpus_in(folder);
  for (const std::string& gpu : gpus) const Roster opened(path_of(folder, gpu));
  if (gpus.empty() && space(folder).available < sizeof(Layout)) {
    fail("can't use the state folder {}: it has no room left", folder.string());
  }
}

Roster::Roster(const std::filesystem::path& path)
    : lock_(open_state_file(path)), layout_(map(open_state_file(path))) {}

Roster::Roster() : layout_(map(Descriptor(memfd_create("sluice", MFD_CLOEXEC)))) {}

Roster::Layout* Roster::map(Descriptor file) {
  return reinterpret_cast<Layout*>(mappings_.emplace_back(std::move(file), sizeof(Layout)).data());
}

Slot& Roster::own_slot_elsewhere() {
  Descriptor file(fcntl(mappings_.front().file().get(), F_DUPFD_CLOEXEC, 0));
  return map(std::move(file))->slots[own_ - layout_->slots];
}

Slot& Roster::claim() {
  for (size_t index = 0; index < kCapacity; ++index) {
    auto lock = byte_lock(index);
    if (lock_ && fcntl(lock_.get(), F_OFD_SETLK, &lock) != 0) continue;
    own_ = &layout_->slots[index];
    own_->client = 0;
    // Word by word and atomically, as others are reading. The gate is theirs to write.
    auto* words = reinterpret_cast<std::atomic<uint64_t>*>(own_);
    for (size_t i = 1; i < sizeof(Slot) / sizeof(uint64_t); ++i) words[i] = 0;
    own_->gate = kAdmitAll;
    return *own_;
  }
  fail<Error>("all {} places on this GPU are taken", kCapacity);
}

std::span<Slot> Roster::slots() const {
  return {layout_->slots, std::min<size_t>(layout_->used, kCapacity)};
}

bool Roster::is_owned(const Slot& slot) const {
  if (&slot == own_) return true;
  auto lock = byte_lock(&slot - layout_->slots);
  return fcntl(lock_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

bool Roster::is_live(const Slot& slot, Nanos time) {
  const Nanos age = time - sane(slot.heartbeat);
  return slot.client != 0 && age < kStaleAfter && age > -1s;
}

bool Roster::is_dormant(const Slot& slot, Nanos time) const {
  const Nanos from = sane(slot.due) + kDormantAfter;
  return time > from && !slot.busy && std::ranges::any_of(slots(), [&](const Slot& sibling) {
           return sibling.client == slot.client && sibling.due.load() > from &&
                  is_live(sibling, time);
         });
}

bool Roster::beat(Nanos last, Nanos time) {
  const auto needed = static_cast<uint32_t>(own_ - layout_->slots + 1);
  if (layout_->used < needed) layout_->used = needed;
  return own_->heartbeat.compare_exchange_strong(last, time);
}

void Roster::move_gates(Nanos time) const {
  // A word that we store may rest on a standing that has just changed, and may replace the word
  // that its owner stored. So look again after storing.
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds && write_gates(time); ++round) {
  }
}

bool Roster::write_gates(Nanos time) const {
  const std::span<Slot> all = slots();
  Standing busy[kCapacity];
  size_t busy_count = 0;
  for (const Slot& slot : all) {
    if (slot.busy && is_live(slot, time)) busy[busy_count++] = standing_of(slot, time);
  }

  bool changed = false;
  for (Slot& slot : all) {
    // The work that a dead or stopped client left in its queues must be able to drain.
    const Mask mask =
        is_live(slot, time) ? admit(standing_of(slot, time), {busy, busy_count}) : kAdmitAll;
    if (slot.gate == mask) continue;
    slot.gate = mask;
    changed = true;
  }
  return changed;
}

}  // namespace sluice::share
