#include "share/runtime/profiler.h"

#include <cxxabi.h>

#include <bit>

#include "support/rounding.h"

namespace sluice::share {
namespace {

constexpr size_t kLargeTransfer = 1 << 20;

// Small sizes within a factor of two take much the same time. Large ones may be cut by theirs.
size_t size_class(size_t bytes) {
  return bytes < kLargeTransfer ? std::bit_floor(bytes) : bytes & -(std::bit_floor(bytes) / 8);
}

// Tells operations apart quickly, within this process.
uint64_t key_of(const Operation& operation, const Annotation* given) {
  const Annotation annotation = given ? *given : Annotation();
  const uint64_t words[] = {
      reinterpret_cast<uint64_t>(operation.handle),
      uint64_t{operation.grid[0]} << 32 | operation.threads,
      uint64_t{operation.grid[1]} << 32 | operation.grid[2],
      size_class(operation.bytes) << 3 | static_cast<uint64_t>(operation.kind),
      reinterpret_cast<uint64_t>(annotation.name),
      std::bit_cast<uint64_t>(annotation.cost.flops),
      std::bit_cast<uint64_t>(annotation.cost.bytes)};
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(words), sizeof words});
}

std::string readable(const std::string& symbol) {
  constexpr size_t kLongest = 120;
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  std::string name = plain && symbol.starts_with("_Z") ? plain.get() : symbol;
  if (name.starts_with("void ")) name.erase(0, 5);
  if (name.size() <= kLongest) return name;

  // Stored profiles hold this suffix, so no other hash may take its place.
  uint64_t suffix = 0;
  for (const char letter : symbol) {
    suffix = (suffix ^ letter) * 0x9e3779b97f4a7c15;
    suffix ^= suffix >> 32;
  }
  return fmt::format("{}...{:08x}", name.substr(0, kLongest), static_cast<uint32_t>(suffix));
}

void describe_kernel(const Operation& kernel, const KernelFacts& facts, const Gpu& gpu,
                     Profile& profile) {
  profile.id = fmt::format("{}<<<({},{},{}),{}>>>", readable(facts.name), kernel.grid[0],
                           kernel.grid[1], kernel.grid[2], kernel.threads);
  const int64_t needed = ceil_div(kernel.blocks(), facts.blocks_per_sm);
  profile.sm_needed = static_cast<int>(std::min<int64_t>(needed, gpu.sm_count));
  profile.wave = int64_t{gpu.sm_count} * facts.blocks_per_sm;
  profile.has_many_waves = kernel.blocks() > profile.wave;
  // Only matmuls and attention stage that much in shared memory.
  profile.demand.bound = kernel.shared_bytes >= 32 << 10 ? Bound::kCompute : Bound::kMemory;
  // NCCL may be linked statically, or launch from a thread of its own.
  if (profile.id.starts_with("nccl")) profile.kind = Kind::kCollective;
}

Profile new_profile(const Operation& operation, const Annotation* annotation, const Driver& driver,
                    const Gpu& gpu) {
  Profile profile;
  profile.kind = operation.kind;
  profile.sm_needed = gpu.sm_count;
  if (operation.kind == Kind::kKernel) {
    describe_kernel(operation, inspect_kernel(driver, operation), gpu, profile);
  } else if (operation.kind == Kind::kGraph) {
    profile.id = fmt::format("graph {}", operation.handle);
  } else {
    profile.cost.bytes = static_cast<double>(size_class(operation.bytes));
    profile.id = fmt::format("{} of {} bytes", operation.kind == Kind::kCopy ? "copy" : "memset",
                             size_class(operation.bytes));
    if (operation.bytes < kLargeTransfer) profile.sm_needed = 1;
    // Its direction decides its speed.
    if (operation.bytes >= kLargeTransfer)
      profile.id += fmt::format(" by {}", static_cast<char*>(operation.handle));
  }
  if (annotation) {
    const auto& [name, kind, cost, unused] = *annotation;
    const std::string call =
        fmt::format("{}({:.0f} flops, {:.0f} bytes): ", name, cost.flops, cost.bytes);
    profile.kind = kind;
    profile.cost = cost;
    profile.id.insert(0, call);
    profile.first_launch_at = call.size();
    // Only a call's first operation is seen here, and its later kernels may be wider.
    if (operation.kind != Kind::kKernel || cost.flops > 1e9) profile.sm_needed = gpu.sm_count;
  }
  if (profile.cost.bytes > 0) profile.demand.bound = bound_of(profile.cost);
  profile.demand.sm_share = static_cast<double>(profile.sm_needed) / gpu.sm_count;
  return profile;
}

Nanos time_between(const Driver& driver, Event first, Event second) {
  float milliseconds = 0;
  driver.cuEventElapsedTime(&milliseconds, first.handle, second.handle);
  return scaled(1ms, milliseconds);
}

}  // namespace

KernelFacts inspect_kernel(const Driver& driver, const Operation& kernel) {
  auto* function = static_cast<CUfunction>(kernel.handle);
  const char* name = nullptr;
  if (driver.cuFuncGetName(&name, function) != CUDA_SUCCESS) {
    // The handle is then a CUkernel, or else the driver is too old to name kernels.
    driver.cuKernelGetName(&name, static_cast<CUkernel>(kernel.handle));
    CUfunction loaded = nullptr;
    driver.cuKernelGetFunction(&loaded, static_cast<CUkernel>(kernel.handle));
    if (loaded) function = loaded;
  }
  int resident = 0;
  driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(
      &resident, function, static_cast<int>(kernel.threads), kernel.shared_bytes);
  return {name ? name : fmt::format("kernel_{}", kernel.handle), std::max(resident, 1)};
}

Profile& Profiler::find(Lock& lock, const Operation& operation, const Annotation* annotation) {
  const uint64_t key = key_of(operation, annotation);
  if (Profile* known = catalog_.find(key)) return *known;
  lock.unlock();
  membership_.note_new_work();
  const Blocked loading(&membership_);
  Profile described = new_profile(operation, annotation, environment_.driver, gpu_);
  lock.lock();
  Profile& added = catalog_.add(key, std::move(described));
  if (annotation) catalog_.add_variant(key_of({}, annotation), added);
  return added;
}

void Profiler::describe(Ticket& ticket, const Operation& operation, const Annotation* annotation) {
  const bool is_alone = !membership_.company().matters();
  // Beside a job, timings would absorb the very slowdown that they are there to reveal.
  const bool is_crowded = membership_.slot().overlap_level >= OverlapLevel::kBrief;
  const bool is_nameless = annotation && !annotation->name;

  Lock lock(mutex_);
  Profile& profile = is_nameless ? catalog_.unknown() : find(lock, operation, annotation);
  if (is_alone) sampler_.observe(is_nameless || profile.is_settled(), environment_.clock.now());
  ticket.record = {&profile, profile.demand};
  if (annotation && annotation->kind == Kind::kLibraryCall) profile.explain(annotation->why_whole);
  ticket.is_sample = profile.wants_timing() && !(is_crowded && profile.is_settled());
  ticket.is_familiar = sampler_.is_satisfied();
}

void Profiler::measure(StreamQueue& queue, Record& record) {
  const Driver& driver = environment_.driver;
  const Nanos duration = time_between(driver, record.start, record.end);
  if (duration <= 0ns) return;
  {
    const Lock lock(mutex_);
    Profile& profile = *record.profile;
    // Gates and partitions only ever lengthen it, as does a job that has pulled the clock down.
    const bool may_be_too_long =
        record.is_reshaped || (profile.is_settled() && membership_.is_holding_slowdown());
    if (!may_be_too_long || duration < profile.demand.duration) catalog_.learn(profile, duration);
  }
  if (!environment_.trace) return;

  // The GPU's clock gives the distance; having seen it finish by now bounds the drift.
  Nanos end = environment_.clock.now();
  if (queue.anchor)
    end = std::min(end, queue.anchor_time + time_between(driver, queue.anchor, record.end));
  queue.anchor_time = std::max(end, record.issued);
  std::swap(queue.anchor, record.end);
  environment_.trace->add_operation({track_, queue.number}, *record.profile,
                                    queue.anchor_time - duration, duration);
}

Profiler::Estimate Profiler::estimate(const Operation& operation, const Annotation* annotation) {
  Lock lock(mutex_);
  const Profile& profile = find(lock, operation, annotation);
  return {annotation ? profile.demand : catalog_.worst_demand(profile), profile.kind,
          profile.is_settled(), profile.wave};
}

void Profiler::note_captured(const Operation& kernel, Nanos duration) {
  Lock lock(mutex_);
  Profile& profile = find(lock, kernel, nullptr);
  profile.longest_captured = std::max(profile.longest_captured, duration);
}

std::optional<Nanos> Profiler::longest_duration(const Annotation& call) {
  const Lock lock(mutex_);
  return catalog_.longest_variant(key_of({}, &call));
}

void Profiler::explain(Profile& profile, const char* why_whole) {
  const Lock lock(mutex_);
  profile.explain(why_whole);
}

void Profiler::mark_cut(const Annotation& call) {
  const Lock lock(mutex_);
  catalog_.mark_cut(key_of({}, &call));
}

void Profiler::forget(const Operation& operation) {
  const Lock lock(mutex_);
  catalog_.unlearn(key_of(operation, nullptr));
}

void Profiler::export_to(SavedKernels& saved) {
  const Lock lock(mutex_);
  catalog_.export_to(saved);
}

void Profiler::start_track(std::string_view name) {
  track_ = static_cast<uint32_t>(random_id() >> 44) + 1;
  if (environment_.trace) environment_.trace->name_client(track_, name);
}

void Profiler::report(Nanos time) {
  Slot& slot = membership_.slot();
  if (const Mask gate = slot.gate; environment_.trace && gate != traced_gate_) {
    environment_.trace->add_gate_change(track_, traced_gate_ = gate, time);
  }
  if (time - last_report_ < timing::kIdlePoll) return;
  last_report_ = time;
  if (const std::pair memory(membership_.memory(), slot.swap.swapped.load());
      environment_.trace && memory != traced_memory_) {
    const auto [allocated, swapped] = traced_memory_ = memory;
    environment_.trace->add_memory_change(track_, allocated - std::min(swapped, allocated), swapped,
                                          time);
  }

  const bool may_be_cut = membership_.company().has_higher;
  const Lock lock(mutex_);
  for (size_t rank = 0; rank < slot.longest.size(); ++rank) {
    const Profile* profile = catalog_.longest()[rank];
    if (!profile) continue;
    const bool is_long =
        profile->demand.duration > SLUICE_SLICES_LEFT_WHOLE * timing::kGateInterval;
    slot.treatments[rank].is_cut = profile->is_cut;
    slot.treatments[rank].why_whole.store(
        is_long && may_be_cut && profile->why_whole ? profile->why_whole : "");
    if (slot.longest[rank].duration.load() == profile->demand.duration) continue;
    slot.longest[rank].name.store(profile->id);
    slot.longest[rank].duration = profile->demand.duration;
  }
}

}  // namespace sluice::share
