#pragma once

#include "cmdq/format/entry.h"
#include "cmdq/simulator/memory.h"

// What entries do to memory. They must have passed the checker, and be resolved.
namespace sluice::cmdq {

// An InputError if a gather's index is out of range.
void execute(const Entry& entry, Memory& memory);

void execute_product(const Product& product, Opcode opcode, Memory& memory);
void execute_host_call(const HostCall& call, Memory& memory);
void execute_vector(const Vector& vector, Opcode opcode, Memory& memory);

}  // namespace sluice::cmdq
