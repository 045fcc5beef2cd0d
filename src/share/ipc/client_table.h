#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <span>

#include "share/ipc/mapping.h"
#include "share/ipc/slot.h"

namespace sluice::share {

// The slots of everyone on one GPU, in a file that they all map. There is no daemon and no lock
// that a stopped process could hold: whoever changes its state recomputes every gate. Until it has
// joined a file, a table is private and has one slot. One thread joins and leaves; any may use it.
class ClientTable {
 public:
  static constexpr size_t kCommonPlaces = 256;
  static constexpr size_t kPlaces = kCommonPlaces + 32;  // The rest are kept for priority 0.
  static constexpr const char* kExtension = ".roster1";  // It ends in the layout's version.

  ClientTable();

  // Takes a free slot, which is ours until we leave or the process ends. Throws if there is none.
  void join(const std::filesystem::path& file, int priority);
  // Opens our gate for good, and gives the place back.
  void leave(Nanos time);
  // Whether the file that we joined is still the one at that path, whole, and what we see.
  bool is_current(const std::filesystem::path& file) const;

  Slot& own() const { return *own_; }
  // Every slot that has been used.
  std::span<Slot> slots() const;
  // Marks our slot live. False if its last beat has been overwritten.
  bool beat(Nanos last, Nanos time);
  // Recomputes every client's gate word.
  void move_gates(Nanos time) const;

  // Calls `visit` with a copy of each slot that has an owner, stopped or not.
  static void read(const std::filesystem::path& file,
                   const std::function<void(const Slot&)>& visit);
  // To each process of that client.
  static void send(const std::filesystem::path& file, uint64_t client, Slot::Command command);
  // Whether a process still holds this slot of `slots()`.
  bool is_owned(const Slot& slot, const std::filesystem::path& file) const;

 private:
  struct Layout;

  Layout& layout() const { return *static_cast<Layout*>(mapping_.data()); }
  bool write_gates(Nanos time) const;

  Mapping mapping_;
  std::atomic<Slot*> own_;
  ino_t inode_ = 0;
};

bool is_live(const Slot& slot, Nanos time, Nanos max_age = timing::kStaleAfter);

// Clamped, so that arithmetic on a damaged value can't overflow.
inline Nanos sane(const std::atomic<Nanos>& field) {
  return std::clamp(field.load(), 0ns, Nanos::max() / 4);
}

}  // namespace sluice::share
