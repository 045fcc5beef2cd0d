#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "share/engine/gpu.h"
#include "share/profile.h"

namespace sluice::share {

constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

// One call that gives the GPU something to do, as the driver sees it.
struct Work {
  Kind kind = Kind::kKernel;
  void* handle = nullptr;  // A CUfunction, CUkernel or CUgraphExec.
  std::array<unsigned, 3> grid{};
  unsigned threads = 0;  // Of a block.
  unsigned shared_bytes = 0;
  size_t bytes = 0;  // Of a copy or memset.
  bool gates_itself = false;
  bool is_movable = false;  // Would run as well on another stream.

  int64_t blocks() const { return int64_t{grid[0]} * grid[1] * grid[2]; }
};

// What a library or a compiler says of the work that it issues.
struct Caller {
  const char* name = nullptr;
  Kind kind = Kind::kLibraryCall;
  Cost cost;
};

// Of an operation that is not worth a description.
constexpr Caller kNameless{};

// Tells operations apart quickly, within this process.
uint64_t key_of(const Work& work, const Caller* caller);

struct KernelFacts {
  std::string name;
  int blocks_per_sm = 1;
  bool stages_tiles = false;  // Uses as much shared memory as products and attention do.
};

// These two ask the driver, and may load the kernel.
KernelFacts inspect_kernel(const Work& kernel);
Profile describe(const Work& work, const Caller* caller, const Gpu& gpu);

}  // namespace sluice::share
