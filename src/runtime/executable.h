#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/host.h"
#include "runtime/library.h"

namespace sluice::loop {
struct Schedule;
}

namespace sluice::runtime {

class Device;
struct SavedPlan;

struct Environment {
  std::shared_ptr<Device> device;
  std::shared_ptr<Host> host;        // If null, the device's own allocator.
  std::shared_ptr<Library> library;  // May be null if the schedule has no calls.
  bool replay = true;                // Replay a CUDA graph once sizes repeat.
  bool overlap_launches = true;      // A kernel may be launched while the one before it ends.
  // For runs from host memory, one at a time: a GPU then outlives an index out of range.
  bool flags_bad_indices = false;
};

// A compiled graph, for any values of its symbols. Several threads may run it at once.
class Executable {
 public:
  // Builds the kernels, or finds them in the cache.
  Executable(loop::Schedule schedule, Environment environment);
  Executable(SavedPlan saved, Environment environment);
  ~Executable();

  // Enqueues the whole plan on `stream`. Inputs lie as the graph says, and each is dropped after
  // its last use. Gives a fresh tensor for each output that does not overwrite an input.
  std::vector<Memory> run(std::vector<Memory> inputs, std::span<const int64_t> symbols,
                          Stream stream) const;

  // From and to host memory, for a graph whose inputs and outputs are row-major and apart. The
  // inputs' shapes bind the symbols; an InputError names one that does not fit.
  std::vector<Tensor> run(std::span<const Tensor> inputs) const;
  // The same with the symbols given. The inputs must have the types that follow from them.
  std::vector<Tensor> run(std::span<const Tensor> inputs, std::span<const int64_t> symbols) const;

  // How many runs replayed a CUDA graph.
  int64_t replays() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice::runtime
