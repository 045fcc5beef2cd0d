#pragma once

#include <cstdlib>
#include <memory>
#include <vector>

#include "cmdq/format/elements.h"
#include "cmdq/format/hardware.h"

namespace sluice::cmdq {

// An NPU's DRAM and SPM, all zeros at first. Pages that nothing touches cost nothing.
class Memory {
 public:
  Memory(const Hardware& hardware, int64_t dram_bytes);

  // The start of the operand's bank, or of DRAM.
  std::byte* of(const Operand& operand) const {
    return operand.bank == kDram ? dram_.get() : banks_[operand.bank].get();
  }

  // The operand's real numbers in row-major order, or null if it is absent.
  template <class Real = float>
  std::unique_ptr<Real[]> read(const Operand& operand, const Dims& shape) const {
    if (!operand) return nullptr;
    auto values = std::make_unique_for_overwrite<Real[]>(shape.product());
    read_reals(of(operand), operand, shape, values.get());
    return values;
  }

  void write(const Operand& operand, const Dims& shape, const auto* values) {
    write_reals(of(operand), operand, shape, values);
  }

  void copy(const Operand& from, const Operand& to, const Dims& shape) {
    copy_elements(of(from), from, of(to), to, shape);
  }

 private:
  using Block = std::unique_ptr<std::byte, decltype(&std::free)>;
  static Block zeros(int64_t bytes);

  Block dram_;
  std::vector<Block> banks_;
};

}  // namespace sluice::cmdq
