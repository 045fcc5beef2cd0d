#include "runtime/executable.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>

#include "runtime/bound_plan.h"
#include "runtime/saved_plan.h"
#include "support/error.h"

namespace sluice::runtime {
namespace {

// Sets of sizes for which a bound plan, and any recording of it, is kept.
constexpr size_t kMaxBindings = 64;

struct Binding {
  Binding(const Plan& plan, std::span<const int64_t> values, SliceLimits asked)
      : symbols(values.begin(), values.end()), limits(asked), bound(plan, values, asked) {}

  Ints symbols;
  SliceLimits limits;
  BoundPlan bound;
};

}  // namespace

struct Executable::State {
  State(loop::Schedule schedule, Environment environment,
        std::optional<std::map<int, Plan::BuiltKernel>> kernels = {})
      : plan(std::move(schedule), std::move(environment), std::move(kernels)) {}

  // Bindings are made and destroyed outside the lock, since both may call the host.
  std::shared_ptr<Binding> bind(std::span<const int64_t> symbols, Stream stream) {
    const SliceLimits limits = plan.environment().device->slice_limits(stream);
    std::unique_lock lock(mutex);
    const auto found = std::ranges::find_if(recent, [&](const auto& binding) {
      return binding->limits == limits && std::ranges::equal(binding->symbols, symbols);
    });
    if (found != recent.end()) {
      recent.splice(recent.begin(), recent, found);
      return recent.front();
    }
    lock.unlock();
    auto binding = std::make_shared<Binding>(plan, symbols, limits);
    std::list<std::shared_ptr<Binding>> evicted;
    lock.lock();
    recent.push_front(binding);
    if (recent.size() > kMaxBindings) evicted.splice(evicted.end(), recent, --recent.end());
    lock.unlock();
    return binding;
  }

  // Replaces each input that kernels can't read where it lies. Gives the copies that take updates
  // back to the originals, which `held` keeps alive along with their stand-ins.
  std::vector<Copy> realign(std::vector<Memory>& inputs, const BoundPlan& bound, Stream stream,
                            std::vector<Memory>& held) const {
    const auto& [device, host] = std::tie(plan.environment().device, plan.environment().host);
    const size_t mask = device->alignment() - 1;
    std::vector<Copy> copies_back;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if ((std::bit_cast<size_t>(inputs[i].data) & mask) == 0) continue;
      const loop::Buffer* buffer = plan.program().inputs[i];
      if (!buffer->aligned || plan.storages()[buffer->id].last_step < 0) continue;
      Memory aligned = host->allocate(bound.inputs()[i], stream);
      const size_t bytes = bound.inputs()[i].span_bytes();
      device->transfer({aligned.data, inputs[i].data, bytes}, stream);
      if (std::ranges::count(plan.program().updated_inputs, buffer, &loop::Buffer::storage)) {
        copies_back.push_back({inputs[i].data, aligned.data, bytes});
        held.insert(held.end(), {inputs[i], aligned});
      }
      inputs[i] = std::move(aligned);
    }
    return copies_back;
  }

  Plan plan;
  std::mutex mutex;
  std::list<std::shared_ptr<Binding>> recent;
  std::atomic<int64_t> replays = 0;
};

Executable::Executable(loop::Schedule schedule, Environment environment)
    : state_(std::make_unique<State>(std::move(schedule), std::move(environment))) {}

Executable::Executable(SavedPlan saved, Environment environment)
    : state_(std::make_unique<State>(std::move(saved.schedule), std::move(environment),
                                     std::move(saved.kernels))) {}

Executable::~Executable() = default;

std::vector<Memory> Executable::run(std::vector<Memory> inputs, std::span<const int64_t> symbols,
                                    Stream stream) const {
  const loop::Program& program = state_->plan.program();
  if (inputs.size() != program.inputs.size() || symbols.size() != program.hints.size()) {
    fail("the executable takes {} tensors and {} sizes, got {} and {}", program.inputs.size(),
         program.hints.size(), inputs.size(), symbols.size());
  }
  Device& device = *state_->plan.environment().device;
  device.activate();
  const std::shared_ptr<Binding> binding = state_->bind(symbols, stream);
  std::vector<Memory> held;
  const std::vector<Copy> copies_back = state_->realign(inputs, binding->bound, stream, held);

  BoundPlan::Outcome outcome = binding->bound.run(std::move(inputs), stream);
  if (outcome.replayed) ++state_->replays;
  for (const Copy& copy : copies_back) device.transfer(copy, stream);
  return std::move(outcome.outputs);
}

std::vector<Tensor> Executable::run(std::span<const Tensor> inputs) const {
  const graph::Graph& signature = state_->plan.schedule().signature;
  std::vector<Ints> shapes;
  for (const Tensor& input : inputs) shapes.push_back(input.shape());
  const Ints symbols = bind_symbols(signature, shapes);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const graph::Value declared = signature.inputs()[i];
    if (inputs[i].dtype() != declared.dtype()) {
      fail("input '{}' must be {}, got {}", declared->name, declared.dtype(), inputs[i].dtype());
    }
  }
  return run(inputs, symbols);
}

std::vector<Tensor> Executable::run(std::span<const Tensor> inputs,
                                    std::span<const int64_t> symbols) const {
  const Environment& environment = state_->plan.environment();
  const auto& [device, host] = std::tie(environment.device, environment.host);
  device->activate();
  const std::shared_ptr<Binding> binding = state_->bind(symbols, nullptr);
  std::vector<Memory> memory;
  for (const Tensor& input : inputs) {
    const TensorSpec& spec = binding->bound.inputs().at(memory.size());
    SLUICE_ASSERT(input.dtype() == spec.dtype && input.shape() == spec.sizes);
    if (host->reads_host_memory()) {
      memory.push_back({const_cast<std::byte*>(input.data())});
    } else {
      memory.push_back(host->allocate(spec, nullptr));
      device->transfer({memory.back().data, input.data(), input.nbytes()}, nullptr);
    }
  }

  std::vector<Tensor> outputs;
  for (const Memory& output : run(std::move(memory), symbols, nullptr)) {
    const TensorSpec& spec = binding->bound.outputs()[outputs.size()];
    if (host->reads_host_memory()) {
      outputs.push_back(Tensor::view(spec.dtype, spec.sizes, output.data, output.owner));
    } else {
      Tensor& tensor = outputs.emplace_back(spec.dtype, spec.sizes);
      device->transfer({tensor.data(), output.data, tensor.nbytes()}, nullptr);
    }
  }
  device->synchronize(nullptr);
  state_->plan.check_indices();
  return outputs;
}

int64_t Executable::replays() const { return state_->replays; }

}  // namespace sluice::runtime
