#include "share/engine/work.h"

#include <cxxabi.h>
#include <fmt/format.h>

#include <bit>
#include <memory>

#include "support/rounding.h"

namespace sluice::share {
namespace {

// Sizes within a factor of two take much the same time, and there are few such classes.
size_t size_class(size_t bytes) { return std::bit_floor(bytes); }

std::string readable(const std::string& symbol) {
  constexpr size_t kLongest = 120;
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  std::string name = plain && symbol.starts_with("_Z") ? plain.get() : symbol;
  if (name.starts_with("void ")) name.erase(0, 5);
  if (name.size() <= kLongest) return name;

  uint64_t hash = 0;
  for (const char letter : symbol) hash = mix(hash, letter);
  return fmt::format("{}...{:08x}", name.substr(0, kLongest), static_cast<uint32_t>(hash));
}

void describe_kernel(const Work& work, const Gpu& gpu, Profile& profile) {
  const KernelFacts facts = inspect_kernel(work);
  profile.id = fmt::format("{}<<<({},{},{}),{}>>>", readable(facts.name), work.grid[0],
                           work.grid[1], work.grid[2], work.threads);
  const int64_t needed = ceil_div(work.blocks(), facts.blocks_per_sm);
  profile.sm_needed = static_cast<int>(std::min<int64_t>(needed, gpu.sm_count));
  profile.comes_in_waves = needed > gpu.sm_count;
  profile.demand.bound = facts.stages_tiles ? Bound::kCompute : Bound::kMemory;
  // NCCL may be linked statically, or launch from a thread of its own.
  if (profile.id.starts_with("nccl")) profile.kind = Kind::kCollective;
}

}  // namespace

uint64_t key_of(const Work& work, const Caller* caller) {
  uint64_t key = mix(static_cast<uint64_t>(work.kind) + 1, reinterpret_cast<uint64_t>(work.handle));
  key = mix(key, uint64_t{work.grid[0]} << 32 | work.threads);
  key = mix(key, uint64_t{work.grid[1]} << 32 | work.grid[2]);
  key = mix(key, size_class(work.bytes));
  if (!caller) return key;
  key = mix(key, reinterpret_cast<uint64_t>(caller->name));
  key = mix(key, std::bit_cast<uint64_t>(caller->cost.flops));
  return mix(key, std::bit_cast<uint64_t>(caller->cost.bytes));
}

KernelFacts inspect_kernel(const Work& kernel) {
  auto* function = static_cast<CUfunction>(kernel.handle);
  const char* name = nullptr;
  if (SLUICE_CU(cuFuncGetName, &name, function) != CUDA_SUCCESS) {
    // The handle is then a CUkernel, or else the driver is too old to name kernels.
    SLUICE_CU(cuKernelGetName, &name, static_cast<CUkernel>(kernel.handle));
    CUfunction loaded = nullptr;
    SLUICE_CU(cuKernelGetFunction, &loaded, static_cast<CUkernel>(kernel.handle));
    if (loaded) function = loaded;
  }
  int resident = 0;
  SLUICE_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &resident, function,
            static_cast<int>(kernel.threads), size_t{kernel.shared_bytes});
  return {.name = name ? name : fmt::format("kernel_{}", kernel.handle),
          .blocks_per_sm = std::max(resident, 1),
          .stages_tiles = kernel.shared_bytes >= 32 << 10};
}

Profile describe(const Work& work, const Caller* caller, const Gpu& gpu) {
  Profile profile;
  profile.kind = work.kind;
  profile.sm_needed = gpu.sm_count;
  if (work.kind == Kind::kKernel) {
    describe_kernel(work, gpu, profile);
  } else if (work.kind == Kind::kGraph) {
    profile.id = fmt::format("graph {}", work.handle);
  } else {
    profile.cost.bytes = static_cast<double>(size_class(work.bytes));
    profile.id = fmt::format("{} of {} bytes", work.kind == Kind::kCopy ? "copy" : "memset",
                             size_class(work.bytes));
    if (work.bytes < 1 << 20) profile.sm_needed = 1;
  }
  if (caller) {
    profile.kind = caller->kind;
    profile.cost = caller->cost;
    const std::string call = fmt::format("{}({:.0f} flops, {:.0f} bytes): ", caller->name,
                                         caller->cost.flops, caller->cost.bytes);
    profile.id.insert(0, call);
    profile.first_launch_at = call.size();
    // Only a call's first operation is seen here, and its later kernels may be wider.
    if (work.kind != Kind::kKernel || caller->cost.flops > 1e9) profile.sm_needed = gpu.sm_count;
  }
  if (profile.cost.bytes > 0) profile.demand.bound = profile.cost.bound();
  profile.demand.sm_share = static_cast<double>(profile.sm_needed) / gpu.sm_count;
  return profile;
}

}  // namespace sluice::share
