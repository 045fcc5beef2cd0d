#pragma once

#include "cmdq/format/entry.h"
#include "support/document.h"
#include "support/json.h"

// The fields of an entry that depend on its opcode.
namespace sluice::cmdq {

void write_command(Json& object, const Entry& entry);
void read_command(const Value& object, Entry& entry);  // `entry` has its opcode.

}  // namespace sluice::cmdq
