#include "share/memory/claim.h"

#include "share/sizes.h"
#include "support/log.h"

namespace sluice::share {
namespace {

MemoryState state_of_memory(const Slot& slot) {
  const Slot::Swap& swap = slot.swap;
  const uint64_t allocated = std::min(slot.memory.load(), kMostBytes);
  const uint64_t swapped = std::min(swap.swapped.load(), kMostBytes);
  const uint64_t resident = allocated - std::min(swapped, allocated);
  return {.client = slot.client,
          .priority = slot.priority,
          .swaps = swap.swaps != 0,
          .swaps_when_idle = swap.swaps_when_idle != 0,
          .is_idle = swap.is_idle != 0,
          .resident = resident,
          .movable = std::min(swap.movable.load(), resident),
          .swapped = swapped,
          .last_use = sane(swap.last_use),
          .waiting_since = sane(swap.waiting_since),
          .claim = std::min(swap.claim.load(), kMostBytes),
          .is_taking = swap.is_taking != 0};
}

Outlook outlook_from_now(const Client& client) {
  if (!client.membership.company().has_anyone) return {};
  MemoryState self = own_memory_state(client);
  self.waiting_since = client.environment.clock.now();
  std::vector<MemoryState> others;
  for (const Slot& slot : client.membership.slots()) {
    if (is_live(slot, self.waiting_since)) others.push_back(state_of_memory(slot));
  }
  return outlook(self, others, 0);
}

class Claim {
 public:
  Claim(Client& client, const Need& need) : client_(client), need_(need) {}
  Claim(const Claim&) = delete;
  ~Claim() { post(0, 0ns); }

  CUresult wait() {
    // A heartbeat that is late at this very moment is no reason to fail at once.
    for (Nanos max_age = timing::kSwapGrace;; max_age = timing::kStaleAfter) {
      if (client_.membership.is_paused()) post(0, 0ns);
      client_.wait_while_paused();
      const Situation now = survey(max_age);
      is_claiming_ = now.is_within_reach();
      post(is_claiming_ ? now.bytes : 0, start_);

      if (is_time_to_try(now)) {
        if (const std::optional<CUresult> result = try_to_take(now.bytes)) return *result;
        continue;
      }
      if (!is_claiming_ && (client_.environment.is_interrupted() || need_.must_give_up()))
        return CUDA_ERROR_OUT_OF_MEMORY;
      if (need_.may_fail && deadline_.has_passed(signs_of(now), now.time))
        return explain_failure(now.self, now.bytes, now.free + now.hope.offered);
      if (!now.is_being_served()) warn_if_long(now);
      clock_.sleep(now.is_being_served() ? timing::kRetryPause : timing::kIdlePoll);
    }
  }

 private:
  struct Situation {
    Nanos time;
    bool has_stale_offers;
    MemoryState self;
    Outlook hope;
    uint64_t bytes, free;

    bool has_room() const { return free >= bytes + hope.reserved; }
    bool is_within_reach() const { return free + hope.offered >= bytes + hope.reserved; }
    bool is_being_served() const { return is_within_reach() || hope.reserved > 0; }
  };

  std::string name() const { return client_.membership.slot().name.load(); }

  Situation survey(Nanos max_age) {
    const Nanos time = clock_.now();
    if (time - last_try_ > timing::kLongWaitForMemory && !is_claiming_) extra_ = tries_ = 0;
    // Before the offers are read, so that one which comes in between counts as stale.
    const bool has_stale_offers =
        std::ranges::any_of(client_.membership.slots(), [&](const Slot& slot) {
          return &slot != &client_.membership.slot() && slot.has_stale_offer(start_) &&
                 is_live(slot, time);
        });
    MemoryState self = own_memory_state(client_);
    self.waiting_since = start_;
    if (!need_.is_patient) self.swaps = self.swaps_when_idle = false;
    const Outlook hope = outlook(self, survey_memory(client_, max_age), overhead_);
    return {time, has_stale_offers, self, hope, need_.bytes() + extra_, free_memory(client_)};
  }

  bool is_time_to_try(const Situation& now) {
    if (!now.has_room()) last_shortage_ = now.time;
    if (now.hope.reserved == 0 && now.self.swapped == 0 && std::exchange(is_untried_, false))
      return true;
    return now.has_room() && now.time - last_shortage_ >= calm_needed(now.self);
  }

  ClaimDeadline::Signs signs_of(const Situation& now) const {
    const Outlook& hope = now.hope;
    return {.has_room = now.has_room(),
            .is_being_served = now.is_being_served(),
            .may_come = hope.awaited > 0 && now.free + hope.offered + hope.awaited >= now.bytes,
            .may_be_offered = now.has_stale_offers && now.free + hope.yielding >= now.bytes,
            .last_progress = last_progress()};
  }

  void warn_if_long(const Situation& now) {
    if (now.time - start_ <= timing::kLongWaitForMemory || std::exchange(has_warned_, true)) return;
    log::warn("'{}' waits for {} of GPU memory{}", name(), size_text(now.bytes),
              holders(now.self, false).text);
  }

  void post(uint64_t claim, Nanos since) {
    Slot::Swap& swap = client_.membership.slot().swap;
    swap.waiting_since = since;
    swap.claim = claim;
    swap.is_taking = false;
  }

  Nanos last_progress() const {
    Nanos last{};
    for (const Slot& slot : client_.membership.slots()) {
      if (const Nanos time = sane(slot.swap.last_progress); time <= clock_.now())
        last = std::max(last, time);
    }
    return last;
  }

  // A server that frees memory often takes it again, and would then have to wait for us twice.
  Nanos calm_needed(const MemoryState& self) const {
    if (!client_.membership.company().has_higher) return 0ns;
    return scaled(timing::kTimePerGibibyte, static_cast<double>(self.swapped) / (1 << 30));
  }

  std::optional<CUresult> try_to_take(uint64_t bytes) {
    constexpr int kMostTries = 16;
    client_.membership.slot().swap.is_taking = true;
    const CUresult result = need_.take();
    if (result != CUDA_ERROR_OUT_OF_MEMORY || (need_.may_fail && ++tries_ == kMostTries))
      return result;
    // Unless someone else was quicker, it takes more than we knew.
    if (const uint64_t free = free_memory(client_); free >= bytes)
      extra_ += free - bytes + std::max<uint64_t>(overhead_, 1);
    last_try_ = clock_.now();
    return std::nullopt;
  }

  struct Holders {
    std::string text;
    uint64_t bytes = 0;
  };

  // Those whose memory stays on the GPU. `only_lower` leaves out those who have a right to it.
  Holders holders(const MemoryState& self, bool only_lower) const {
    Holders all;
    for (const Slot& slot : client_.membership.slots()) {
      const MemoryState other = state_of_memory(slot);
      if (!other.client || other.client == self.client || !client_.membership.is_owned(slot))
        continue;
      const bool would_yield = yields(other, self), is_running = is_live(slot, clock_.now());
      const uint64_t kept = other.resident - (would_yield && is_running ? other.movable : 0);
      if (kept == 0 || (only_lower && !would_yield && other.priority <= self.priority)) continue;
      const std::string why =
          !would_yield ? (other.priority > self.priority ? "it has no --swap" : "it is not lower")
          : is_running ? slot.swap.why_fixed.load()
                       : "it is stopped";
      all.text += fmt::format("; '{}' keeps {} ({})", slot.name.load(), size_text(kept),
                              why.empty() ? "it isn't moving" : why);
      all.bytes += kept;
    }
    return all;
  }

  // Programs try sizes that fail, as a matter of course. Only another client's part is news.
  CUresult explain_failure(const MemoryState& self, uint64_t bytes, uint64_t available) const {
    static std::atomic<Nanos> quiet_until{};
    const Holders lower = holders(self, true);
    if (lower.bytes > 0 && available + lower.bytes >= bytes && clock_.now() >= quiet_until.load()) {
      quiet_until = clock_.now() + timing::kSwapPatience;
      log::warn("'{}' can't have {} of GPU memory{}", name(), size_text(bytes), lower.text);
    }
    return CUDA_ERROR_OUT_OF_MEMORY;
  }

  Client& client_;
  const Need& need_;
  Clock& clock_ = client_.environment.clock;
  const Blocked blocked_{&client_.membership};
  const Nanos start_ = clock_.now();
  const uint64_t overhead_ = client_.gpu.memory / 128;  // About what a context takes.
  ClaimDeadline deadline_{start_};
  uint64_t extra_ = 0;
  int tries_ = 0;
  bool is_untried_ = need_.is_untried, is_claiming_ = false, has_warned_ = false;
  Nanos last_try_ = start_, last_shortage_{};
};

}  // namespace

MemoryState own_memory_state(const Client& client) {
  return state_of_memory(client.membership.slot());
}

std::vector<MemoryState> survey_memory(const Client& client, Nanos max_age) {
  const Membership& membership = client.membership;
  const Nanos time = client.environment.clock.now();
  std::vector<MemoryState> others;
  for (const Slot& slot : membership.slots()) {
    if (&slot == &membership.slot() || !slot.client) continue;
    const MemoryState state = state_of_memory(slot);
    if (std::chrono::abs(time - sane(slot.heartbeat)) < max_age) {
      others.push_back(state);
    } else if (membership.is_owned(slot)) {
      others.push_back(
          {.client = state.client, .priority = state.priority, .resident = state.resident});
    }
  }
  return others;
}

std::optional<uint64_t> free_memory_in(const Driver& driver, CUcontext context) {
  if (!context) return std::nullopt;
  const DriverScope scope(driver, context);
  size_t free = 0, total = 0;
  return driver.cuMemGetInfo(&free, &total) ? std::nullopt : std::optional(free);
}

uint64_t free_memory(const Client& client) {
  const Driver& driver = client.environment.driver;
  CUdevice current = -1;
  driver.cuCtxGetDevice(&current);
  CUcontext context = current == client.gpu.device
                          ? driver.current_context()
                          : driver.active_primary_context(client.gpu.device);
  if (const auto known = free_memory_in(driver, context)) return *known;
  uint64_t free = 0;
  for (const Slot& slot : client.membership.slots()) {
    if (is_live(slot, client.environment.clock.now()))
      free = std::max<uint64_t>(free, slot.swap.free);
  }
  return std::min<uint64_t>(free, kMostBytes);
}

uint64_t memory_on_offer(const Client& client) { return outlook_from_now(client).offered; }

bool is_anyone_claiming(const Client& client) {
  return std::ranges::any_of(client.membership.slots(), [&](const Slot& slot) {
    return slot.swap.claim > 0 && is_live(slot, client.environment.clock.now());
  });
}

bool is_memory_reserved(const Client& client) {
  return is_anyone_claiming(client) && outlook_from_now(client).reserved > 0;
}

CUresult claim_memory(Client& client, const Need& need) { return Claim(client, need).wait(); }

}  // namespace sluice::share
