#include "share/engine/slicer.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "share/cut.h"
#include "support/rounding.h"

namespace sluice::share {
namespace {

constexpr double kLeastFlops = 2e9;
constexpr size_t kMostPlans = 4096;
constexpr double kRoomyShare = 0.75;  // Of the SMs.

struct Plan {
  std::optional<Cut> cut;
  std::optional<Algorithm> pinned;
  Work kernel;            // The whole's main kernel.
  Work piece;             // The first thing that the first slice launches, or the whole if uncut.
  Nanos duration{};       // Of the whole, as it was taken to be.
  bool is_final = false;  // Rests on a measured duration, or can't be cut at all.
};

class Plans {
 public:
  std::shared_ptr<const Plan> find(uint64_t key) {
    const std::lock_guard lock(mutex_);
    const auto found = table_.find(key);
    return found == table_.end() ? nullptr : found->second;
  }
  std::shared_ptr<const Plan> put(uint64_t key, const Plan& plan) {
    const std::lock_guard lock(mutex_);
    if (table_.size() >= kMostPlans) table_.clear();
    return table_[key] = std::make_shared<const Plan>(plan);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const Plan>> table_;
};

Plans& plans() {
  static auto* const instance = new Plans;
  return *instance;
}

uint64_t plan_key(const ProductCall& call, const Client& client, Nanos slice) {
  const Product& product = call.product;
  uint64_t key = mix(mix(call.variant, reinterpret_cast<uint64_t>(call.name)),
                     reinterpret_cast<uint64_t>(&client));
  for (const int64_t size : {product.m, product.n, product.k, product.batch, slice.count()}) {
    key = mix(key, size);
  }
  for (const Operand& operand : {product.a, product.b, product.c, product.d}) {
    const int alignment = std::countr_zero(reinterpret_cast<uint64_t>(operand.data) | 256);
    for (const int64_t fact : {operand.row_step, operand.column_step, operand.batch_step}) {
      key = mix(mix(key, fact), alignment);
    }
  }
  return key;
}

Caller caller_for(const ProductCall& call, const Product& piece) {
  Cost cost = piece.cost();
  if (call.convolution_bytes) {
    cost.bytes = *call.convolution_bytes * (cost.flops / call.product.cost().flops);
  }
  return {call.name, Kind::kLibraryCall, cost};
}

int run_piece(const ProductCall& call, const ProductRunner& run, const Product& piece) {
  const LibraryCall operation(caller_for(call, piece));
  return run(piece);
}

ProductRunner runner_for(const ProductCall& call, const std::optional<Algorithm>& pinned) {
  if (!pinned) return call.run;
  return [&call, pinned](const Product& slice) { return call.run_pinned(slice, *pinned); };
}

// What `run` would launch. Nothing if it would fail.
std::vector<Work> rehearse(const ProductRunner& run, const Product& product) {
  Rehearsal rehearsal;
  return run(product) == 0 ? rehearsal.end() : std::vector<Work>();
}

// Until it has been timed: the speed of tensor cores at their best.
Nanos estimate(const Product& product, const Gpu& gpu) {
  const double flops_per_sm = 11e12 / static_cast<double>(product.a.element_size);
  return scaled(1s, product.cost().flops / (flops_per_sm * gpu.sm_count));
}

// A product's comes first. A convolution may pad or transpose around it, with less shared memory.
const Work* main_kernel(const ProductCall& call, const std::vector<Work>& launches) {
  const Work* main = nullptr;
  for (const Work& work : launches) {
    if (work.kind != Kind::kKernel) continue;
    if (!main || (call.is_convolution() && work.shared_bytes >= main->shared_bytes)) main = &work;
  }
  return main;
}

// What decides the order in which each element is summed: the kernels, and into how many parts
// the grid's third axis divides K.
struct Arithmetic {
  Arithmetic(const ProductCall& call, const std::vector<Work>& launches, const Product& product) {
    for (const Work& work : launches) {
      if (work.kind == Kind::kKernel) kernels.push_back(work.handle);
    }
    // A convolution's images are rows of its grid.
    if (const Work* main = main_kernel(call, launches)) {
      parts_of_k = ceil_div(main->grid[2], call.is_convolution() ? 1 : product.batch);
    }
  }
  bool operator==(const Arithmetic&) const = default;

  std::vector<void*> kernels;
  int64_t parts_of_k = 0;
};

// Whether the call divides K in a way that the grid doesn't show, and that may depend on the size
// of the output.
bool hides_a_split(const ProductCall& call, const std::vector<Work>& launches,
                   const Arithmetic& arithmetic) {
  std::string names;
  for (const Work& work : launches) {
    if (work.kind == Kind::kKernel) names += inspect_kernel(work).name;
  }
  const auto has = [&](auto... marks) { return ((names.find(marks) != names.npos) || ...); };
  if (has("streamK", "stream_k", "streamk", "segment_k_on")) return true;
  const bool is_named_split = has("splitK", "split_k", "splitk");
  if (call.is_convolution()) return is_named_split;
  return arithmetic.parts_of_k == 1 && (is_named_split || arithmetic.kernels.size() > 1);
}

std::optional<Algorithm> algorithm_behind(const ProductCall& call, const Arithmetic& whole) {
  for (const Algorithm& algorithm : call.algorithms()) {
    const std::vector<Work> launches = rehearse(runner_for(call, algorithm), call.product);
    if (Arithmetic(call, launches, call.product) == whole) return algorithm;
  }
  return std::nullopt;
}

Plan make_plan(const ProductCall& call, const std::vector<Work>& whole, Nanos duration, Nanos slice,
               Client& client) {
  const Work* kernel = main_kernel(call, whole);
  Plan plan{.kernel = *kernel, .piece = whole.front(), .duration = duration};
  const KernelFacts facts = inspect_kernel(*kernel);
  const bool exact = client.settings().slicing == Slicing::kExact;
  const Arithmetic arithmetic(call, whole, call.product);
  const bool can_keep_bits = !hides_a_split(call, whole, arithmetic);

  const int sm_count = client.gpu().sm_count;
  const CutGoal goal{
      .whole = duration,
      .slice = slice,
      .wave = std::min(int64_t{sm_count} * facts.blocks_per_sm, kernel->blocks()),
      .roomy_wave = client.gpu().under_mps ? static_cast<int64_t>(kRoomyShare * sm_count) : 0};
  const auto cut_for = [&](const ProductRunner& run, bool same_bits) {
    return choose_cut(call.product, goal, [&](const Product& part) -> std::optional<int64_t> {
      const std::vector<Work> launches = rehearse(run, part);
      const Work* main = main_kernel(call, launches);
      if (!main || (same_bits && Arithmetic(call, launches, part) != arithmetic))
        return std::nullopt;
      return main->blocks();
    });
  };

  if (can_keep_bits && call.algorithms && is_worth_cutting(duration, slice)) {
    plan.pinned = algorithm_behind(call, arithmetic);
  }
  if (plan.pinned) plan.cut = cut_for(runner_for(call, plan.pinned), true);
  if (!plan.cut) plan.pinned.reset();
  if (!plan.cut && (can_keep_bits || !exact)) plan.cut = cut_for(call.run, exact);
  if (plan.cut) {
    plan.piece = rehearse(runner_for(call, plan.pinned), plan.cut->slice(call.product, 0))[0];
  }
  plan.is_final = exact && !can_keep_bits;

  const Product& product = call.product;
  log::debug("{} {}x{}x{}x{} takes {:.0f} us in {} launches of {} ({} blocks): {} slices of {}{}",
             call.name, product.m, product.n, product.k, product.batch, seconds(duration) * 1e6,
             whole.size(), facts.name, kernel->blocks(), plan.cut ? plan.cut->slices : 0,
             plan.cut ? plan.cut->width : 0, plan.pinned ? ", pinned" : "");
  return plan;
}

// The whole's duration as the plan's pieces have shown it, once they have.
std::optional<Nanos> measured(const ProductCall& call, const Plan& plan, Client& client) {
  const Product piece = plan.cut ? plan.cut->slice(call.product, 0) : call.product;
  const Caller caller = caller_for(call, piece);
  const Profile profile = client.profile_of(plan.piece, &caller);
  if (!profile.is_settled()) return std::nullopt;
  return scaled(profile.demand.duration, call.product.cost().flops / caller.cost.flops);
}

// The whole's duration, if that is a reason to plan again. Sharing only ever lengthens a timing, so
// a measured one gives way only to one that is clearly shorter.
std::optional<Nanos> better_duration(const ProductCall& call, const Plan& plan, Client& client) {
  if (plan.is_final && !plan.cut) return std::nullopt;
  const std::optional<Nanos> duration = measured(call, plan, client);
  return !plan.is_final || duration < scaled(plan.duration, 0.75) ? duration : std::nullopt;
}

// Null to run the product whole. `status` is set if it has run already.
std::shared_ptr<const Plan> plan_for(const ProductCall& call, Client& client, Nanos slice,
                                     std::optional<int>& status) {
  const uint64_t key = plan_key(call, client, slice);
  std::shared_ptr<const Plan> plan = plans().find(key);
  std::optional<Nanos> duration = plan ? better_duration(call, *plan, client) : std::nullopt;
  if (plan && !plan->cut && !duration) return nullptr;

  // Asked each time, since a new workspace or math mode can change the library's choice.
  Rehearsal rehearsal;
  const int result = call.run(call.product);
  const std::vector<Work> whole = rehearsal.end();
  if (whole.empty()) status = result;  // Refused, or done by a way that we can't see.
  if (!main_kernel(call, whole) || result != 0) return nullptr;

  if (plan && key_of(plan->kernel, nullptr) == key_of(*main_kernel(call, whole), nullptr)) {
    if (!duration) return plan;
  } else {
    duration = measured(call, {.piece = whole.front()}, client);
  }
  Plan fresh = make_plan(call, whole, duration.value_or(estimate(call.product, client.gpu())),
                         slice, client);
  fresh.is_final |= duration.has_value();
  return plans().put(key, fresh);
}

}  // namespace

bool may_slice(const Product& product) {
  bool may = false;
  attempt([&](Process& process) { may = process.may_slice(); });
  return may && product.m > 0 && product.n > 0 && product.k > 0 &&
         product.cost().flops >= kLeastFlops && product.a.element_size > 0 &&
         product.b.element_size > 0 && product.d.element_size > 0;
}

int run_product(const ProductCall& call) {
  std::shared_ptr<const Plan> plan;
  std::optional<int> status;
  attempt([&](Process&) {
    CUstream stream = destination(call.stream ? call.stream : CU_STREAM_LEGACY);
    Client* client = client_of(stream);
    const Nanos slice = client ? client->slice_length(stream) : 0ns;
    if (slice > 0ns && Rehearsal::is_safe()) plan = plan_for(call, *client, slice, status);
  });
  if (status) return *status;
  if (!plan || !plan->cut) return run_piece(call, call.run, call.product);

  const ProductRunner run = runner_for(call, plan->pinned);
  for (int64_t index = 0; index < plan->cut->slices; ++index) {
    const Product slice = plan->cut->slice(call.product, index);
    if (const int failure = run_piece(call, run, slice)) {
      return failure;
    }
  }
  return 0;
}

}  // namespace sluice::share
