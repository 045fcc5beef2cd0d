#pragma once

#include <cstddef>
#include <cstdint>

#include "cmdq/format/operand.h"

// Number formats: elements in memory to and from real numbers. Indices count elements from `data`.
namespace sluice::cmdq {

int32_t load_integer(const std::byte* data, Type type, int64_t index);

// Copies bits from one view to another of the same type.
void copy_elements(const std::byte* from_memory, const Operand& from, std::byte* to_memory,
                   const Operand& to, const Dims& shape);

// The elements of a view, in row-major order. `memory` is the start of its bank, or of DRAM.
void read_reals(const std::byte* memory, const Operand& view, const Dims& shape, float* values);
void write_reals(std::byte* memory, const Operand& view, const Dims& shape, const float* values);
void read_reals(const std::byte* memory, const Operand& view, const Dims& shape, double* values);
void write_reals(std::byte* memory, const Operand& view, const Dims& shape, const double* values);

}  // namespace sluice::cmdq
