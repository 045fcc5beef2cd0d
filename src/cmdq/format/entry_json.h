#pragma once

#include "cmdq/format/entry.h"
#include "cmdq/format/json_writer.h"
#include "support/document.h"

// The fields of an entry that depend on its opcode.
namespace sluice::cmdq {

void write_command(JsonWriter& json, const Entry& entry);
void read_command(const Value& object, Entry& entry);  // `entry` has its opcode.

}  // namespace sluice::cmdq
