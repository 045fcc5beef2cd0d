#pragma once

#include <atomic>
#include <filesystem>
#include <span>

#include "share/clock.h"
#include "share/ipc/mapping.h"

namespace sluice::share {

// Why a rank may have yet to reach a collective, from the worst excuse to the best.
enum class RankState : uint8_t { kStalled, kWorking, kBehindHeldRank, kHeld };

// What a rank tells the others. As with a Slot, every bit pattern must be harmless.
struct alignas(64) RankSlot {
  std::atomic<Nanos> heartbeat;
  std::atomic<uint64_t> reached;  // How many of the communicator's collectives.
  std::atomic<RankState> state;
  std::atomic<uint8_t> may_be_held;
};

// The ranks of one communicator that are on this node. Each maps the file before the communicator
// is made, which takes all of them, so that it can be deleted afterwards.
class RankTable {
 public:
  static constexpr size_t kPlaces = 63;

  // Throws if there is no place.
  explicit RankTable(uint64_t communicator);
  ~RankTable();

  void delete_file();

  uint64_t communicator() const { return communicator_; }
  RankSlot& own() const { return *own_; }
  std::span<RankSlot> slots() const;

 private:
  struct Layout;

  Layout& layout() const { return *static_cast<Layout*>(mapping_.data()); }

  const uint64_t communicator_;
  std::filesystem::path file_;  // Empty once it is deleted.
  Mapping mapping_;
  RankSlot* own_;
};

}  // namespace sluice::share
