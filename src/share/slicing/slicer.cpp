#include "share/slicing/slicer.h"

#include <algorithm>

#include "support/log.h"
#include "support/rounding.h"

namespace sluice::share {
namespace {

using Launches = std::vector<Operation>;

struct Plan {
  Launches whole;  // What the call launches uncut.
  std::optional<Cut> cut;
  std::optional<Algorithm> pinned;
  Operation piece;        // The first thing that the first slice launches, or the whole if uncut.
  Nanos duration{};       // Of the whole, as it was taken to be.
  bool is_final = false;  // Rests on a measured duration, or can't be cut at all.
};

using SharedPlan = std::shared_ptr<const Plan>;

struct Plans {
  static constexpr size_t kMost = 4096;

  LockedMap<std::string, SharedPlan> by_key;
  // Two captures of a call must give graphs that update each other, so they are planned from the
  // duration that was known at the first.
  LockedMap<std::string, Nanos> captured_durations;
  // So that a call which was cut doesn't run whole again when the length of slices changes.
  LockedMap<std::string, std::optional<Nanos>> measured_durations;
};

// All of a call but its addresses.
std::string shape_key(const MatmulCall& call, const SliceRequest& request) {
  const Matmul& matmul = call.matmul;
  std::string key = call.settings;
  append_bytes(key, call.name, request.client, matmul.m, matmul.n, matmul.k, matmul.batch);
  for (const Operand& one : {matmul.a, matmul.b, matmul.c, matmul.d}) {
    append_bytes(key, one.element_size, one.row_step, one.column_step, one.batch_step);
  }
  return key;
}

std::string plan_key(std::string key, const Matmul& matmul, Nanos length, bool is_captured) {
  for (const Operand& one : {matmul.a, matmul.b, matmul.c, matmul.d}) {
    append_bytes(key, alignment_of(reinterpret_cast<uintptr_t>(one.data)));
  }
  return append_bytes(key, length, is_captured);
}

Annotation annotate(const MatmulCall& call, const Matmul& piece) {
  Cost cost = piece.cost();
  if (call.convolution_bytes)
    cost.bytes = *call.convolution_bytes * (cost.flops / call.matmul.cost().flops);
  return {call.name, Kind::kLibraryCall, cost};
}

int run_piece(const MatmulCall& call, const Matmul& piece, const std::optional<Algorithm>& pinned) {
  return pinned ? call.run_pinned(piece, *pinned) : call.run(piece);
}

// What decides the order in which each element is summed: the kernels, and into how many parts
// the grid's third axis divides K.
struct Arithmetic {
  std::vector<void*> kernels;
  int64_t parts_of_k = 0;

  bool operator==(const Arithmetic&) const = default;
};

// Finds the plan for one call, by dry runs.
class Planner {
 public:
  Planner(const MatmulCall& call, const SliceRequest& request)
      : call_(call), client_(*request.client), request_(request) {}

  // Null to run the call whole. `status` is set if it has run already.
  SharedPlan find(std::optional<int>& status) const {
    Plans& plans = immortal<Plans>();
    const std::string shape = shape_key(call_, request_);
    std::string key = plan_key(shape, call_.matmul, request_.length, request_.is_captured);
    SharedPlan plan = plans.by_key.find(key);
    if (plan && !plan->cut && !request_.is_captured && !better_duration(*plan)) return nullptr;

    // Asked each time, since the values of alpha and beta, too, can change the library's choice.
    Launches whole;
    if (DryRun dry_run; const int result = call_.run(call_.matmul)) {
      if (dry_run.operations.empty()) status = result;
    } else if (dry_run.operations.empty()) {
      status = 0;  // By a way that we can't see.
    } else {
      whole = dry_run.operations;
    }
    if (!main_kernel(whole)) return nullptr;
    if (plan && plan->whole != whole) {
      for (const Operation& launch : whole) append_bytes(key, launch.handle, launch.grid);
      plan = plans.by_key.find(key);
    }

    std::optional<Nanos> duration =
        plan ? better_duration(*plan) : measured({.piece = whole.front()});
    if (plan && (request_.is_captured || !duration)) return plan;
    if (duration) {
      plans.measured_durations.clear_if_over(Plans::kMost);
      plans.measured_durations.put(shape, duration);
    } else {
      duration = plans.measured_durations.find(shape);
    }
    if (request_.is_captured) {
      const SharedPlan eager =
          plans.by_key.find(plan_key(shape, call_.matmul, request_.length, false));
      if (eager && !duration) duration = measured(*eager);
      duration = plans.captured_durations.put_if_missing(shape, duration.value_or(estimate()));
    }
    plan = std::make_shared<const Plan>(make(whole, duration));
    if (request_.is_captured) note_captured(*plan);
    plans.by_key.clear_if_over(Plans::kMost);
    plans.by_key.put(key, plan);
    return plan;
  }

 private:
  Nanos estimate() const {
    const double rate = gpu::for_element_size(gpu::kMatmulFlops, call_.matmul.a.element_size);
    return scaled(1s, gpu::estimate({call_.matmul.cost().flops}, rate, client_.gpu.sm_count));
  }

  // The whole's duration as the plan's pieces have shown it, once they have.
  std::optional<Nanos> measured(const Plan& plan) const {
    const Annotation piece =
        annotate(call_, plan.cut ? plan.cut->slice(call_.matmul, 0) : call_.matmul);
    const Profiler::Estimate known = client_.profiler.estimate(plan.piece, &piece);
    if (!known.is_settled) return std::nullopt;
    return scaled(known.demand.duration, call_.matmul.cost().flops / piece.cost.flops);
  }

  // The whole's duration, if that is a reason to plan again. Sharing only ever lengthens a timing,
  // so a measured one gives way only to one that is clearly shorter.
  std::optional<Nanos> better_duration(const Plan& plan) const {
    if (plan.is_final && !plan.cut) return std::nullopt;
    const std::optional<Nanos> duration = measured(plan);
    return !plan.is_final || duration < scaled(plan.duration, 0.75) ? duration : std::nullopt;
  }

  void note_captured(const Plan& plan) const {
    if (!plan.cut) return client_.profiler.note_captured(*main_kernel(plan.whole), plan.duration);
    for (const int64_t index : {int64_t{0}, plan.cut->slices - 1}) {
      const Launches launches = launches_of(plan.cut->slice(call_.matmul, index), plan.pinned);
      if (const Operation* kernel = main_kernel(launches))
        client_.profiler.note_captured(*kernel, plan.duration / plan.cut->slices);
    }
  }

  // Nothing if it would fail, or add an allocation to a graph, which could then take no gates.
  Launches launches_of(const Matmul& piece, const std::optional<Algorithm>& pinned) const {
    DryRun dry_run;
    return run_piece(call_, piece, pinned) || dry_run.allocates ? Launches() : dry_run.operations;
  }

  // A matmul's comes first. A convolution may pad or transpose around it, with less shared memory.
  const Operation* main_kernel(const Launches& launches) const {
    const Operation* main = nullptr;
    for (const Operation& launch : launches) {
      const bool is_better =
          !main || (call_.convolution_bytes && launch.shared_bytes >= main->shared_bytes);
      if (launch.kind == Kind::kKernel && is_better) main = &launch;
    }
    return main;
  }

  Arithmetic arithmetic_of(const Launches& launches, const Matmul& piece) const {
    Arithmetic arithmetic;
    for (const Operation& launch : launches) {
      if (launch.kind == Kind::kKernel) arithmetic.kernels.push_back(launch.handle);
    }
    // A convolution's images are rows of its grid.
    if (const Operation* main = main_kernel(launches)) {
      arithmetic.parts_of_k = ceil_div(main->grid[2], call_.convolution_bytes ? 1 : piece.batch);
    }
    return arithmetic;
  }

  // Whether the call divides K in a way that the grid doesn't show, and that may depend on the size
  // of the output.
  bool hides_a_split(const Launches& launches, const Arithmetic& arithmetic) const {
    std::string names;
    for (const Operation& launch : launches) {
      if (launch.kind == Kind::kKernel)
        names += inspect_kernel(client_.environment.driver, launch).name;
    }
    const auto has = [&](auto... marks) { return ((names.find(marks) != names.npos) || ...); };
    if (has("streamK", "stream_k", "streamk", "segment_k_on")) return true;
    const bool is_named_split = has("splitK", "split_k", "splitk");
    if (call_.convolution_bytes) return is_named_split;
    return arithmetic.parts_of_k == 1 && (is_named_split || arithmetic.kernels.size() > 1);
  }

  std::optional<Algorithm> algorithm_behind(const Arithmetic& whole) const {
    for (const Algorithm& algorithm : call_.algorithms()) {
      if (arithmetic_of(launches_of(call_.matmul, algorithm), call_.matmul) == whole)
        return algorithm;
    }
    return std::nullopt;
  }

  // Only under MPS can a higher client use the SMs that a wave leaves.
  CutGoal goal_for(Nanos duration, int64_t blocks, int64_t blocks_per_sm) const {
    const int64_t sm_count = client_.gpu.sm_count;
    const double share = client_.settings.confinement;
    const bool leaves_room = client_.gpu.under_mps && share < 1;
    return {.whole = duration,
            .slice = request_.length,
            .wave = std::min(sm_count * blocks_per_sm, blocks),
            .roomy_wave = leaves_room ? static_cast<int64_t>(share * sm_count) : 0};
  }

  Plan make(const Launches& whole, std::optional<Nanos> duration) const {
    const Matmul& matmul = call_.matmul;
    const Operation& kernel = *main_kernel(whole);
    const KernelFacts facts = inspect_kernel(client_.environment.driver, kernel);
    const Arithmetic arithmetic = arithmetic_of(whole, matmul);
    const bool is_exact = client_.settings.slicing == Slicing::kExact;
    const bool can_keep_bits = !hides_a_split(whole, arithmetic);
    Plan plan{.whole = whole,
              .piece = whole.front(),
              .duration = duration.value_or(estimate()),
              .is_final = duration || (is_exact && !can_keep_bits)};

    const CutGoal goal = goal_for(plan.duration, kernel.blocks(), facts.blocks_per_sm);
    const auto cut = [&](bool keeps_bits) {
      return choose_cut(matmul, goal, [&](const Matmul& part) -> std::optional<int64_t> {
        const Launches launches = launches_of(part, plan.pinned);
        const Operation* main = main_kernel(launches);
        if (!main || (keeps_bits && arithmetic_of(launches, part) != arithmetic)) return {};
        return main->blocks();
      });
    };

    if (can_keep_bits && call_.algorithms && is_worth_cutting(goal.whole, goal.slice)) {
      plan.pinned = algorithm_behind(arithmetic);
    }
    if (plan.pinned) plan.cut = cut(true);
    if (!plan.cut) plan.pinned.reset();
    if (!plan.cut && (can_keep_bits || !is_exact)) plan.cut = cut(is_exact);
    if (plan.cut) plan.piece = launches_of(plan.cut->slice(matmul, 0), plan.pinned).at(0);

    log::debug("{} {}x{}x{}x{} takes {:.0f} us in {} launches of {} ({} blocks): {} slices of {}{}",
               call_.name, matmul.m, matmul.n, matmul.k, matmul.batch, seconds(plan.duration) * 1e6,
               whole.size(), facts.name, kernel.blocks(), plan.cut ? plan.cut->slices : 0,
               plan.cut ? plan.cut->width : 0, plan.pinned ? ", pinned" : "");
    return plan;
  }

  const MatmulCall& call_;
  Client& client_;
  const SliceRequest& request_;
};

}  // namespace

bool is_candidate(const Matmul& matmul) {
  constexpr double kLeastFlops = 2e9;
  return matmul.m > 0 && matmul.n > 0 && matmul.k > 0 && matmul.cost().flops >= kLeastFlops &&
         matmul.a.element_size > 0 && matmul.b.element_size > 0 && matmul.d.element_size > 0;
}

SliceRequest request_slices(Process& process, CUstream stream, const Annotation* call) {
  Client* client = process.client_of(stream);
  if (!client) return {};
  const Environment& environment = process.environment;
  const bool is_captured = environment.captures > 0 && environment.driver.is_capturing(stream);
  const Nanos length = client->slice_length(is_captured);
  // To find a call's plan takes up to a hundred queries of its library.
  if (call && length > 0ns && !is_captured) {
    const std::optional<Nanos> known = client->profiler.longest_duration(*call);
    if (known && !is_worth_cutting(*known, length)) return {};
  }
  return {client, length, is_captured};
}

int run_in_slices(const MatmulCall& call, const SliceRequest& request) {
  SharedPlan plan;
  std::optional<int> status;
  try {
    if (DryRun::is_safe) plan = Planner(call, request).find(status);
  } catch (const std::exception& error) {
    log::debug("{} runs whole: {}", call.name, error.what());
  }
  if (status) return *status;

  const bool is_cut = plan && plan->cut;
  if (is_cut) request.client->profiler.mark_cut(annotate(call, call.matmul));
  for (int64_t index = 0; index < (is_cut ? plan->cut->slices : 1); ++index) {
    const Matmul piece = is_cut ? plan->cut->slice(call.matmul, index) : call.matmul;
    Annotation annotation = annotate(call, piece);
    annotation.why_whole = is_cut ? "it is a slice already, and none can be shorter"
                                  : "no slices of it keep its bits and fill the GPU";
    const LibraryCall operation(annotation);
    if (const int failure = run_piece(call, piece, is_cut ? plan->pinned : std::nullopt))
      return failure;
  }
  return 0;
}

}  // namespace sluice::share
