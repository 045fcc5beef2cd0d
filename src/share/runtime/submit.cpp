#include "share/runtime/submit.h"

#include "share/slicing/split.h"

namespace sluice::share {
namespace {

// Nothing if not even the first was taken, so that the whole can still run.
std::optional<CUresult> issue_slices(const Slices& slices, const Ticket& ticket) {
  if (slices.issue(0) != CUDA_SUCCESS) return std::nullopt;
  for (int64_t index = 1; index < slices.count; ++index) {
    ticket.queue->client.gate.admit_next_kernel(ticket);
    if (const CUresult failure = slices.issue(index)) return failure;
  }
  return CUDA_SUCCESS;
}

// Only kernels can go to a part of the SMs.
bool confine(const KernelLaunch& launch, Ticket& ticket) {
  const bool is_confined = ticket.queue->client.should_confine(launch, ticket);
  ticket.record.is_reshaped |= is_confined;
  return is_confined;
}
bool confine(const auto&, Ticket&) { return false; }

CUresult issue_confined(const KernelLaunch& launch, StreamQueue& queue) {
  return queue.partition.issue(launch);
}
CUresult issue_confined(const auto& launch, StreamQueue&) { return launch.issue(); }

}  // namespace

template <class Launch>
CUresult submit(Process& process, Launch launch) noexcept {
  constexpr bool kIsKernel = std::is_same_v<Launch, KernelLaunch>;
  ThreadState& thread = this_thread;
  const Operation operation = launch.operation();
  if (thread.dry_run) {
    thread.dry_run->operations.push_back(operation);
    return CUDA_SUCCESS;
  }

  std::optional<CUresult> result;
  Residence residence;
  try {
    // Route: whose work is it?
    const Annotation declared = std::exchange(thread.declared, {});
    StreamQueue* queue = process.is_scheduling() ? process.route(launch.stream) : nullptr;
    LibraryCall* call = thread.library_call;
    if (queue && !(call && call->ticket.queue)) queue->client.wait_while_paused();

    // Reside: the process's memory is on the GPU, and stays there until the work has been issued.
    if (const CUresult failure = residence.begin(process.memory.swapper)) return failure;
    if (!queue) return launch.issue();
    Client& client = queue->client;
    if (client.membership.is_refused()) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    if (kIsKernel) client.membership.totals.kernels.fetch_add(1, std::memory_order_relaxed);

    if (call && call->ticket.queue == queue) {
      client.gate.admit_next_kernel(call->ticket);
      return confine(launch, call->ticket) ? issue_confined(launch, *queue) : launch.issue();
    }
    while (process.environment.is_dying) process.environment.clock.sleep(timing::kRetryPause);

    // Open: the client is busy, and the gates of those below it close.
    Ticket ticket = client.poller.open(*queue);

    // Describe: how long will it take, and how much of the GPU?
    if (!ticket.is_coasting) {
      const Annotation* annotation = call ? &call->annotation : declared.name ? &declared : nullptr;
      client.profiler.describe(ticket, operation, annotation);
    }

    // Reshape: long work is split into slices, or else goes to a part of the SMs, and a graph gives
    // way to its gated twin.
    const Slices slices = split(launch, ticket);
    const bool is_confined = !slices.count && confine(launch, ticket);
    bool gates_itself = false;
    if constexpr (std::is_same_v<Launch, GraphLaunch>)
      gates_itself = process.twins().substitute(launch, ticket);
    ticket.record.is_reshaped |= slices.count > 0;
    ticket.slices = std::max<int64_t>(slices.count, 1);

    // Gate: it waits while a higher client is busy.
    if (!ticket.is_coasting) {
      if (!gates_itself) client.gate.admit(ticket);
      client.poller.start_timing(ticket);
    }

    // Issue.
    if (slices.count) result = issue_slices(slices, ticket);
    if (is_confined) result = issue_confined(launch, *queue);
    if (!result) result = launch.issue();

    // Track: the client is busy until it has finished. A library call's ticket ends with the call.
    if (call && !call->ticket.queue) {
      call->ticket = ticket;
      call->residence.begin(process.memory.swapper);
    } else {
      client.track(ticket, result == CUDA_SUCCESS);
    }
  } catch (const std::exception& error) {
    process.stop_scheduling(error.what());
  }
  if (!result) result = residence.run(process.memory.swapper, [&] { return launch.issue(); });
  return *result;
}

template CUresult submit(Process&, KernelLaunch) noexcept;
template CUresult submit(Process&, GraphLaunch) noexcept;
template CUresult submit(Process&, Transfer) noexcept;

void Synchronisation::begin(Process& process) {
  const StreamQueue* queue = this_thread.last_route.queue;
  if (!queue) return;
  called_ = process.environment.clock.now();
  poller_ = &queue->client.poller;
  ++poller_->synchronising_threads;
}

void Synchronisation::end(Process& process) {
  if (!poller_) return;
  poller_->poll(process.environment.clock.now() - called_ > timing::kShortestWait);
  --poller_->synchronising_threads;
}

}  // namespace sluice::share
