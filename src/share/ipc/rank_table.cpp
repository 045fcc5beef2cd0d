#include "share/ipc/rank_table.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "share/ipc/slot.h"
#include "share/ipc/state_folder.h"
#include "support/error.h"

namespace sluice::share {

struct RankTable::Layout {
  std::atomic<uint32_t> used;
  RankSlot slots[kPlaces];
};

namespace {

Mapping map_one_page(const std::filesystem::path& path) {
  const Descriptor file = open_state_file(path);
  errno = posix_fallocate(file.get(), 0, kPageSize);
  if (errno) fail_with_errno<InputError>("can't make room in the state folder");
  return Mapping(kPageSize, file.get());
}

}  // namespace

RankTable::RankTable(uint64_t communicator)
    : communicator_(communicator),
      file_(StateFolder().prepare() / fmt::format("{:016x}.ranks1", communicator)),
      mapping_(map_one_page(file_)) {
  static_assert(sizeof(Layout) <= kPageSize);
  const uint32_t place = layout().used++;
  if (place >= kPlaces) fail("a communicator has over {} ranks on this node", kPlaces);
  own_ = &layout().slots[place];
}

RankTable::~RankTable() {
  own().heartbeat = 0ns;
  delete_file();
}

void RankTable::delete_file() {
  if (!file_.empty()) unlink(file_.c_str());
  file_.clear();
}

std::span<RankSlot> RankTable::slots() const {
  return {layout().slots, std::min<size_t>(layout().used, kPlaces)};
}

}  // namespace sluice::share
