#include "runtime/bound_plan.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "runtime/segments.h"
#include "support/error.h"

namespace sluice::runtime {
namespace {

using Source = Plan::Source;

// A replay is itself up to three launches.
constexpr int kMinRecordedSteps = 5;
// A result that a library allocates in a recording takes up that memory between runs too.
constexpr size_t kMaxRecordedResultBytes = size_t{32} << 20;
// What replays may copy: for a whole plan, and for a step, which is about as long as its launch.
constexpr size_t kMaxCopiedBytes = size_t{64} << 20;
constexpr size_t kCopiedBytesPerStep = size_t{2} << 20;
// The scheduler spaces a recording's gates by what it has timed before.
constexpr int kRunsForTheScheduler = 5;

TensorSpec spec_of(const loop::FixedLayout& layout, std::span<const int64_t> symbols) {
  return {layout.dtype, evaluate(layout.sizes, symbols), evaluate(layout.strides, symbols)};
}

}  // namespace

// Enqueues steps, given the memory of a run by storage.
class BoundPlan::Frame {
 public:
  Frame(const BoundPlan& bound, std::span<Memory> memory, Stream stream)
      : bound_(bound),
        device_(*bound.plan_.environment().device),
        memory_(memory),
        stream_(stream) {}

  void run(const Segment& segment) {
    for (int i = segment.first; i < segment.end; ++i) {
      const Step& step = bound_.steps_[i];
      std::visit([this](const auto& work) { enqueue(work); }, step.work);
      for (const int storage : step.dropped_after) memory_[storage] = {};
    }
  }

 private:
  // The allocation that holds a storage, and the storage's address.
  std::pair<const Memory&, char*> locate(int storage) const {
    const Plan::Storage& planned = bound_.plan_.storages()[storage];
    const auto [holder, offset] = bound_.places_[storage];
    const Memory& memory = planned.source == Source::kConstant ? planned.constant : memory_[holder];
    return {memory, static_cast<char*>(memory.data) + offset};
  }

  Memory memory_at(const Place& place) const {
    const auto [memory, start] = locate(place.storage);
    return {start + place.offset, memory.owner};
  }

  void enqueue(const KernelStep& step) {
    if (step.launch.tasks == 0) return;
    arguments_.clear();
    for (const int storage : step.storages) {
      arguments_.push_back(std::bit_cast<int64_t>(locate(storage).second));
    }
    arguments_.insert(arguments_.end(), step.sizes.begin(), step.sizes.end());
    try {
      device_.launch(step.launch, arguments_, stream_);
    } catch (const InputError& error) {
      fail("{}{}", error.what(), step.facts->blame());
    }
  }

  void enqueue(const CallStep& step) {
    if (!step.routine) return;
    std::vector<Memory> operands, results(step.results.size());
    for (const Place& place : step.operands) operands.push_back(memory_at(place));
    for (size_t i = 0; !step.allocates && i < results.size(); ++i) {
      if (step.results[i] >= 0) results[i] = memory_at({step.results[i]});
    }
    step.routine(operands, results, stream_);
    for (size_t i = 0; step.allocates && i < results.size(); ++i) {
      if (step.results[i] >= 0) keep(std::move(results[i]), step.results[i]);
    }
  }

  // A result that outlives a recorded segment has its memory already.
  void keep(Memory result, int storage) {
    if (!memory_[storage].owner) {
      memory_[storage] = std::move(result);
      return;
    }
    const Copy copy{memory_[storage].data, result.data, bound_.specs_[storage].span_bytes()};
    device_.copy_all({&copy, 1}, stream_);
  }

  const BoundPlan& bound_;
  Device& device_;
  std::span<Memory> memory_;
  Stream stream_;
  Ints arguments_;
};

BoundPlan::BoundPlan(const Plan& plan, std::span<const int64_t> symbols, SliceLimits limits)
    : plan_(plan), limits_(limits) {
  const std::vector<loop::Step>& steps = plan.schedule().steps;
  for (int i = 0; i < std::ssize(steps); ++i) {
    if (std::holds_alternative<loop::Kernel>(steps[i])) {
      steps_.emplace_back(bind(i, symbols));
    } else {
      steps_.emplace_back(bind(*std::get<const loop::ExternCall*>(steps[i]), symbols));
    }
  }
  find_specs(symbols);
  make_segments();
}

BoundPlan::KernelStep BoundPlan::bind(int step, std::span<const int64_t> symbols) const {
  const auto& [code, function, facts] = plan_.kernel(step, symbols);
  KernelStep bound{.facts = &facts};
  bound.launch = {
      .function = function,
      .tasks = code.tasks.evaluate(symbols),
      .threads = code.threads,
      .cluster = code.cluster,
      .serial = code.serial,
      .buffer_count = static_cast<int>(code.buffers.size()),
      .work = facts.work.evaluate(symbols),
      .slice_seconds = limits_.kernel_seconds,
      // The scheduler can put no gate between launches that overlap.
      .may_overlap = plan_.environment().overlap_launches && limits_.kernel_seconds == 0,
      .bad_index = plan_.bad_index_flag(step)};
  for (const loop::Buffer* buffer : code.buffers) bound.storages.push_back(buffer->id);
  bound.sizes = evaluate(code.sizes, symbols);
  if (bound.launch.tasks == 0) return bound;

  // A kernel reads element 0 in place of a bad index, and here there is none.
  for (const graph::Size& extent : facts.indexed_extents) {
    if (extent.evaluate(symbols) == 0 && facts.row.evaluate(symbols) != 0)
      fail("index out of range{}: the indexed axis is empty", facts.blame());
  }
  return bound;
}

BoundPlan::CallStep BoundPlan::bind(const loop::ExternCall& extern_call,
                                    std::span<const int64_t> symbols) const {
  Library& library = *plan_.environment().library;
  Call call{extern_call.op, extern_call.attributes, extern_call.epilogue};
  CallStep bound{.allocates = library.allocates_results(extern_call)};
  call.slice_seconds = limits_.call_seconds;
  for (const auto& [buffer, layout] : extern_call.operands) {
    call.operands.push_back(spec_of(layout, symbols));
    call.is_constant.push_back(buffer->constant.has_value());
    const size_t offset = layout.offset.evaluate(symbols) * size_of(layout.dtype);
    bound.operands.push_back({buffer->storage->id, offset});
  }
  for (const loop::Buffer* result : extern_call.results) {
    if (result && result->overwrites) {
      bound.mutated.push_back(result->storage->id);
      result = nullptr;
    }
    call.results.push_back(result ? spec_of(result->layout, symbols) : TensorSpec{{}, {0}, {1}});
    bound.results.push_back(result ? result->id : -1);
    bound.is_recordable &=
        !bound.allocates || call.results.back().span_bytes() <= kMaxRecordedResultBytes;
  }
  if (const auto* callee = std::get_if<graph::Callee>(&call.attributes)) {
    call.sizes = evaluate(callee->sizes, symbols);
    for (const int result : bound.results) call.is_used.push_back(result >= 0);
  } else if (call.results[0].span_bytes() == 0) {
    return bound;
  }
  bound.is_recordable &= library.is_capturable(call);
  bound.routine = library.prepare(call);
  return bound;
}

void BoundPlan::find_specs(std::span<const int64_t> symbols) {
  const loop::Program& program = plan_.program();
  const std::vector<Plan::Storage>& storages = plan_.storages();
  specs_.resize(storages.size());
  for (int id = 0; id < std::ssize(storages); ++id) {
    places_.push_back({id});
    if (storages[id].source == Source::kUnused) continue;
    specs_[id] = spec_of(program.buffers[id]->layout, symbols);
    checked_numel(specs_[id].sizes);
  }
  for (const loop::Buffer* input : program.inputs) inputs_.push_back(specs_[input->id]);
  for (const auto& [buffer, layout] : program.outputs) {
    outputs_.push_back(spec_of(layout, symbols));
    const int id = buffer->storage->id;
    if (storages[id].source == Source::kOutput) specs_[id] = outputs_.back();
  }
}

void BoundPlan::make_segments() {
  const Environment& environment = plan_.environment();
  const bool replays = environment.replay && environment.device->target().is_gpu;
  std::vector<bool> is_alone;
  for (const Step& step : steps_) {
    const auto* call = std::get_if<CallStep>(&step.work);
    is_alone.push_back(replays && call && !call->is_recordable);
  }
  std::vector<Lifetime> lifetimes;
  for (size_t id = 0; id < specs_.size(); ++id) {
    const Plan::Storage& storage = plan_.storages()[id];
    if (storage.last_step < 0 || storage.source == Source::kConstant) continue;
    lifetimes.push_back({specs_[id].span_bytes(),
                         storage.source == Source::kInput ? -1 : storage.first_step,
                         storage.is_output ? static_cast<int>(steps_.size()) : storage.last_step});
  }

  int first = 0;
  for (const int end : cut_segments(lifetimes, is_alone)) {
    Segment& segment = segments_.emplace_back(Segment{std::exchange(first, end), end});
    const int length = segment.end - segment.first;
    const bool is_recorded = replays && length >= kMinRecordedSteps;
    place_storages(segment, is_recorded);
    if (!is_recorded) continue;
    segment.replayer = std::make_unique<Replayer>(
        environment, ports_of(segment),
        length * std::min(kCopiedBytesPerStep, kMaxCopiedBytes / steps_.size()),
        limits_.kernel_seconds > 0 ? kRunsForTheScheduler : 1);
  }
}

void BoundPlan::place_storages(Segment& segment, bool is_recorded) {
  const auto is_inside = [&](int step) { return step >= segment.first && step < segment.end; };
  std::vector<int> temporaries;
  std::vector<Lifetime> lifetimes;
  for (int id = 0; id < std::ssize(specs_); ++id) {
    const Plan::Storage& storage = plan_.storages()[id];
    if (storage.source == Source::kConstant) continue;
    const bool starts = storage.source != Source::kInput && is_inside(storage.first_step);
    const bool ends = !storage.is_output && is_inside(storage.last_step);
    const bool is_given = storage.source == Source::kCall &&
                          std::get<CallStep>(steps_[storage.first_step].work).routine;
    if (starts && ends && is_given) {
      steps_[storage.last_step].dropped_after.push_back(id);
    } else if (starts && ends) {
      temporaries.push_back(id);
      lifetimes.push_back({specs_[id].span_bytes(), storage.first_step, storage.last_step});
    } else if (starts && (is_recorded || !is_given)) {
      segment.allocated_before.push_back(id);
    } else if (ends) {
      segment.dropped_after.push_back(id);
    }
  }
  const MemoryPlan arena = plan_memory(lifetimes);
  segment.arena = {DType::kUInt8, {static_cast<int64_t>(arena.bytes)}, {1}};
  for (size_t i = 0; i < temporaries.size(); ++i) {
    places_[temporaries[i]] = {arena_storage(), arena.offsets[i]};
  }
  segment.dropped_after.push_back(arena_storage());
}

std::vector<Replayer::Port> BoundPlan::ports_of(const Segment& segment) const {
  using Use = Replayer::Port::Use;
  std::set<int> used, stored;
  for (int i = segment.first; i < segment.end; ++i) {
    if (const auto* call = std::get_if<CallStep>(&steps_[i].work)) {
      for (const Place& operand : call->operands) used.insert(operand.storage);
      stored.insert(call->mutated.begin(), call->mutated.end());
      continue;
    }
    const auto& kernel = std::get<KernelStep>(steps_[i].work);
    used.insert(kernel.storages.begin(), kernel.storages.end());
    stored.insert(kernel.facts->stored.begin(), kernel.facts->stored.end());
  }
  std::vector<Replayer::Port> ports = {{arena_storage(), segment.arena, Use::kScratch}};
  for (const int id : segment.allocated_before) ports.push_back({id, specs_[id], Use::kWritten});
  for (const int id : used) {
    const Plan::Storage& storage = plan_.storages()[id];
    const bool is_older = storage.source == Source::kInput || storage.first_step < segment.first;
    if (!is_older || storage.source == Source::kConstant) continue;
    ports.push_back({id, specs_[id], stored.contains(id) ? Use::kUpdated : Use::kRead});
  }
  return ports;
}

BoundPlan::Outcome BoundPlan::run(std::vector<Memory> inputs, Stream stream) const {
  const loop::Program& program = plan_.program();
  Host& host = *plan_.environment().host;
  std::vector<Memory> memory(arena_storage() + 1);
  for (size_t i = 0; i < inputs.size(); ++i) memory[program.inputs[i]->id] = std::move(inputs[i]);

  Outcome outcome;
  for (const Segment& segment : segments_) {
    for (const int id : segment.allocated_before) memory[id] = host.allocate(specs_[id], stream);
    if (segment.arena.sizes[0] > 0) memory[arena_storage()] = host.allocate(segment.arena, stream);
    const auto steps = [&](std::span<Memory> placed, Stream queue) {
      Frame(*this, placed, queue).run(segment);
    };
    host.unlocked([&] {
      if (segment.replayer && segment.replayer->try_run(memory, stream, steps)) {
        outcome.replayed = true;
      } else {
        steps(memory, stream);
      }
    });
    for (const int id : segment.dropped_after) memory[id] = {};
  }

  for (size_t i = 0; i < outputs_.size(); ++i) {
    const int id = program.outputs[i].buffer->storage->id;
    Memory output = memory[id].owner ? std::move(memory[id]) : host.allocate(specs_[id], stream);
    outcome.outputs.push_back(
        outputs_[i] == specs_[id] ? std::move(output) : host.view(std::move(output), outputs_[i]));
  }
  return outcome;
}

}  // namespace sluice::runtime
