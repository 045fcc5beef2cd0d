#include "npu/dependencies.h"

#include <algorithm>

#include "cmdq/format/access.h"

namespace sluice::npu {

DependencyFinder::Memory& DependencyFinder::memory_of(int32_t bank) {
  const size_t index = bank - cmdq::kDram;
  if (index >= memories_.size()) memories_.resize(index + 1);
  if (memories_[index].empty()) memories_[index].emplace(0, Span{});
  return memories_[index];
}

DependencyFinder::Memory::iterator DependencyFinder::cut(Memory& memory, int64_t at) {
  const auto after = memory.upper_bound(at);
  const auto holder = std::prev(after);
  return holder->first == at ? holder : memory.emplace_hint(after, at, holder->second);
}

std::vector<cmdq::EntryId> DependencyFinder::add(cmdq::EntryId id, const cmdq::Entry& entry) {
  std::vector<cmdq::EntryId> deps;
  for (const cmdq::Access& access : cmdq::accesses_of(entry, max_position_)) {
    Memory& memory = memory_of(access.operand.bank);
    const auto first = cut(memory, access.operand.offset);
    const auto last = cut(memory, access.end());
    for (auto span = first; span != last; ++span) {
      auto& [writer, readers] = span->second;
      if (!access.writes) {
        deps.push_back(writer);
        readers.push_back(id);
      } else if (readers.empty()) {
        deps.push_back(writer);
      } else {
        deps.insert(deps.end(), readers.begin(), readers.end());  // They wait for the writer.
      }
    }
    if (access.writes) {
      memory.erase(std::next(first), last);
      first->second = {id, {}};
    }
  }
  std::erase_if(deps, [&](cmdq::EntryId dep) { return dep < 0 || dep == id; });
  std::ranges::sort(deps);
  deps.erase(std::unique(deps.begin(), deps.end()), deps.end());
  return deps;
}

}  // namespace sluice::npu
