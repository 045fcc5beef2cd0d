#include "runtime/plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "support/error.h"

namespace sluice::runtime {
namespace {

bool needs_wide_indices(const Device& device, const loop::Kernel& kernel,
                        std::span<const int64_t> symbols) {
  return !device.target().is_gpu || !fits_32_bits(kernel, symbols);
}

}  // namespace

std::vector<KernelCode> generate_kernels(const loop::Schedule& schedule, const Device& device) {
  const loop::ExprPool::Scope scope(schedule.program->pool);
  const Ints& hints = schedule.program->hints;
  std::vector<KernelCode> kernels;
  for (const loop::Step& step : schedule.steps) {
    if (const auto* kernel = std::get_if<loop::Kernel>(&step)) {
      kernels.push_back(
          device.generate(*kernel, hints, needs_wide_indices(device, *kernel, hints)));
    }
  }
  return kernels;
}

// One kernel may hold several nodes that index.
std::string KernelFacts::blame() const {
  if (indexing_nodes.empty()) return {};
  return fmt::format(" at node '{}'", fmt::join(indexing_nodes, "' or '"));
}

KernelFacts facts_of(const loop::Kernel& kernel) {
  KernelFacts facts{work_of(kernel), graph::product(kernel.inner)};
  for (const loop::Expr expr : kernel.expressions()) {
    if (expr->kind == loop::ExprNode::Kind::kChecked && !expr->guard)
      facts.indexed_extents.push_back(expr->index.offset());
  }
  for (const loop::Buffer* node : kernel.nodes)
    facts.indexing_nodes.insert(node->indexing_nodes.begin(), node->indexing_nodes.end());
  facts.indexing_nodes.erase("");
  for (const loop::Store& store : kernel.stores) facts.stored.push_back(store.buffer->storage->id);
  return facts;
}

Plan::Plan(loop::Schedule schedule, Environment environment,
           std::optional<std::map<int, BuiltKernel>> kernels)
    : schedule_(std::move(schedule)),
      environment_(std::move(environment)),
      storages_(program().buffers.size()),
      came_built_(kernels) {
  if (!environment_.host) environment_.host = make_plain_host(environment_.device);
  environment_.device->activate();
  if (kernels) {
    kernels_ = std::move(*kernels);
  } else {
    build_kernels();
  }
  find_lifetimes();
  load_constants();
  if (environment_.flags_bad_indices && !kernels_.empty())
    bad_indices_ = environment_.device->allocate_flags(schedule_.steps.size());
}

void Plan::build_kernels() {
  std::vector<KernelCode> codes = generate_kernels(schedule_, *environment_.device);
  std::map<std::string, size_t> number_of;
  std::vector<const KernelCode*> distinct;
  for (const KernelCode& code : codes) {
    if (number_of.emplace(code.name, distinct.size()).second) distinct.push_back(&code);
  }
  const std::vector<void*> functions = environment_.device->build(distinct);
  auto code = codes.begin();
  for (int step = 0; step < std::ssize(schedule_.steps); ++step) {
    if (!std::holds_alternative<loop::Kernel>(schedule_.steps[step])) continue;
    code->source = {};
    code->candidates = {};
    void* function = functions[number_of[code->name]];
    kernels_[step] = {std::move(*code++), function,
                      facts_of(std::get<loop::Kernel>(schedule_.steps[step]))};
  }
}

void Plan::find_lifetimes() {
  for (int step = 0; step < std::ssize(schedule_.steps); ++step) {
    const auto touch = [&](const loop::Buffer* buffer, Source source = Source::kTemporary) {
      Storage& storage = storages_[buffer->storage->id];
      if (storage.source == Source::kUnused) {
        storage.source = buffer->constant ? Source::kConstant : source;
        storage.first_step = step;
      }
      storage.last_step = step;
    };
    if (const auto* call = std::get_if<const loop::ExternCall*>(&schedule_.steps[step])) {
      if (!environment_.library) fail<UnsupportedError>("{} needs PyTorch", (*call)->name());
      const bool allocates = environment_.library->allocates_results(**call);
      for (const loop::Buffer* buffer : reads_of(*call)) touch(buffer);
      for (const loop::Buffer* buffer : writes_of(*call)) {
        touch(buffer, allocates ? Source::kCall : Source::kTemporary);
      }
    } else {
      for (const loop::Buffer* buffer : kernels_[step].code.buffers) touch(buffer);
    }
  }
  for (const loop::Buffer* input : program().inputs) storages_[input->id].source = Source::kInput;
  for (const loop::BufferView& output : program().outputs) {
    Storage& storage = storages_[output.buffer->storage->id];
    storage.is_output = true;
    if (storage.source != Source::kCall) storage.source = Source::kOutput;
  }
}

void Plan::load_constants() {
  // Libraries take a weight wherever a mapped file has it. Kernels need its elements aligned.
  for (const auto& [step, kernel] : kernels_) {
    for (const loop::Buffer* buffer : kernel.code.buffers) {
      auto& constant = program().buffers[buffer->storage->id]->constant;
      if (constant) constant = constant->aligned();
    }
  }
  for (const auto& buffer : program().buffers) {
    Storage& storage = storages_[buffer->id];
    if (storage.source != Source::kConstant) continue;
    Tensor& tensor = *buffer->constant;
    if (environment_.host->reads_host_memory()) {
      storage.constant = {tensor.data()};
      continue;
    }
    const TensorSpec spec{tensor.dtype(), tensor.shape(), graph::evaluate(buffer->layout.strides)};
    storage.constant = environment_.host->share(tensor, [&] {
      Memory memory = environment_.host->allocate(spec, nullptr);
      environment_.device->transfer({memory.data, tensor.data(), tensor.nbytes()}, nullptr);
      environment_.device->synchronize(nullptr);
      return memory;
    });
  }
}

const Plan::BuiltKernel& Plan::kernel(int step, std::span<const int64_t> symbols) const {
  Device& device = *environment_.device;
  const auto& kernel = std::get<loop::Kernel>(schedule_.steps[step]);
  if (came_built_ || !needs_wide_indices(device, kernel, symbols) ||
      needs_wide_indices(device, kernel, program().hints)) {
    return kernels_.at(step);
  }
  const std::scoped_lock lock(wide_mutex_);
  BuiltKernel& built = wide_kernels_[step];
  if (!built.function) {
    const loop::ExprPool::Scope scope(schedule_.program->pool);
    built.code = device.generate(kernel, program().hints, /*wide=*/true);
    built.facts = kernels_.at(step).facts;
    built.function = device.build(std::array{&std::as_const(built.code)})[0];
  }
  return built;
}

void Plan::check_indices() const {
  if (!bad_indices_) return;
  const std::span<int> flags(bad_indices_.get(), schedule_.steps.size());
  const auto first = std::ranges::find(flags, 1);
  if (first == flags.end()) return;
  std::ranges::fill(flags, 0);
  fail("index out of range{}", kernels_.at(static_cast<int>(first - flags.begin())).facts.blame());
}

}  // namespace sluice::runtime
