#pragma once

#include <cuda.h>

#include <array>
#include <functional>
#include <span>
#include <variant>

#include "share/profile/profile.h"

// What a program gives the GPU, as values. A hook builds one, `submit` may change it, and its
// `issue` hands it to the driver. A default stream is named by its handle, and is never null.
namespace sluice::share {

using Dim3 = std::array<unsigned, 3>;

// What tells one launch from another, for their durations' sake.
struct Operation {
  Kind kind = Kind::kKernel;
  void* handle = nullptr;  // A CUfunction, CUkernel or CUgraphExec, or a transfer's function.
  Dim3 grid{};
  unsigned threads = 0;  // Of a block.
  unsigned shared_bytes = 0;
  size_t bytes = 0;  // Of a copy or memset.

  int64_t blocks() const { return int64_t{grid[0]} * grid[1] * grid[2]; }
  bool operator==(const Operation&) const = default;
};

// What a library's hook, or a compiler, says of the work that it issues.
struct Annotation {
  const char* name = nullptr;  // Null if the work is not worth a description.
  Kind kind = Kind::kLibraryCall;
  Cost cost;
  const char* why_whole = "Sluice can't cut this call";
};

struct KernelLaunch {
  using Plain = decltype(&cuLaunchKernel);
  using Cooperative = decltype(&cuLaunchCooperativeKernel);
  using Configured = decltype(&cuLaunchKernelEx);

  CUfunction function = nullptr;
  Dim3 grid{};
  Dim3 block{};
  unsigned shared_bytes = 0;
  CUstream stream = nullptr;
  void** parameters = nullptr;
  void** extra = nullptr;
  std::span<CUlaunchAttribute> attributes;
  std::variant<Plain, Cooperative, Configured> entry;  // The function that the program called.

  Operation operation() const {
    return {Kind::kKernel, function, grid, block[0] * block[1] * block[2], shared_bytes};
  }
  // Attributes may tie a kernel to its stream or to its neighbours.
  bool may_change_stream() const { return attributes.empty(); }

  CUresult issue() const {
    const auto [x, y, z] = grid;
    const auto [width, height, depth] = block;
    if (const auto* launch = std::get_if<Plain>(&entry)) {
      return (*launch)(function, x, y, z, width, height, depth, shared_bytes, stream, parameters,
                       extra);
    }
    if (const auto* launch = std::get_if<Cooperative>(&entry)) {
      return (*launch)(function, x, y, z, width, height, depth, shared_bytes, stream, parameters);
    }
    const auto count = static_cast<unsigned>(attributes.size());
    const CUlaunchConfig config{
        x, y, z, width, height, depth, shared_bytes, stream, attributes.data(), count};
    return std::get<Configured>(entry)(&config, function, parameters, extra);
  }
};

struct GraphLaunch {
  CUgraphExec exec;
  CUstream stream;
  decltype(&cuGraphLaunch) entry;

  Operation operation() const { return {Kind::kGraph, exec}; }
  CUresult issue() const { return entry(exec, stream); }
};

// A copy or a fill. These have too many forms to take apart, so the hook's own call issues it.
struct Transfer {
  Kind kind;
  size_t bytes;
  const char* function = "";
  CUstream stream = nullptr;
  std::function<CUresult()> issue;
  std::function<CUresult(size_t first, size_t bytes)> issue_part;  // If it is one run of bytes.

  Operation operation() const {
    return {.kind = kind, .handle = const_cast<char*>(function), .bytes = bytes};
  }
};

}  // namespace sluice::share
