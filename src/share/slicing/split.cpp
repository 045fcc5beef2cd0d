#include "share/slicing/split.h"

#include "share/slicing/cut.h"
#include "support/rounding.h"

namespace sluice::share {
namespace {

// Zero unless the ticket's work is worth cutting at the moment.
Nanos slice_for(const Ticket& ticket) {
  const Client& client = ticket.queue->client;
  const Nanos slice = client.slice_length(false);
  // A thread that is held on the host would issue all the slices at once.
  return is_worth_cutting(ticket.record.demand.duration, slice) && !client.gate.holds_on_host()
             ? slice
             : 0ns;
}

const char* why_not_rewritten(const Client& client) {
  constexpr int kProvenArchitecture = 90;
  const Rewriting rewriting = client.settings.rewriting;
  if (rewriting == Rewriting::kOff) return "--rewrite is off";
  if (!can_rewrite(client.gpu.architecture)) return "Sluice doesn't know its architecture";
  const bool is_allowed =
      rewriting == Rewriting::kOn || client.gpu.architecture == kProvenArchitecture;
  return is_allowed ? nullptr : "this architecture needs --rewrite on";
}

}  // namespace

GridCut cut_grid(const KernelLaunch& launch, Nanos whole, int64_t wave, Nanos slice, Client& client,
                 const Context& context, bool waits) {
  const int64_t blocks = launch.operation().blocks();
  const int64_t per_slice = gpu::blocks_per_slice(blocks, wave, seconds(whole), seconds(slice));
  const char* reason = why_launch_stays_whole(launch);
  // Such blocks may also wait for each other.
  if (!reason && per_slice >= blocks) reason = "the GPU holds all its blocks at once";
  if (!reason) reason = why_not_rewritten(client);
  if (reason) return {.why_whole = reason};

  auto entry = client.environment.kernel_copies.find(context, launch.function, waits);
  if (!entry->copy) return {.why_whole = entry->why_not};
  if (launch.shared_bytes > entry->copy->most_shared_bytes)
    return {.why_whole = "it has outgrown its copy's shared memory"};
  return {std::move(entry), per_slice};
}

Slices split(const KernelLaunch& launch, Ticket& ticket) {
  const Nanos slice = slice_for(ticket);
  if (slice == 0ns || ticket.record.profile->kind != Kind::kKernel) return {};
  StreamQueue& queue = *ticket.queue;
  const Record& record = ticket.record;
  const GridCut cut = cut_grid(launch, record.demand.duration, record.profile->wave, slice,
                               queue.client, queue.context, false);
  queue.client.profiler.explain(*record.profile, cut.why_whole);
  if (!cut.blocks) return {};
  const auto grid = std::make_shared<GridSlices>(launch, *cut.entry->copy, cut.blocks);
  return {grid->count(), [grid](int64_t index) { return grid->slice(index).issue(); }};
}

Slices split(const Transfer& transfer, Ticket& ticket) {
  constexpr int64_t kGranule = 64 << 10;  // It keeps every slice aligned like the whole.
  const Nanos slice = slice_for(ticket);
  if (slice == 0ns || ticket.record.profile->kind != transfer.kind) return {};
  const auto bytes = static_cast<int64_t>(transfer.bytes);
  const int64_t step = round_up(ceil_div(bytes, ticket.record.demand.duration / slice), kGranule);
  const bool is_cut = transfer.issue_part && step > 0 && step < bytes;
  ticket.queue->client.profiler.explain(*ticket.record.profile,
                                        is_cut ? nullptr : "it is not one long run of bytes");
  if (!is_cut) return {};
  return {ceil_div(bytes, step), [&transfer, bytes, step](int64_t index) {
            return transfer.issue_part(index * step, std::min(step, bytes - index * step));
          }};
}

}  // namespace sluice::share
