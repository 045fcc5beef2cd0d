#include "share/engine/submit.h"

#include "share/engine/ending.h"

namespace sluice::share {
namespace {

thread_local constinit LibraryCall* open_call = nullptr;
thread_local constinit Rehearsal* open_rehearsal = nullptr;
thread_local constinit Caller declared{};
thread_local constinit Lane* last_lane = nullptr;

bool is_coasting() { return last_lane && last_lane->is_coasting; }

void finish_ticket(const Ticket& ticket, bool was_issued) {
  if (!ticket.lane) return;
  attempt([&](Process&) { ticket.lane->client.finish(ticket, was_issued); });
}

}  // namespace

LibraryCall::LibraryCall(const Caller& caller) : caller_(caller) {
  if (!open_call) open_call = this;
}

LibraryCall::~LibraryCall() {
  if (open_call != this) return;
  open_call = nullptr;
  finish_ticket(ticket_, true);
}

bool wants_library_call() {
  if (open_call || open_rehearsal) return false;
  bool wanted = false;
  // The call's stream is unknown here, and another client of ours may have company.
  attempt([&](Process& process) { wanted = !is_coasting() || process.has_several_clients(); });
  return wanted;
}

Rehearsal::Rehearsal() { open_rehearsal = this; }

Rehearsal::~Rehearsal() { end(); }

std::vector<Work> Rehearsal::end() {
  if (open_rehearsal == this) open_rehearsal = nullptr;
  return std::move(noted_);
}

bool Rehearsal::absorbs(const Work& work) {
  if (open_rehearsal) open_rehearsal->noted_.push_back(work);
  return open_rehearsal;
}

Submission::Submission(const Work& work, CUstream stream) {
  attempt([&](Process& process) {
    const Caller declaration = std::exchange(declared, {});
    // Captured work is scheduled when its graph is launched. Nothing coasts during a capture.
    Lane* lane = !is_coasting() && is_capturing(stream) ? nullptr : process.lane(stream);
    if (!lane) return;
    Client& client = (last_lane = lane)->client;
    if (work.kind == Kind::kKernel) {
      client.seat().slot().kernels.fetch_add(1, std::memory_order_relaxed);
    }

    // A call is an operation from its first launch on, which also tells us its stream.
    if (open_call && open_call->ticket_.lane == lane) return client.resume(open_call->ticket_);
    wait_if_dying();
    const Caller* caller = open_call          ? &open_call->caller_
                           : declaration.name ? &declaration
                                              : nullptr;
    Ticket& ticket = open_call && !open_call->ticket_.lane ? open_call->ticket_ : ticket_;
    ticket = client.begin(*lane, work, caller);
    if (ticket.record.is_confined) confined_lane_ = lane;
  });
}

CUresult Submission::launch_confined(const Enclosure::Launch& launch) {
  const Lane& lane = *confined_lane_;
  return lane.context.enclosure.run(lane.stream, lane.client.settings().confinement, launch);
}

CUresult Submission::finish(CUresult result) {
  finish_ticket(ticket_, result == CUDA_SUCCESS);
  return result;
}

void declare_next_operation(Cost cost) { declared = {"declared", Kind::kKernel, cost}; }

CUstream destination(CUstream stream) {
  const ThreadState& thread = this_thread_state;
  if (!thread.moves_default_stream || !thread.tenant->is_scheduled ||
      (stream != CU_STREAM_LEGACY && stream != CU_STREAM_PER_THREAD)) {
    return stream;
  }
  attempt([&](Process& process) {
    if (CUstream own = process.own_stream(*thread.tenant)) stream = own;
  });
  return stream;
}

Client* client_of(CUstream stream) {
  Client* client = nullptr;
  attempt([&](Process& process) {
    Lane* lane = process.lane(is_capturing(stream) ? CU_STREAM_LEGACY : stream);
    if (lane) client = &lane->client;
  });
  return client;
}

void note_synchronisation(Nanos called) {
  constexpr Nanos kShortestWait = 30us;  // A quicker call may have found the work long finished.
  if (last_lane) attempt([&](Process&) { last_lane->client.poll(now() - called > kShortestWait); });
}

}  // namespace sluice::share
