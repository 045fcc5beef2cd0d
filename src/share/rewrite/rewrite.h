#pragma once

#include <array>

#include "share/rewrite/cubin.h"

// Blocks of an ordinary grid may run in any order, so a kernel can be launched as ranges of them if
// each still sees its old blockIdx and gridDim. Most kernels ship with no PTX, so this edits a copy
// of the machine code. No instruction moves, and so branches and their tables stay right.
namespace sluice::share {

// The parameter that a rewritten kernel takes after its own. It starts as the constant bank does.
struct alignas(16) BlockRange {
  std::array<uint32_t, 3> block, grid;  // Of the whole.
  std::array<uint32_t, 3> first;        // The index of the range's first block.
};

struct Parameter {
  uint32_t offset, size;
};

struct RewrittenKernel {
  std::string cubin;
  std::vector<Parameter> parameters;  // Its own.
};

bool can_rewrite(int architecture);

// Throws a Refusal for whatever it doesn't fully understand.
RewrittenKernel rewrite_kernel(Cubin cubin, const std::string& kernel);

}  // namespace sluice::share
