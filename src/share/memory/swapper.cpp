#include "share/memory/swapper.h"

#include <execinfo.h>

#include "share/memory/claim.h"
#include "share/runtime/process.h"
#include "share/runtime/symbols.h"
#include "share/sizes.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr const char* kNoHostMemory = "the host has too little memory";

bool is_worth_retrying(CUresult result, int tries) {
  constexpr int kMostTries = 32;
  return result && result != CUDA_ERROR_OUT_OF_MEMORY && tries < kMostTries;
}

// That allocator answers a failure by emptying its cache and asking again, except during a capture.
bool is_called_by_pytorchs_allocator() {
  std::array<void*, 32> frames{};
  const int depth = backtrace(frames.data(), frames.size());
  return std::any_of(frames.begin(), frames.begin() + depth, [](const void* frame) {
    return file_holding(frame).value_or("").starts_with("libc10_cuda");
  });
}

}  // namespace

CUresult Residence::enter(Swapper& swapper) {
  if (this_thread.residences == 0) {
    if (const CUresult failure = swapper.enter()) return failure;
  }
  ++this_thread.residences;
  swapper_ = &swapper;
  return CUDA_SUCCESS;
}

void Residence::end() {
  if (--this_thread.residences == 0) swapper_->let_go();
}

Swapper::Swapper(Process& process, MovableMemory& movable, Pools& pools)
    : process_(process),
      environment_(process.environment),
      movable_(movable),
      pools_(pools),
      is_enabled_(process.settings.is_swappable()),
      host_room_(is_enabled_ ? available_host_memory() : 0) {}

// A capture holds the memory, and must be able to end.
CUresult Swapper::enter() {
  was_used_.store(true, std::memory_order_relaxed);
  while (true) {
    hold();
    if (is_open_ || environment_.captures > 0) return CUDA_SUCCESS;
    let_go();
    if (is_draining_) {
      clock_.sleep(timing::kRetryPause);
      continue;
    }
    for (Client* client : process_.clients()) {
      const auto swapped = [&] { return movable_.totals(client->gpu.device).swapped; };
      if (!client->settings.is_swappable() || swapped() == 0) continue;
      const std::lock_guard claiming(claiming_);
      if (swapped() == 0) continue;
      const Need need{swapped, [&] { return restore(*client); }, false};
      if (const CUresult failure = claim_memory(*client, need)) return failure;
    }
    const std::lock_guard lock(moving_);
    reopen();
  }
}

CUresult Swapper::with_room(Client& client, uint64_t bytes,
                            const std::function<CUresult()>& allocate, bool may_be_cached) {
  if (is_enabled_) start();
  ThreadState& thread = this_thread;
  const bool is_retry = is_enabled_ && clock_.now() < thread.retries_until;
  if (is_retry) thread.retries_until = clock_.now() + timing::kLongWaitForMemory;

  const bool is_reserved = is_memory_reserved(client);
  if (!is_reserved) {
    const CUresult result = Residence().run(*this, allocate);
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
  }

  // A job must not wait for others' memory while its own cache would do.
  const bool will_retry = may_be_cached && is_enabled_ && !is_retry && environment_.captures == 0 &&
                          is_called_by_pytorchs_allocator();
  const auto swapped = [&] { return is_enabled_ ? movable_.totals(client.gpu.device).swapped : 0; };
  const Need need{
      .bytes = [&] { return bytes + swapped(); },
      // While it waits, its own memory may be taken. That comes back first.
      .take =
          [&] {
            const CUresult failure = swapped() > 0 ? restore(client) : CUDA_SUCCESS;
            return failure ? failure : Residence().run(*this, allocate);
          },
      .may_fail = true,
      .is_patient = !will_retry,
      // Its wait would keep its memory from someone who has claimed it.
      .must_give_up =
          [&] { return is_draining_ && (environment_.captures > 0 || thread.residences > 0); },
      .is_untried = is_reserved};
  const std::lock_guard claiming(claiming_);
  const CUresult result = claim_memory(client, need);
  thread.retries_until = will_retry && result ? Clock::kNever : 0ns;
  return result;
}

void Swapper::start() {
  if (const std::lock_guard lock(starting_); !timer_)
    timer_ = clock_.repeat("sluice-swapper", [this] { return step(); });
  // So that a drain knows of it.
  if (CUcontext current = driver_.current_context()) process_.context(current);
}

void Swapper::stop() {
  if (Timer* timer = with_lock(starting_, [&] { return timer_.get(); })) timer->stop();
}

void Swapper::drop(CUcontext gone) {
  store_.drop(gone);
  for (auto& [client, card] : cards_) {
    if (card.context == gone) card.context = nullptr, card.stream = nullptr;
  }
}

// All that follows runs with moving paused, but for `step`, `serve`, `drain`, `restore` and
// `refill`.

void Swapper::reopen() {
  const bool is_resident = std::ranges::all_of(cards_, [&](const auto& entry) {
    return movable_.totals(entry.first->gpu.device).swapped == 0;
  });
  if (is_resident && store_.spare() < store_.capacity()) {
    movable_.forget_saved();
    store_.clear();
  }
  is_open_ = is_resident && !is_draining_;
}

// Null if the process has no context on that GPU.
Swapper::Card* Swapper::prepare(Client& client) {
  Card& card = cards_[&client];
  if (card.stream) return &card;
  for (const Context* context : process_.contexts()) {
    if (&context->gpu == &client.gpu && (!card.context || context->is_primary))
      card.context = context->handle;
  }
  if (!card.context) return nullptr;
  const DriverScope scope(driver_, card.context);
  return driver_.cuStreamCreateWithPriority(&card.stream, CU_STREAM_NON_BLOCKING, 0) ? nullptr
                                                                                     : &card;
}

CUresult Swapper::restore(Client& client) {
  if (CUcontext current = driver_.current_context()) process_.context(current);
  const std::lock_guard lock(moving_);
  Card* card = prepare(client);
  if (!card) return CUDA_ERROR_INVALID_CONTEXT;
  const DriverScope scope(driver_, card->context);
  const Nanos start = clock_.now();
  const uint64_t bytes = movable_.totals(client.gpu.device).swapped;
  const auto on_progress = [&] { client.membership.slot().swap.last_progress = clock_.now(); };
  CUresult result = CUDA_ERROR_UNKNOWN;
  for (int tries = 0; is_worth_retrying(result, tries); ++tries)
    result = movable_.restore(client.gpu.device, card->stream, on_progress);
  if (!result && bytes > 0) {
    ++card->swaps_in;
    note_swap(client, "swap in", bytes, start);
  }
  last_use_ = clock_.now();
  reopen();
  publish(client);
  return result;
}

// Brings memory back before it is needed, if that takes nobody's. True if it did.
bool Swapper::refill(Client& client) {
  // A thread that is claiming it will see to that.
  const std::unique_lock claiming(claiming_, std::try_to_lock);
  if (!claiming || is_memory_reserved(client) ||
      free_memory(client) < movable_.totals(client.gpu.device).swapped)
    return false;
  client.membership.slot().swap.is_taking = true;
  const CUresult result = restore(client);
  client.membership.slot().swap.is_taking = false;
  return result == CUDA_SUCCESS;
}

Nanos Swapper::step() {
  bool has_more = false;
  try {
    for (Client* client : process_.clients()) {
      if (client->settings.is_swappable()) has_more |= serve(*client);
    }
    const std::lock_guard lock(moving_);
    has_more |= fit_store();
  } catch (const std::exception& error) {
    log::warn("{}; no more memory is moved to the host", error.what());
    is_draining_ = false;
    for (Client* client : process_.clients()) client->membership.slot().swap.movable = 0;
    return Clock::kNever;
  }
  return has_more ? timing::kLaunchPause : timing::kHeartbeat;
}

// True if it has moved memory.
bool Swapper::serve(Client& client) {
  std::unique_lock lock(moving_);
  Card& card = cards_[&client];
  const bool is_paused = client.membership.is_paused();
  if (std::exchange(card.was_paused, is_paused) && !is_paused) {
    lock.unlock();
    return refill(client);
  }
  note_use();
  publish(client);
  if (bytes_to_give(client) == 0) return false;

  is_draining_ = true;
  is_open_ = false;
  lock.unlock();
  const bool is_drained = drain();
  lock.lock();
  card.refusal = is_drained ? evict(client) : "its work or its capture doesn't end";
  if (card.refusal) {
    log::info("'{}' isn't swapped out: {}", client.settings.name, card.refusal);
    card.refusing_until = clock_.now() + timing::kSwapRefusal;
  }
  is_draining_ = false;
  reopen();
  publish(client);
  return !card.refusal;
}

void Swapper::note_use() {
  const bool is_busy = std::ranges::any_of(
      cards_, [](const auto& entry) { return entry.first->poller.backlog().operations > 0; });
  if (was_used_.exchange(false) || is_busy || environment_.captures > 0) last_use_ = clock_.now();
}

void Swapper::publish(Client& client) {
  const Nanos time = clock_.now();
  const Card& card = cards_[&client];
  const auto [movable, swapped, shared] = movable_.totals(client.gpu.device);
  if (time - last_survey_ >= timing::kMemorySurvey) {
    last_survey_ = time;
    for (const auto& [each, unused] : cards_) pools_.refresh(*each);
    host_room_ = store_.spare() < all_movable() ? available_host_memory() : host_room_;
  }
  const Pools::Holdings pools = pools_.holdings(client);
  const uint64_t storable = std::min<uint64_t>(movable, store_.spare() + host_room_);
  const bool is_refusing = time < card.refusing_until;

  const Settings& settings = client.settings;
  Slot::Swap& swap = client.membership.slot().swap;
  swap.is_idle = settings.swap_idle > 0ns && time - last_use_ >= settings.swap_idle;
  swap.last_use = last_use_;
  swap.swapped = swapped;
  swap.why_fixed.store(
      is_refusing                            ? card.refusal
      : storable < movable                   ? kNoHostMemory
      : pools.charged - pools.spare > shared ? "stream-ordered pools can only be trimmed"
      : shared > 0                           ? "it is shared with other processes or devices"
                   : "it is in small, managed or NCCL's allocations, or in arrays");
  swap.is_refusing = is_refusing;
  swap.movable = is_refusing ? 0 : storable + pools.spare;
  swap.swaps_out = card.swaps_out;
  swap.swaps_in = card.swaps_in;
  swap.published = time;
}

uint64_t Swapper::bytes_to_give(Client& client) {
  Slot::Swap& swap = client.membership.slot().swap;
  if (client.membership.is_paused() && !environment_.is_interrupted() && !swap.is_refusing)
    return movable_.totals(client.gpu.device).movable + pools_.holdings(client).spare;

  const Card* card = is_anyone_claiming(client) ? prepare(client) : nullptr;
  const std::optional<uint64_t> free = free_memory_in(driver_, card ? card->context : nullptr);
  swap.free = free.value_or(0);
  if (!free) return 0;
  // The claims are read after the free memory, so that none counts which has been taken from it.
  const MemoryState self = own_memory_state(client);
  const uint64_t missing = shortfall(self, survey_memory(client), *free);
  // A little more serves the asker's next allocations, and those that the driver makes for it.
  return missing > 0 ? std::min(missing + client.gpu.memory / 256, self.movable) : 0;
}

// Work that waits at a gate would never finish, so the gates open.
bool Swapper::drain() {
  const std::vector<Client*> clients = process_.clients();
  const auto is_working = [](Client* client) {
    client->poller.poll();
    return client->poller.backlog().operations > 0;
  };
  const Nanos deadline = clock_.now() + timing::kLongestSwapDrain;
  while (users_ > 0 || std::ranges::any_of(clients, is_working)) {
    const Nanos time = clock_.now();
    if (time > deadline) return false;
    if (environment_.open_until.load() < time + timing::kHeartbeat) {
      environment_.open_until = time + 2 * timing::kHeartbeat;
      for (Client* client : clients) client->membership.wake();
    }
    clock_.sleep(timing::kLaunchPause);
  }
  return true;
}

// Null, or why it couldn't.
const char* Swapper::evict(Client& client) {
  note_use();  // A request may have come during the drain.
  publish(client);
  uint64_t bytes = bytes_to_give(client);
  if (bytes == 0) return nullptr;
  Card* card = prepare(client);
  if (!card) return "it has no context";
  // For work that we don't follow, and so that the pools know what is free.
  for (const Context* context : process_.contexts()) {
    const DriverScope scope = context->enter();
    if (driver_.cuCtxSynchronize()) return "its context has failed";
  }

  const DriverScope scope(driver_, card->context);
  const Nanos start = clock_.now();
  const uint64_t pooled = pools_.holdings(client).charged;
  pools_.trim(client);
  if (!client.membership.is_paused())
    bytes -= std::min(bytes, pooled - std::min(pooled, pools_.holdings(client).charged));

  const auto on_progress = [&] { client.membership.slot().swap.last_progress = clock_.now(); };
  const auto make_room = [&](uint64_t needed) {
    if (needed > store_.spare() && needed - store_.spare() > available_host_memory()) return false;
    while (store_.spare() < needed && available_host_memory() >= HostStore::kArenaSize &&
           store_.grow())
      on_progress();
    return store_.spare() >= needed;
  };
  const uint64_t before = movable_.totals(client.gpu.device).swapped;
  CUresult result = CUDA_ERROR_UNKNOWN;
  for (int tries = 0; is_worth_retrying(result, tries); ++tries) {
    const uint64_t moved = movable_.totals(client.gpu.device).swapped - before;
    result = movable_.evict(client.gpu.device, bytes - std::min(bytes, moved), store_, card->stream,
                            make_room, on_progress);
  }
  if (const uint64_t after = movable_.totals(client.gpu.device).swapped; after > before) {
    ++card->swaps_out;
    note_swap(client, "swap out", after - before, start);
  }
  return result == CUDA_ERROR_OUT_OF_MEMORY ? kNoHostMemory
         : result                           ? "the driver failed to copy it"
                                            : nullptr;
}

uint64_t Swapper::all_movable() {
  uint64_t bytes = 0;
  for (const auto& [client, card] : cards_) bytes += movable_.totals(client->gpu.device).movable;
  return bytes;
}

// Takes one step toward a store that could hold all that is movable. True if it did.
bool Swapper::fit_store() {
  const uint64_t movable = all_movable();
  const bool is_oversized = store_.spare() >= 2 * movable + 2 * HostStore::kArenaSize;
  if (!is_oversized) store_needed_at_ = clock_.now();
  if (clock_.now() - store_needed_at_ > timing::kStoreLinger) return store_.shrink(), true;
  // Memory that is only kept ready must not be the host's last.
  if (store_.spare() >= movable ||
      host_room_ < movable - store_.spare() + movable / 2 + HostStore::kArenaSize)
    return false;
  const Card* card = prepare(*cards_.begin()->first);
  if (!card) return false;
  const DriverScope scope(driver_, card->context);
  host_room_ -= HostStore::kArenaSize;
  return store_.grow();
}

void Swapper::note_swap(Client& client, const char* name, uint64_t bytes, Nanos start) {
  const Nanos duration = clock_.now() - start;
  log::info("'{}': {} of {} in {:.3f} s", client.settings.name, name, size_text(bytes),
            seconds(duration));
  if (environment_.trace)
    environment_.trace->add_swap(client.profiler.track(), name, bytes, start, duration);
}

}  // namespace sluice::share
