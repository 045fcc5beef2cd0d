#pragma once

#include "loop/lowering.h"
#include "module.h"

namespace sluice::python {

// Calls `lower(operands, sizes)`, a user's lowering of a Custom node. It takes the GIL.
loop::TensorBox lower_in_python(nb::handle lower, loop::GraphLowering& lowering,
                                const graph::Node& node, std::span<const loop::TensorBox> operands);

}  // namespace sluice::python
