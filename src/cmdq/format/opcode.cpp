#include "cmdq/format/opcode.h"

#include <unordered_map>

namespace sluice::cmdq {
namespace {

constexpr OpcodeInfo kOpcodes[] = {
#define SLUICE_ROW(enumerator, name, form, passes, reductions, sfu) \
  {name, Form::form, passes, reductions, Sfu::sfu},
    SLUICE_CMDQ_OPCODES(SLUICE_ROW)
#undef SLUICE_ROW
};

}  // namespace

const OpcodeInfo& info(Opcode opcode) { return kOpcodes[int(opcode)]; }

Engine engine_of(Opcode opcode) {
  switch (info(opcode).form) {
    case Form::kControl: return Engine::kControl;
    case Form::kTransfer:
    case Form::kCache: return Engine::kDma;
    case Form::kProduct: return Engine::kTensor;
    case Form::kMove: return Engine::kMove;
    case Form::kHost: return Engine::kHost;
    default: return Engine::kVector;
  }
}

std::optional<Opcode> find_opcode(std::string_view name) {
  static const auto by_name = [] {
    // The format's lowering recipes use two older names.
    std::unordered_map<std::string_view, Opcode> table{{"TE_MATMUL_TILE", Opcode::kGemm},
                                                       {"SYNC_WAIT", Opcode::kNop}};
    for (const OpcodeInfo& row : kOpcodes) table[row.name] = Opcode(&row - kOpcodes);
    return table;
  }();
  const auto found = by_name.find(name);
  return found == by_name.end() ? std::nullopt : std::optional(found->second);
}

std::string_view name_of(Engine engine) {
  constexpr std::string_view kNames[] = {"CONTROL", "DMA", "TE", "VE", "MOVE", "HOST"};
  return kNames[int(engine)];
}

}  // namespace sluice::cmdq
