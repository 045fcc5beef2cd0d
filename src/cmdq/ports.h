#pragma once

#include "cmdq/memory.h"
#include "cmdq/program.h"
#include "support/npy.h"

// The host's side of a run: arrays to and from the number formats and layouts of DRAM.
namespace sluice::cmdq {

// An InputError if the array has another shape, or values that the port can't take.
void write_port(const Port& port, const NpyArray& array, Memory& memory);
NpyArray read_port(const Port& port, const Memory& memory);

}  // namespace sluice::cmdq
