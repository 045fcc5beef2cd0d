#pragma once

#include "cmdq/format/program.h"
#include "cmdq/simulator/memory.h"
#include "sluice/tensor.h"

// The host's side of a run: tensors to and from the number formats and layouts of DRAM.
namespace sluice::cmdq {

DType host_dtype(const Port& port);

// An InputError if the tensor has another shape, or values that the port can't take.
void write_port(const Port& port, const Tensor& given, Memory& memory);
Tensor read_port(const Port& port, const Memory& memory);

}  // namespace sluice::cmdq
