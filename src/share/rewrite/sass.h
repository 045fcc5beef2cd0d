#pragma once

#include <cstdint>
#include <optional>

// As much of NVIDIA's machine code, from sm_80 to sm_90, as it takes to shift a grid. These facts
// are from comparing nvdisasm's output with its input; tests/share/test_rewrite.py checks them.
namespace sluice::share::sass {

class Instruction {
 public:
  constexpr Instruction() = default;
  // It always executes, and neither sets a scoreboard nor waits for one.
  constexpr Instruction(uint64_t opcode, uint64_t stall) {
    set(0, 12, opcode).set(12, 4, 7).set(105, 4, stall).set(110, 3, 7).set(113, 3, 7);
  }

  constexpr uint64_t get(int first, int width) const {
    return static_cast<uint64_t>(bits_ >> first) & ((uint64_t{1} << width) - 1);
  }
  constexpr Instruction& set(int first, int width, uint64_t value) {
    const Bits mask = ((Bits{1} << width) - 1) << first;
    bits_ = (bits_ & ~mask) | (Bits{value} << first & mask);
    return *this;
  }

  constexpr uint64_t opcode() const { return get(0, 12); }
  constexpr uint64_t destination() const { return get(16, 8); }
  constexpr bool has_uniform_operand() const { return get(91, 1); }
  constexpr Instruction& sets_scoreboard(uint64_t index) { return set(110, 3, index); }
  constexpr Instruction& waits_for(uint64_t scoreboards) { return set(116, 6, scoreboards); }

 private:
  __extension__ using Bits = unsigned __int128;
  Bits bits_ = 0;
};

constexpr uint64_t kS2R = 0x919, kS2UR = 0x9c3, kCS2R = 0x805, kLDC = 0xb82, kULDC = 0xab9,
                   kIndexedULDC = 0xabb;
constexpr uint64_t kAbsoluteCall = 0x343, kRelativeCall = 0x944, kNop = 0x918;
constexpr uint64_t kBlockIndexX = 0x25;  // A special register, which y and z follow.
constexpr int kUniformRegisters = 63;
constexpr uint64_t kLongestStall = 14;  // Outlasts every fixed latency.

inline bool is_call(Instruction one) { return one.get(0, 9) == 0x143 || one.get(0, 9) == 0x144; }

inline std::optional<uint64_t> special_register(Instruction one) {
  const bool reads = one.opcode() == kS2R || one.opcode() == kS2UR || one.opcode() == kCS2R;
  return reads ? std::optional(one.get(72, 8)) : std::nullopt;
}

struct Constant {
  uint64_t bank, offset;
  bool is_indexed;  // A register adds to the offset.
};

inline std::optional<Constant> constant_operand(Instruction one) {
  const uint64_t form = one.get(9, 3), operation = one.get(0, 9);
  const bool is_indexed =
      one.opcode() == kIndexedULDC || (one.opcode() == kLDC && one.get(24, 8) != 255);
  constexpr uint64_t kEndOfArithmetic = 0x114;  // Barriers follow, whose forms mean other things.
  const bool reads =
      one.opcode() == kLDC || ((form == 3 || form == 5) && operation < kEndOfArithmetic);
  return reads ? std::optional(Constant{one.get(54, 5), one.get(38, 16), is_indexed})
               : std::nullopt;
}

inline void set_constant_offset(Instruction& one, uint64_t offset) { one.set(38, 16, offset); }

// A bit for each uniform register that it may name. Where in doubt, a field counts as one.
inline uint64_t uniform_registers(Instruction one) {
  const auto named = [&](int width, auto... fields) {
    const uint64_t mask = (uint64_t{1} << width) - 1;
    return ((mask << one.get(fields, 6)) | ...);
  };
  const uint64_t operation = one.get(0, 9);
  if (operation >= 0x80 && operation < 0x100) {  // The uniform datapath.
    const bool has_register_source = one.get(9, 3) != 4 && !constant_operand(one);
    return named(2, 16, 24, 64) | (has_register_source ? named(2, 32) : 0);
  }
  const bool is_elect = operation == 0x2f;
  if (!one.has_uniform_operand()) return is_elect || operation >= 0x1c0 ? named(2, 16) : 0;
  if (operation < 0x140) return named(2, 32) | (is_elect ? named(2, 16) : 0);  // Arithmetic.
  if (operation >= 0x180 && operation <= 0x184 && operation != 0x182)
    return named(2, 32);                                              // Loads.
  if (operation >= 0x185 && operation <= 0x188) return named(2, 64);  // Stores.
  return named(8, 16, 24, 32, 40, 64);  // Bulk copies and tensor cores take descriptors.
}

// Addresses are in bytes from the start of the kernel.
inline Instruction branch(int64_t from, int64_t to, int architecture) {
  const int64_t words = (to - from - 16) / 4;
  Instruction one(0x947, 5);
  one.set(87, 3, 7);
  return architecture < 90 ? one.set(34, 48, words) : one.set(16, 8, words).set(34, 48, words >> 8);
}

// In place of a read of a special register, with the same guard, destination and waits.
inline Instruction move_from_uniform(Instruction read, uint64_t source) {
  Instruction move(read.opcode() == kS2R ? 0xc02 : 0xc82, kLongestStall);
  if (read.opcode() == kS2R) move.set(72, 4, 15);  // All four bytes.
  return move.set(12, 12, read.get(12, 12))
      .set(32, 6, source)
      .set(91, 1, 1)
      .waits_for(read.get(116, 6));
}

inline Instruction read_special(uint64_t to, uint64_t special, uint64_t scoreboard) {
  return Instruction(kS2UR, 2).set(16, 6, to).set(72, 8, special).sets_scoreboard(scoreboard);
}

inline Instruction load_uniform(uint64_t to, uint64_t offset) {
  return Instruction(kULDC, kLongestStall).set(16, 6, to).set(38, 16, offset).set(72, 4, 8);
}

inline Instruction add_uniform(uint64_t to, uint64_t addend) {
  constexpr uint64_t kNoThirdOperandOrCarry = 0x0fffe03f;
  return Instruction(0x290, kLongestStall)
      .set(16, 6, to)
      .set(24, 6, to)
      .set(32, 6, addend)
      .set(64, 28, kNoThirdOperandOrCarry);
}

}  // namespace sluice::share::sass
