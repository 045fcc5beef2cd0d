#include "loop/reuse.h"

#include <algorithm>

namespace sluice::loop {
namespace {

// Small kernels are better left alike, so that one serves for many.
constexpr int64_t kLeastReusedElements = 1 << 18;
constexpr int kPinned = INT32_MAX;

// By buffer id: the last step that touches a storage, or kPinned if others can see it.
std::vector<int> find_last_steps(const Schedule& schedule) {
  const Program& program = *schedule.program;
  std::vector<int> last(program.buffers.size());
  const auto use = [&](const Buffer* buffer, int step) {
    int& entry = last[buffer->storage->id];
    entry = std::max(entry, buffer->constant ? kPinned : step);
  };
  for (const Buffer* input : program.inputs) use(input, kPinned);
  for (const BufferView& output : program.outputs) use(output.buffer, kPinned);
  for (int step = 0; step < std::ssize(schedule.steps); ++step) {
    if (const auto* kernel = std::get_if<Kernel>(&schedule.steps[step])) {
      for (const Buffer* storage : kernel->storages()) use(storage, step);
      continue;
    }
    const ExternCall* call = std::get<const ExternCall*>(schedule.steps[step]);
    for (const Buffer* buffer : reads_of(call)) use(buffer, step);
    for (const Buffer* buffer : writes_of(call)) use(buffer, call->is_fallback() ? kPinned : step);
  }
  return last;
}

// Whether the kernel reads each element of `old` just where the store would replace it.
bool may_replace(const Kernel& kernel, const Store& store, const Buffer& old) {
  const auto reads_elsewhere = [&](Expr expr) {
    return expr->buffer && expr->buffer->storage == old.storage &&
           (expr->guard || expr->index != store.index);
  };
  const auto writes_it = [&](const Store& other) { return other.buffer->storage == old.storage; };
  const FixedLayout& layout = store.buffer->layout;
  return old.layout.dtype == layout.dtype &&
         graph::product(old.layout.sizes) == graph::product(layout.sizes) &&
         std::ranges::none_of(kernel.expressions(), reads_elsewhere) &&
         std::ranges::none_of(kernel.stores, writes_it);
}

}  // namespace

void reuse_buffers(Schedule& schedule) {
  Program& program = *schedule.program;
  std::vector<int> last_steps = find_last_steps(schedule);
  std::vector<bool> has_states(program.buffers.size());
  for (const auto& buffer : program.buffers) {
    if (buffer->overwrites) has_states[buffer->id] = has_states[buffer->storage->id] = true;
  }

  for (int step = 0; step < std::ssize(schedule.steps); ++step) {
    const auto* kernel = std::get_if<Kernel>(&schedule.steps[step]);
    if (!kernel || !kernel->inner.empty()) continue;
    if (program.hint(graph::product(kernel->outer)) < kLeastReusedElements) continue;
    for (const Store& store : kernel->stores) {
      Buffer& buffer = *program.buffers[store.buffer->id];
      if (has_states[buffer.id] || last_steps[buffer.id] == kPinned || store.may_collide) continue;
      for (const Expr load : kernel->expressions()) {
        const Buffer* old = load->buffer;
        if (!old || last_steps[old->storage->id] != step || !may_replace(*kernel, store, *old)) {
          continue;
        }
        buffer.overwrites = old;
        buffer.storage = old->storage;
        last_steps[old->storage->id] = last_steps[buffer.id];
        break;
      }
    }
  }
}

}  // namespace sluice::loop
