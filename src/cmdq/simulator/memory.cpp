#include "cmdq/simulator/memory.h"

#include "support/error.h"

namespace sluice::cmdq {

Memory::Memory(const Hardware& hardware, int64_t dram_bytes) : dram_(zeros(dram_bytes)) {
  for (int64_t bank = 0; bank < hardware.spm.num_banks; ++bank)
    banks_.push_back(zeros(hardware.spm.bank_size_bytes));
}

Memory::Block Memory::zeros(int64_t bytes) {
  Block block(static_cast<std::byte*>(std::calloc(bytes + 1, 1)), &std::free);
  if (!block) fail<Error>("this machine can't spare {} bytes for the NPU's memory", bytes);
  return block;
}

}  // namespace sluice::cmdq
