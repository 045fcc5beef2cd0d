#pragma once

#include "loop/schedule.h"

// Both functions on kernels take them as fusion leaves them: one outer and one inner variable.
namespace sluice::loop {

// Whether a reduction has so few rows that it must stay a single pass, which can be split.
bool needs_one_pass(const Program& program, const Kernel& kernel, const Target& target);

// The kernel itself; or, if its rows would leave workers idle, one that reduces pieces of the rows
// and one that reduces the pieces.
std::vector<Kernel> split_reduction(Program& program, Kernel kernel, const Target& target);

// Turns each variable into the nested loops that its indices' digits call for, so that few
// divisions are left. A contraction gets its own three.
void nest_loops(Kernel& kernel);

}  // namespace sluice::loop
