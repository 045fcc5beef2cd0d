#pragma once

#include <cstddef>
#include <cstdint>

#include "cmdq/operand.h"

// Number formats: elements in memory to and from real numbers. Indices count elements from `data`.
namespace sluice::cmdq {

int32_t load_integer(const std::byte* data, Type type, int64_t index);
void store_integer(std::byte* data, Type type, int64_t index, int32_t value);

// The elements of a view, in row-major order. `memory` is the start of its bank, or of DRAM.
void read_reals(const std::byte* memory, const Operand& view, const Dims& shape, float* values);
void write_reals(std::byte* memory, const Operand& view, const Dims& shape, const float* values);

}  // namespace sluice::cmdq
