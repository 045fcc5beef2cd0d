#pragma once

#include "cmdq/format/hardware.h"
#include "cmdq/format/program.h"

namespace sluice::cmdq {

// An InputError that names the entry if the queue breaks a rule of the format or doesn't fit the
// hardware, and that names both entries if no chain of dependencies orders a hazard.
void check(const Queue& queue, const Hardware& hardware);

// The same for each queue of a program on its hardware, and that all stays inside its DRAM.
void check(const Program& program);

}  // namespace sluice::cmdq
