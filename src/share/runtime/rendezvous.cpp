#include "share/runtime/rendezvous.h"

#include <algorithm>
#include <limits>

#include "support/log.h"

namespace sluice::share {
namespace {

constexpr size_t kTurnstileBytes = 64 << 10;  // Several times the collectives that a queue holds.
constexpr int kWorkingAllowance = 30;  // A rank that gets work done may be that many times as late.

void for_each_peer(const RankTable& table, Nanos time, auto visit) {
  for (const RankSlot& slot : table.slots()) {
    const Nanos age = time - sane(slot.heartbeat);
    if (&slot != &table.own() && age < timing::kRankPatience && age > -timing::kClockSkew)
      visit(slot);
  }
}

void pass_gate(StreamQueue& queue) {
  Client& client = queue.client;
  if (!client.membership.company().may_hold_us()) return;
  Ticket ticket = client.poller.open(queue);
  ticket.inner_gate = kBrief;
  client.gate.admit_next_kernel(ticket);
  client.track(ticket, false);
}

}  // namespace

Rendezvous::Turnstiles::Turnstiles(const Context& context) : memory(kTurnstileBytes) {
  const DriverScope scope = context.enter();
  constexpr unsigned kFlags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
  if (context.driver.cuMemHostRegister(memory.data(), kTurnstileBytes, kFlags) ||
      context.driver.cuMemHostGetDevicePointer(&address, memory.data(), 0)) {
    log::warn("the driver can't pin memory, so collectives don't wait for held ranks");
    return;
  }
  auto* all = static_cast<Turnstile*>(memory.data());
  for (size_t i = 0; i < kTurnstileBytes / sizeof(Turnstile); ++i) unused.push_back(&all[i]);
}

void Rendezvous::add(Communicator communicator, std::unique_ptr<RankTable> table, Client& client) {
  const std::lock_guard lock(mutex_);
  publish(ranks_[communicator] = {std::move(table), &client}, clock_.now());
  if (!timer_) timer_ = clock_.repeat("sluice-ranks", [this] { return step(); });
  timer_->wake();
}

void Rendezvous::remove(Communicator communicator) {
  const std::lock_guard lock(mutex_);
  if (const auto rank = ranks_.extract(communicator))
    std::ranges::for_each(rank.mapped().meetings, &Meeting::release);
}

Rendezvous::Offspring Rendezvous::split(Communicator parent, int color) {
  const std::lock_guard lock(mutex_);
  const auto found = ranks_.find(parent);
  if (found == ranks_.end()) return {};
  Rank& rank = found->second;
  const auto name = fmt::format("{} {} {}", rank.table->communicator(), ++rank.splits, color);
  return {std::hash<std::string>()(name), rank.client};
}

// Ranks may disagree on this for a moment. One that doesn't meet counts as having arrived.
bool Rendezvous::needs_meetings(const Rank& rank) const {
  bool is_needed = false;
  for_each_peer(*rank.table, clock_.now(), [&](const RankSlot& peer) {
    is_needed |= peer.may_be_held || rank.table->own().may_be_held;
  });
  return is_needed;
}

Rendezvous::Turnstiles& Rendezvous::turnstiles(const Context& context) {
  const std::lock_guard lock(pinning_);
  return pools_.try_emplace(&context, context).first->second;
}

void Rendezvous::meet(Communicator communicator, StreamQueue& queue) {
  std::unique_lock lock(mutex_);
  auto found = ranks_.find(communicator);
  if (found == ranks_.end()) return;
  // A default stream's queue may be another GPU's than the communicator's.
  const bool can_wait = &queue.client == found->second.client && !queue.client.gate.holds_on_host();
  Turnstiles* pool = nullptr;
  if (can_wait && needs_meetings(found->second)) {
    lock.unlock();
    pool = &turnstiles(queue.context);
    lock.lock();
    found = ranks_.find(communicator);
    if (found == ranks_.end()) return;
  }

  Rank& rank = found->second;
  rank.table->delete_file();
  ++rank.collectives;
  if (!pool || pool->unused.empty()) return publish(rank, clock_.now());
  Turnstile* turnstile = pool->unused.back();
  pool->unused.pop_back();
  const uint32_t ticket = turnstile->released + 1;
  rank.meetings.push_back({rank.collectives, pool, turnstile, ticket});
  if (rank.meetings.size() == 1) {
    last_meeting_ = clock_.now();
    timer_->wake();
  }
  lock.unlock();

  pass_gate(queue);
  const Driver& driver = queue.context.driver;
  const auto on_gpu = [&](const std::atomic<uint32_t>& word) {
    return pool->address +
           (reinterpret_cast<uintptr_t>(&word) - reinterpret_cast<uintptr_t>(pool->memory.data()));
  };
  if (driver.cuStreamWriteValue32(queue.stream, on_gpu(turnstile->arrived), ticket, 0)) {
    turnstile->arrived = ticket;
  } else {
    driver.cuStreamWaitValue32(queue.stream, on_gpu(turnstile->released), ticket,
                               CU_STREAM_WAIT_VALUE_GEQ);
  }
}

Nanos Rendezvous::step() {
  const std::lock_guard lock(mutex_);
  const Nanos time = clock_.now();
  const Nanos elapsed = std::min(time - std::exchange(last_step_, time), timing::kHeartbeat);
  if (time - last_given_up_ > timing::kWariness) patience_ = timing::kRankPatience;

  bool is_meeting = false;
  for (auto& [communicator, rank] : ranks_) {
    advance(rank, elapsed, time);
    publish(rank, time);
    is_meeting |= !rank.meetings.empty();
  }
  if (!is_meeting) return ranks_.empty() ? 1h : timing::kHeartbeat;
  // So a look is late by a fiftieth of the time since the last meeting.
  return std::clamp((time - last_meeting_) / 50, timing::kMeetingPoll, timing::kRelaxedPoll);
}

void Rendezvous::advance(Rank& rank, Nanos elapsed, Nanos time) {
  rank.awaits_held_rank = false;
  if (rank.meetings.empty()) return;
  uint64_t all_reached = std::numeric_limits<uint64_t>::max();
  RankState excuse = RankState::kStalled;
  for_each_peer(*rank.table, time, [&](const RankSlot& peer) {
    if (!process_.is_scheduling()) return;
    const uint64_t reached = peer.reached;
    all_reached = std::min(all_reached, reached);
    if (reached < rank.meetings.front().collective) excuse = std::max(excuse, peer.state.load());
  });
  // Whether or not our stream is there yet, so that the last to come doesn't wait at all.
  for (const Meeting& meeting : rank.meetings) {
    if (meeting.collective > all_reached) break;
    meeting.release();
  }

  if (const Meeting& first = rank.meetings.front(); first.has_arrived() && !first.is_released()) {
    rank.awaits_held_rank = excuse == RankState::kHeld;
    if (excuse == RankState::kStalled) rank.lateness += elapsed;
    if (excuse == RankState::kWorking) rank.lateness += elapsed / kWorkingAllowance;
    if (rank.lateness >= patience_) give_up(rank, time);
  }

  for (; !rank.meetings.empty(); rank.meetings.pop_front()) {
    const Meeting& first = rank.meetings.front();
    if (!first.has_arrived() || !first.is_released()) break;
    first.pool->unused.push_back(first.turnstile);
    rank.lateness = 0ns;
    last_meeting_ = time;
  }
}

// The program may count on a collective to finish before the others have come, as a small broadcast
// does. If it always does, it soon pays little for that.
void Rendezvous::give_up(Rank& rank, Nanos time) {
  log::info("a rank is late for collective {}, which starts without it",
            rank.meetings.front().collective);
  rank.meetings.front().release();
  patience_ = std::max(patience_ / 2, timing::kRelaxedPoll);
  last_given_up_ = time;
}

void Rendezvous::publish(const Rank& rank, Nanos time) const {
  // NCCL runs a communicator's collectives in order, even from several streams.
  const auto ahead = std::ranges::find_if_not(rank.meetings, &Meeting::has_arrived);
  RankSlot& own = rank.table->own();
  own.reached = ahead == rank.meetings.end() ? rank.collectives : ahead->collective - 1;
  own.state = state_of(*rank.client, time);
  own.may_be_held = rank.client->membership.company().may_hold_us();
  own.heartbeat = process_.is_scheduling() ? time : 0ns;
}

// Only what is seen at first hand is passed on, so that ranks can't excuse each other for ever.
RankState Rendezvous::state_of(const Client& client, Nanos time) const {
  const Slot& slot = client.membership.slot();
  if (slot.is_held() || slot.is_paused || slot.swap.waiting_since.load() > 0ns)
    return RankState::kHeld;
  for (const auto& [communicator, rank] : ranks_) {
    if (rank.client == &client && rank.awaits_held_rank) return RankState::kBehindHeldRank;
  }
  const bool is_working = slot.busy && time - sane(slot.due) < timing::kStallAfter;
  return is_working ? RankState::kWorking : RankState::kStalled;
}

}  // namespace sluice::share
