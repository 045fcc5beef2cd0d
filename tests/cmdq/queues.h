#pragma once

#include <gmock/gmock.h>

#include <string>

#include "cmdq/format/queue.h"
#include "sluice/error.h"

// Short ways to write entries in tests.
namespace sluice::cmdq {

inline Operand in_bank(int32_t bank, int64_t offset = 0, Type type = Type::kInt8,
                       Dims strides = {}) {
  return {.bank = bank, .offset = offset, .type = type, .strides = strides};
}

inline Entry entry_of(Opcode opcode, Command command, std::vector<EntryId> deps = {},
                      int32_t unit = 0) {
  return {.opcode = opcode, .unit = unit, .deps = std::move(deps), .command = std::move(command)};
}

inline Entry load(int64_t address, Operand spm, int64_t count, std::vector<EntryId> deps = {}) {
  const Transfer transfer{.shape = {count}, .dram = in_bank(kDram, address, spm.type), .spm = spm};
  return entry_of(Opcode::kLoad, transfer, std::move(deps));
}

inline Entry store(int64_t address, Operand spm, int64_t count, std::vector<EntryId> deps = {}) {
  Entry entry = load(address, spm, count, std::move(deps));
  entry.opcode = Opcode::kStore;
  return entry;
}

inline Entry barrier(std::vector<EntryId> wait_for) {
  return entry_of(Opcode::kBarrier, Control{std::move(wait_for)});
}

inline Queue queue_of(std::initializer_list<Entry> entries) { return {.entries = entries}; }

// The message of the InputError that `action` throws, or nothing.
std::string refusal(const auto& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return {};
}

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

}  // namespace sluice::cmdq
