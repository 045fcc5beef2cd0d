#pragma once

#include <map>
#include <mutex>
#include <variant>
#include <vector>

#include "runtime/device.h"
#include "runtime/executable.h"

// The two halves of an executable: what holds for all sizes, and what is worked out for each.
namespace sluice::runtime {

// One for each kernel among the steps, with 32-bit indices if the symbols' hints allow them.
std::vector<KernelCode> generate_kernels(const loop::Schedule& schedule, const Device& device);

// A schedule with its kernels built and its constants on the device.
class Plan {
 public:
  // Where a storage's memory comes from.
  enum class Source : uint8_t { kUnused, kInput, kConstant, kArena, kOutput, kCall };
  struct Storage {
    Source source = Source::kUnused;
    int first_step = -1;
    int last_step = -1;
    bool is_output = false;
    Memory constant;
  };
  struct BuiltKernel {
    KernelCode code;
    void* function = nullptr;
  };

  Plan(loop::Schedule schedule, Environment environment);

  const loop::Schedule& schedule() const { return schedule_; }
  const loop::Program& program() const { return *schedule_.program; }
  const Environment& environment() const { return environment_; }
  // By buffer id.
  const std::vector<Storage>& storages() const { return storages_; }
  // The kernel of a step. One with 64-bit indices is built when sizes first need it.
  const BuiltKernel& kernel(int step, std::span<const int64_t> symbols) const;

 private:
  void build_kernels();
  void find_lifetimes();
  void load_constants();

  loop::Schedule schedule_;
  Environment environment_;
  std::vector<Storage> storages_;
  std::map<int, BuiltKernel> kernels_;
  mutable std::mutex wide_mutex_;
  mutable std::map<int, BuiltKernel> wide_kernels_;
};

// A plan for one set of sizes.
class BoundPlan {
 public:
  BoundPlan(const Plan& plan, std::span<const int64_t> symbols);

  // Memory is allocated for `stream` and work enqueued on `queue`, which differs while recording.
  std::vector<Memory> run(std::vector<Memory> inputs, Stream stream, Stream queue) const;

  const std::vector<TensorSpec>& inputs() const { return inputs_; }
  const std::vector<TensorSpec>& outputs() const { return outputs_; }
  // The bytes that a recording would hold, or nothing if a step can't be recorded.
  std::optional<size_t> recording_bytes() const;
  size_t step_count() const { return steps_.size(); }

 private:
  struct Place {
    int storage;
    size_t offset = 0;
  };
  struct KernelStep {
    Launch launch;
    std::vector<int> storages;
    Ints sizes;
  };
  struct CallStep {
    Routine routine;  // Null if there is nothing to do.
    std::vector<Place> operands;
    std::vector<int> results;  // -1 for one that nothing uses.
    bool allocates = false;
  };
  struct Step {
    std::variant<KernelStep, CallStep> work;
    std::vector<int> allocated_before, dropped_after;
  };
  class Frame;

  KernelStep bind(const loop::Kernel& kernel, int step, std::span<const int64_t> symbols) const;
  CallStep bind(const loop::ExternCall& call, std::span<const int64_t> symbols);
  void place_storages(std::span<const int64_t> symbols);

  const Plan& plan_;
  std::vector<TensorSpec> inputs_, outputs_;
  std::vector<Step> steps_;
  // By buffer id.
  std::vector<TensorSpec> specs_;
  std::vector<size_t> arena_offsets_;
  size_t arena_bytes_ = 0;
  size_t largest_call_result_ = 0;
  bool capturable_ = true;
};

}  // namespace sluice::runtime
