#include "loop/schedule.h"

#include <algorithm>
#include <map>

#include "loop/fusion.h"
#include "loop/split.h"
#include "support/error.h"

namespace sluice::loop {
namespace {

// A node moves back at most this many steps to share a read, as its buffer then lives longer.
constexpr int kMaxHoist = 16;
constexpr int64_t kMaxBatchedElements = 4096;
constexpr size_t kMaxBatchedNodes = 16;

// The operations that an output or an effect needs, and that have elements to compute.
std::vector<Operation> live_operations(const Program& program) {
  std::vector<bool> needed(program.buffers.size());
  for (const BufferView& output : program.outputs) needed[output.buffer->id] = true;
  for (const Buffer* input : program.updated_inputs) needed[input->id] = true;
  std::vector<Operation> live;
  for (auto it = program.operations.rbegin(); it != program.operations.rend(); ++it) {
    const auto* call = std::get_if<const ExternCall*>(&*it);
    const auto* callee = call ? std::get_if<graph::Callee>(&(*call)->attributes) : nullptr;
    const auto is_needed = [&](const Buffer* buffer) -> bool { return needed[buffer->id]; };
    if (!(callee && callee->has_effects) && std::ranges::none_of(writes_of(*it), is_needed))
      continue;
    for (const Buffer* buffer : reads_of(*it)) needed[buffer->id] = true;
    if (call || graph::product(std::get<const ComputedBuffer*>(*it)->ranges) != 0) {
      live.push_back(*it);
    }
  }
  std::ranges::reverse(live);
  return live;
}

// Takes the operations in order, and gives each a slot in the final order. A node may join an
// earlier slot if nothing that it depends on comes later, and a slot may sink into a later one if
// nothing between depends on it. So no search for cycles is needed, and the time is linear.
class Scheduler {
 public:
  Scheduler(Program& program, const ScheduleOptions& options)
      : program_(program),
        options_(options),
        slot_of_(program.buffers.size(), kNowhere),
        readers_(program.buffers.size()) {}

  void add(const Operation& operation) {
    const std::vector<const Buffer*> reads = reads_of(operation);
    int slot = std::ssize(slots_);
    if (const auto* call = std::get_if<const ExternCall*>(&operation)) {
      slots_.push_back({.call = *call});
    } else {
      slot = place(*std::get<const ComputedBuffer*>(operation), reads);
    }
    for (const Buffer* buffer : writes_of(operation)) {
      slot_of_[buffer->id] = slot;
      if (buffer->overwrites) overwriters_[buffer->overwrites] = slot;
    }
    for (const Buffer* buffer : reads) readers_[buffer->id].push_back(slot);
    if (options_.fuse && slots_[slot].group) sink_producers(slot, operation, reads);
  }

  void finish(Schedule& schedule) {
    std::vector<bool> leaves(program_.buffers.size());
    for (const BufferView& output : program_.outputs) leaves[output.buffer->id] = true;
    for (const Buffer* input : program_.updated_inputs) leaves[input->id] = true;
    for (int id = 0; id < std::ssize(readers_); ++id) {
      for (const int reader : readers_[id]) {
        if (current(reader) != current(slot_of_[id])) leaves[id] = true;
      }
    }
    for (const auto& [pair, refusal] : refusals_) {
      if (current(slot_of_[pair.first]) == current(slot_of_[pair.second])) continue;
      schedule.refusals.push_back(refusal);
    }
    for (const Slot& slot : slots_) {
      if (slot.call) schedule.steps.emplace_back(slot.call);
      if (!slot.group) continue;
      Kernel whole = slot.group->kernel();
      std::erase_if(whole.stores, [&](const Store& store) { return !leaves[store.buffer->id]; });
      if (whole.is_attention()) {
        schedule.steps.emplace_back(std::move(whole));
        continue;
      }
      for (Kernel& kernel : options_.split_reductions
                                ? split_reduction(program_, std::move(whole), options_.target)
                                : std::vector{std::move(whole)}) {
        nest_loops(kernel);
        schedule.steps.emplace_back(std::move(kernel));
      }
    }
  }

 private:
  static constexpr int kNowhere = -1;

  struct Slot {
    const ExternCall* call = nullptr;
    std::optional<FusedGroup> group;
    int sunk_into = kNowhere;
  };

  int current(int slot) const {
    while (slot != kNowhere && slots_[slot].sunk_into != kNowhere) slot = slots_[slot].sunk_into;
    return slot;
  }

  int place(const ComputedBuffer& node, const std::vector<const Buffer*>& reads) {
    int earliest = kNowhere;
    for (const Buffer* buffer : reads) earliest = std::max(earliest, current(slot_of_[buffer->id]));
    if (node.overwrites) {
      for (const int reader : readers_[node.overwrites->id]) {
        earliest = std::max(earliest, current(reader));
      }
    }

    // Vertical: with a node that it reads.
    std::optional<int> joined;
    std::optional<std::string> reason;
    if (options_.fuse && earliest != kNowhere && slots_[earliest].group) {
      reason = join(earliest, node);
      if (!reason) joined = earliest;
    }
    for (const Buffer* buffer : reads) {
      const int slot = current(slot_of_[buffer->id]);
      if (slot == kNowhere) continue;
      if (const ExternCall* call = slots_[slot].call) {
        refuse(*buffer, node, call->name() + " is a call, not a loop");
      } else if (!options_.fuse || (slot == earliest && reason)) {
        refuse(*buffer, node, reason.value_or("fusion is disabled"));
      }
    }
    // Horizontal: with a node that reads what it reads.
    for (const Buffer* buffer : reads) {
      if (joined || !options_.fuse || readers_[buffer->id].empty()) continue;
      const int slot = current(readers_[buffer->id].back());
      if (slot <= earliest || slot + kMaxHoist < std::ssize(slots_) || !slots_[slot].group)
        continue;
      if (!slots_[slot].group->add(node, /*must_share=*/true)) joined = slot;
    }
    if (joined) return *joined;

    // On a GPU, small nodes of one size share a launch even if they have nothing else in common:
    // those that read only inputs, and updates, which no later kernel could take in.
    const int64_t elements = graph::product(node.ranges).constant().value_or(INT64_MAX);
    const bool is_early = node.kind == ComputedBuffer::Kind::kPointwise && earliest == kNowhere;
    if (options_.fuse && options_.target.is_gpu && elements <= kMaxBatchedElements &&
        (is_early || node.overwrites)) {
      int& batch = batches_.try_emplace({elements, is_early}, kNowhere).first->second;
      FusedGroup* group = batch > earliest && slots_[batch].group ? &*slots_[batch].group : nullptr;
      const bool has_room =
          group && !group->has_reduction() && group->kernel().nodes.size() < kMaxBatchedNodes;
      if (has_room && !group->add(node)) return batch;
      batch = std::ssize(slots_);
    }

    FusedGroup alone(program_, options_.target, node);
    SLUICE_ASSERT(!alone.add(node));
    slots_.push_back({.group = std::move(alone)});
    return std::ssize(slots_) - 1;
  }

  std::optional<std::string> join(int slot, const ComputedBuffer& node) {
    FusedGroup& group = *slots_[slot].group;
    if (group.has_reduction() || node.folded_axes.empty()) return group.add(node);
    std::vector<const ComputedBuffer*> nodes = group.kernel().nodes;
    nodes.push_back(&node);
    return regroup(slot, nodes);
  }

  // Makes the slot's group anew, since a reduction among `nodes` decides the loops of them all.
  std::optional<std::string> regroup(int slot, std::vector<const ComputedBuffer*> nodes) {
    std::ranges::sort(nodes, {}, &Buffer::id);
    const auto reduction =
        std::ranges::find_if(nodes, [](auto* node) { return !node->folded_axes.empty(); });
    FusedGroup group(program_, options_.target, reduction == nodes.end() ? *nodes[0] : **reduction);
    for (const ComputedBuffer* node : nodes) {
      if (auto reason = group.add(*node)) return reason;
    }
    slots_[slot].group = std::move(group);
    return {};
  }

  void sink_producers(int slot, const Operation& operation,
                      const std::vector<const Buffer*>& reads) {
    const ComputedBuffer& node = *std::get<const ComputedBuffer*>(operation);
    // The latest producer first, as the earlier ones may feed it.
    std::multimap<int, const Buffer*, std::greater<>> producers;
    for (const Buffer* buffer : reads) producers.emplace(current(slot_of_[buffer->id]), buffer);
    for (const auto& [from, buffer] : producers) {
      if (from == kNowhere || from == slot || !slots_[from].group) continue;
      if (const auto reason = sink(from, slot)) refuse(*buffer, node, *reason);
    }
  }

  std::optional<std::string> sink(int from, int to) {
    std::vector<const ComputedBuffer*> nodes = slots_[from].group->kernel().nodes;
    for (const ComputedBuffer* member : nodes) {
      const auto between = [&](int reader) {
        return current(reader) > from && current(reader) < to;
      };
      if (std::ranges::any_of(readers_[member->id], between)) {
        return fmt::format("a step between them needs {}", member->name());
      }
      for (const Buffer* read : reads_of(member)) {
        if (const auto found = overwriter_of(read); found > from && found < to) {
          return fmt::format("a step between them overwrites {}", read->name());
        }
      }
    }
    std::ranges::copy(slots_[to].group->kernel().nodes, std::back_inserter(nodes));
    if (auto reason = regroup(to, std::move(nodes))) return reason;
    slots_[from] = {.sunk_into = to};
    return {};
  }

  int overwriter_of(const Buffer* buffer) const {
    const auto found = overwriters_.find(buffer);
    return found == overwriters_.end() ? kNowhere : current(found->second);
  }

  // The first reason for a pair stands.
  void refuse(const Buffer& producer, const Buffer& consumer, const std::string& reason) {
    refusals_.insert({{producer.id, consumer.id}, {&producer, &consumer, reason}});
  }

  Program& program_;
  ScheduleOptions options_;
  std::vector<Slot> slots_;
  // By buffer id. A slot that is named here may since have sunk into another.
  std::vector<int> slot_of_;
  std::vector<std::vector<int>> readers_;
  std::map<const Buffer*, int> overwriters_;
  std::map<std::pair<int64_t, bool>, int> batches_;  // By number of elements, and whether early.
  std::map<std::pair<int, int>, Refusal> refusals_;
};

}  // namespace

Schedule make_schedule(std::shared_ptr<Program> program, const ScheduleOptions& options) {
  const ExprPool::Scope scope(program->pool);
  program->operations = live_operations(*program);
  Scheduler scheduler(*program, options);
  for (const Operation& operation : program->operations) scheduler.add(operation);
  Schedule schedule{std::move(program)};
  scheduler.finish(schedule);
  return schedule;
}

}  // namespace sluice::loop
