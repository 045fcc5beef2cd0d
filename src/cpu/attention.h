#pragma once

#include "runtime/source_writer.h"

namespace sluice::cpu {

// Writes the body of the loop over `task`, which calls attention.hpp. Gives the number of tasks.
graph::Size write_attention(const loop::Kernel& kernel, runtime::SourceWriter& out);

}  // namespace sluice::cpu
