#pragma once

#include <memory>
#include <variant>
#include <vector>

#include "runtime/plan.h"
#include "runtime/replay.h"

namespace sluice::runtime {

// A plan for one set of sizes: its launches, its routines and where its memory lies.
class BoundPlan {
 public:
  struct Outcome {
    std::vector<Memory> outputs;
    bool replayed = false;  // In whole or in part.
  };

  BoundPlan(const Plan& plan, std::span<const int64_t> symbols, SliceLimits limits);

  Outcome run(std::vector<Memory> inputs, Stream stream) const;

  const std::vector<TensorSpec>& inputs() const { return inputs_; }
  const std::vector<TensorSpec>& outputs() const { return outputs_; }

 private:
  struct Place {
    int storage;
    size_t offset = 0;
  };
  struct KernelStep {
    Launch launch;
    std::vector<int> storages;
    Ints sizes;
    const KernelFacts* facts = nullptr;
  };
  struct CallStep {
    Routine routine;  // Null if there is nothing to do.
    std::vector<Place> operands;
    std::vector<int> results;  // -1 for one that nothing uses.
    std::vector<int> mutated;  // The storages of the operands that it changes.
    bool allocates = false;
    bool is_recordable = true;
  };
  struct Step {
    std::variant<KernelStep, CallStep> work;
    std::vector<int> dropped_after;  // Results of calls.
  };
  // See segments.h. Temporaries that no other segment uses share its arena.
  struct Segment {
    int first = 0, end = 0;
    TensorSpec arena;
    std::vector<int> allocated_before, dropped_after;
    std::unique_ptr<Replayer> replayer;  // Unless it runs launch by launch.
  };
  class Frame;

  KernelStep bind(int step, std::span<const int64_t> symbols) const;
  CallStep bind(const loop::ExternCall& call, std::span<const int64_t> symbols) const;
  void find_specs(std::span<const int64_t> symbols);
  void make_segments();
  void place_storages(Segment& segment, bool is_recorded);
  std::vector<Replayer::Port> ports_of(const Segment& segment) const;
  // Where the current segment's arena is among a run's memory.
  int arena_storage() const { return static_cast<int>(specs_.size()); }

  const Plan& plan_;
  SliceLimits limits_;
  std::vector<TensorSpec> inputs_, outputs_;
  std::vector<Step> steps_;
  std::vector<Segment> segments_;
  // By buffer id.
  std::vector<TensorSpec> specs_;
  std::vector<Place> places_;
};

}  // namespace sluice::runtime
