#pragma once

#include "cmdq/hardware.h"
#include "cmdq/queue.h"

namespace sluice::cmdq {

// An InputError that names the entry if the queue breaks a rule of the format or doesn't fit the
// hardware, and that names both entries if no chain of dependencies orders a hazard.
void check(const Queue& queue, const Hardware& hardware);

}  // namespace sluice::cmdq
