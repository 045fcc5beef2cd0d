#include <algorithm>
#include <bit>

#include "runtime/memory_plan.h"
#include "runtime/plan.h"
#include "support/error.h"

namespace sluice::runtime {
namespace {

using Source = Plan::Source;

TensorSpec spec_of(const loop::FixedLayout& layout, std::span<const int64_t> symbols) {
  return {layout.dtype, evaluate(layout.sizes, symbols), evaluate(layout.strides, symbols)};
}

}  // namespace

// The memory of one run.
class BoundPlan::Frame {
 public:
  Frame(const BoundPlan& bound, std::vector<Memory> inputs, Stream stream, Stream queue)
      : bound_(bound),
        environment_(bound.plan_.environment()),
        stream_(stream),
        queue_(queue),
        memory_(bound.specs_.size()) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      memory_[bound.plan_.program().inputs[i]->id] = std::move(inputs[i]);
    }
    if (bound.arena_bytes_ == 0) return;
    // Recordings share memory, and few sizes of arena keep it from growing with each new shape.
    const size_t bytes = queue == stream ? bound.arena_bytes_ : std::bit_ceil(bound.arena_bytes_);
    arena_ = environment_.host->allocate({DType::kUInt8, {int64_t(bytes)}, {1}}, stream);
  }

  void run(const Step& step) {
    for (const int storage : step.allocated_before) allocate(storage);
    std::visit([this](const auto& work) { enqueue(work); }, step.work);
    for (const int storage : step.dropped_after) memory_[storage] = {};
  }

  Memory take_output(int storage, const TensorSpec& spec) {
    if (!memory_[storage].owner) allocate(storage);
    if (spec == bound_.specs_[storage]) return std::move(memory_[storage]);
    return environment_.host->view(std::move(memory_[storage]), spec);
  }

 private:
  void allocate(int storage) {
    memory_[storage] = environment_.host->allocate(bound_.specs_[storage], stream_);
  }

  // The allocation that holds a storage, and where in it that starts.
  std::pair<const Memory&, size_t> locate(int storage) const {
    const Plan::Storage& planned = bound_.plan_.storages()[storage];
    if (planned.source == Source::kArena) return {arena_, bound_.arena_offsets_[storage]};
    return {planned.source == Source::kConstant ? planned.constant : memory_[storage], 0};
  }

  Memory memory_at(const Place& place) const {
    const auto [memory, start] = locate(place.storage);
    return {static_cast<char*>(memory.data) + start + place.offset, memory.owner};
  }

  void enqueue(const KernelStep& step) {
    if (step.launch.tasks == 0) return;
    arguments_.clear();
    for (const int storage : step.storages) {
      const auto [memory, start] = locate(storage);
      arguments_.push_back(std::bit_cast<int64_t>(memory.data) + start);
    }
    arguments_.insert(arguments_.end(), step.sizes.begin(), step.sizes.end());
    environment_.device->launch(step.launch, arguments_, queue_);
  }

  void enqueue(const CallStep& step) {
    std::vector<Memory> operands, results(step.results.size());
    for (const Place& place : step.operands) operands.push_back(memory_at(place));
    for (size_t i = 0; i < results.size(); ++i) {
      if (step.results[i] < 0) continue;
      if (step.allocates && !step.routine) allocate(step.results[i]);
      if (!step.allocates) results[i] = memory_at({step.results[i]});
    }
    if (!step.routine) return;
    step.routine(operands, results, queue_);
    for (size_t i = 0; step.allocates && i < results.size(); ++i) {
      if (step.results[i] >= 0) memory_[step.results[i]] = std::move(results[i]);
    }
  }

  const BoundPlan& bound_;
  const Environment& environment_;
  Stream stream_, queue_;
  std::vector<Memory> memory_;  // By buffer id.
  Memory arena_;
  Ints arguments_;
};

BoundPlan::BoundPlan(const Plan& plan, std::span<const int64_t> symbols) : plan_(plan) {
  const std::vector<loop::Step>& steps = plan.schedule().steps;
  for (int i = 0; i < std::ssize(steps); ++i) {
    if (const auto* kernel = std::get_if<loop::Kernel>(&steps[i])) {
      steps_.push_back({bind(*kernel, i, symbols)});
    } else {
      steps_.push_back({bind(*std::get<const loop::ExternCall*>(steps[i]), symbols)});
    }
  }
  place_storages(symbols);
}

BoundPlan::KernelStep BoundPlan::bind(const loop::Kernel& kernel, int step,
                                      std::span<const int64_t> symbols) const {
  const auto& [code, function] = plan_.kernel(step, symbols);
  KernelStep bound;
  bound.launch = {.function = function,
                  .tasks = code.tasks.evaluate(symbols),
                  .threads = code.threads,
                  .cluster = code.cluster,
                  .serial = code.serial,
                  .buffer_count = static_cast<int>(code.buffers.size()),
                  .work = work_of(kernel, symbols)};
  for (const loop::Buffer* buffer : code.buffers) bound.storages.push_back(buffer->id);
  bound.sizes = evaluate(code.sizes, symbols);
  if (bound.launch.tasks == 0) return bound;

  // A kernel reads element 0 in place of a bad index, and here there is none.
  for (const loop::Expr expr : kernel.expressions()) {
    if (expr->kind == loop::ExprNode::Kind::kChecked && !expr->guard &&
        expr->index.offset().evaluate(symbols) == 0 &&
        graph::product(kernel.inner).evaluate(symbols) != 0) {
      fail("index out of range: the indexed axis is empty");
    }
  }
  return bound;
}

BoundPlan::CallStep BoundPlan::bind(const loop::ExternCall& extern_call,
                                    std::span<const int64_t> symbols) {
  Library& library = *plan_.environment().library;
  Call call{extern_call.op, extern_call.attributes, extern_call.epilogue};
  CallStep bound{.allocates = library.allocates_results(call.op)};
  for (const auto& [buffer, layout] : extern_call.operands) {
    call.operands.push_back(spec_of(layout, symbols));
    call.is_constant.push_back(buffer->constant.has_value());
    const size_t offset = layout.offset.evaluate(symbols) * size_of(layout.dtype);
    bound.operands.push_back({buffer->storage->id, offset});
  }
  for (const loop::Buffer* result : extern_call.results) {
    call.results.push_back(result ? spec_of(result->layout, symbols) : TensorSpec{{}, {0}, {1}});
    bound.results.push_back(result ? result->id : -1);
    largest_call_result_ = std::max(largest_call_result_, call.results.back().span_bytes());
  }
  if (const auto* callee = std::get_if<graph::Callee>(&call.attributes)) {
    call.sizes = evaluate(callee->sizes, symbols);
    for (const loop::Buffer* result : extern_call.results) call.is_used.push_back(result);
  } else if (call.results[0].span_bytes() == 0) {
    return bound;
  }
  capturable_ &= library.is_capturable(call);
  bound.routine = library.prepare(call);
  return bound;
}

void BoundPlan::place_storages(std::span<const int64_t> symbols) {
  const loop::Program& program = plan_.program();
  const std::vector<Plan::Storage>& storages = plan_.storages();
  specs_.resize(storages.size());
  std::vector<int> temporaries;
  std::vector<Lifetime> lifetimes;
  for (int id = 0; id < std::ssize(storages); ++id) {
    const Plan::Storage& storage = storages[id];
    if (storage.source == Source::kUnused) continue;
    specs_[id] = spec_of(program.buffers[id]->layout, symbols);
    checked_numel(specs_[id].sizes);
    if (storage.source == Source::kArena) {
      temporaries.push_back(id);
      lifetimes.push_back({specs_[id].span_bytes(), storage.first_step, storage.last_step});
    } else if (storage.source == Source::kOutput && storage.first_step >= 0) {
      steps_[storage.first_step].allocated_before.push_back(id);
    } else if (!storage.is_output && storage.last_step >= 0) {
      steps_[storage.last_step].dropped_after.push_back(id);
    }
  }
  const MemoryPlan arena = plan_memory(lifetimes);
  arena_bytes_ = arena.bytes;
  arena_offsets_.resize(storages.size());
  for (size_t i = 0; i < temporaries.size(); ++i) arena_offsets_[temporaries[i]] = arena.offsets[i];

  for (const loop::Buffer* input : program.inputs) inputs_.push_back(specs_[input->id]);
  for (const auto& [buffer, layout] : program.outputs) {
    outputs_.push_back(spec_of(layout, symbols));
    const int id = buffer->storage->id;
    if (storages[id].source == Source::kOutput) specs_[id] = outputs_.back();
  }
}

std::vector<Memory> BoundPlan::run(std::vector<Memory> inputs, Stream stream, Stream queue) const {
  Frame frame(*this, std::move(inputs), stream, queue);
  for (const Step& step : steps_) frame.run(step);
  std::vector<Memory> outputs;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const loop::Buffer* storage = plan_.program().outputs[i].buffer->storage;
    outputs.push_back(frame.take_output(storage->id, outputs_[i]));
  }
  return outputs;
}

std::optional<size_t> BoundPlan::recording_bytes() const {
  // A library's own results come and go, and a few are live at a time.
  return capturable_ ? std::optional(arena_bytes_ + 3 * largest_call_result_) : std::nullopt;
}

}  // namespace sluice::runtime
