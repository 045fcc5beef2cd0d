#pragma once

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "runtime/device.h"
#include "runtime/executable.h"

// The half of an executable that holds for all sizes. bound_plan.h has the other.
namespace sluice::runtime {

// One for each kernel among the steps, with 32-bit indices if the symbols' hints allow them.
std::vector<KernelCode> generate_kernels(const loop::Schedule& schedule, const Device& device);

// What a run needs to know of a kernel's loop IR.
struct KernelFacts {
  loop::SymbolicWork work;
  graph::Size row;               // The iterations of its inner loops.
  graph::Shape indexed_extents;  // Of the axes that it always indexes by data.
  std::set<std::string> indexing_nodes;
  std::vector<int> stored;  // The storages that it writes.

  // Where an index was out of range, to end a message with.
  std::string blame() const;
};

KernelFacts facts_of(const loop::Kernel& kernel);

// A schedule with its kernels built and its constants on the device.
class Plan {
 public:
  // Where a storage's memory comes from.
  enum class Source : uint8_t { kUnused, kInput, kConstant, kTemporary, kOutput, kCall };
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
    KernelFacts facts;
  };

  // Builds the kernels, unless they are given, by step.
  Plan(loop::Schedule schedule, Environment environment,
       std::optional<std::map<int, BuiltKernel>> kernels = {});

  const loop::Schedule& schedule() const { return schedule_; }
  const loop::Program& program() const { return *schedule_.program; }
  const Environment& environment() const { return environment_; }
  // By buffer id.
  const std::vector<Storage>& storages() const { return storages_; }
  // The kernel of a step. One with 64-bit indices is built when sizes first need it.
  const BuiltKernel& kernel(int step, std::span<const int64_t> symbols) const;

  // What a step's kernel sets at an index out of range, or null.
  int* bad_index_flag(int step) const { return bad_indices_ ? &bad_indices_[step] : nullptr; }
  // Once a run has ended: clears the flags, and blames the first kernel that set one.
  void check_indices() const;

 private:
  void build_kernels();
  void find_lifetimes();
  void load_constants();

  loop::Schedule schedule_;
  Environment environment_;
  std::vector<Storage> storages_;
  bool came_built_;
  std::map<int, BuiltKernel> kernels_;
  std::shared_ptr<int[]> bad_indices_;  // By step.
  mutable std::mutex wide_mutex_;
  mutable std::map<int, BuiltKernel> wide_kernels_;
};

}  // namespace sluice::runtime
