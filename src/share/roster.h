#pragma once

#include <deque>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "share/shared_mapping.h"
#include "share/slot.h"
#include "support/files.h"

namespace sluice::share {

// The slots of everyone on one GPU, in a file that they all map. There is no daemon and no lock
// that a stopped process could hold: whoever changes its standing recomputes every gate.
class Roster {
 public:
  static constexpr size_t kCapacity = 256;
  // A client whose heartbeat is this old is killed or stopped, and holds nobody.
  static constexpr Nanos kStaleAfter = 50ms;

  static std::filesystem::path path_of(const std::filesystem::path& folder, std::string_view gpu);
  // The GPUs that have a roster in `folder`.
  static std::vector<std::string> gpus_in(const std::filesystem::path& folder);
  // Throws an InputError unless its rosters open, or it has room for one.
  static void check_folder(const std::filesystem::path& folder);

  explicit Roster(const std::filesystem::path& path);
  // A roster that only this process sees.
  Roster();
  Roster(const Roster&) = delete;

  // Takes a free slot and clears it. It is ours until this object or the process ends.
  Slot& claim();
  // That slot at a new address, for a driver that has pinned the old one.
  Slot& own_slot_elsewhere();
  // A forked child must not keep its parent's slot alive.
  void disown() { lock_ = Descriptor(); }

  // Every slot that has been used.
  std::span<Slot> slots() const;
  bool is_owned(const Slot& slot) const;
  static bool is_live(const Slot& slot, Nanos time);
  // Whether it has long been idle while another process of its client worked, as a server's front
  // end is.
  bool is_dormant(const Slot& slot, Nanos time) const;

  // Marks our slot live. False if its last beat has been overwritten.
  bool beat(Nanos last, Nanos time);
  // Recomputes every client's gate word.
  void move_gates(Nanos time) const;

 private:
  struct Layout;

  Layout* map(Descriptor file);
  bool write_gates(Nanos time) const;

  Descriptor lock_;  // Not the mapped description: a mapping would keep its locks alive.
  std::deque<SharedMapping> mappings_;
  Layout* layout_;
  Slot* own_ = nullptr;
};

}  // namespace sluice::share
