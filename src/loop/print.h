#pragma once

#include <string>

#include "loop/schedule.h"

// The loop IR as text. Each node shows its writes, its dependencies, its layout, its users and its
// loop body. A dependency is met if it is an input, and unmet if another node must run first.
namespace sluice::loop {

std::string ir_before_fusion(const Program& program);
std::string ir_after_fusion(const Schedule& schedule);

// Such as "buf3 (exp) and buf4 (reduce): their loops differ".
std::string to_string(const Refusal& refusal);

}  // namespace sluice::loop
