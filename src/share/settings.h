#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "share/policy/admission.h"
#include "share/policy/pressure.h"

namespace sluice::share {

enum class Slicing : uint8_t { kExact, kAlways, kOff };
enum class Rewriting : uint8_t { kAuto, kOn, kOff };

// What `sluice run` was told. It reaches the library through the environment.
struct Settings {
  uint64_t client = 0;  // The same in all processes of one client.
  int priority = kLowestPriority;
  std::string name;
  std::string labels;       // "KEY=VALUE,...", for metrics.
  uint64_t memory_cap = 0;  // Bytes on each GPU, or zero for no cap.
  std::string trace;
  std::string profile;
  double slowdown = 0;
  double sm_threshold = 0;
  double min_share = 0;
  double max_share = 1;
  double confinement = 1;  // The part of the SMs that long kernels get.
  bool confines_by_need = false;
  bool promises_slowdown = false;  // It was asked for, and so may cost lower clients their time.
  bool swaps = false;
  Nanos swap_idle{};  // Zero for never.
  Slicing slicing = Slicing::kExact;
  Rewriting rewriting = Rewriting::kAuto;
  bool wants_private_code = false;
  bool wants_mps = false;
  bool is_strict = false;
  Nanos gate_interval{};
  bool stretches_interval = false;  // As far as the higher clients can wait.

  bool is_swappable() const { return swaps || swap_idle > 0ns; }
  bool watches_memory() const { return memory_cap > 0 || is_swappable(); }
  bool may_be_held() const { return priority != kHighestPriority || max_share < 1; }
  Pressure most_pressure() const {
    return promises_slowdown ? Pressure::kQuarter : Pressure::kPartition;
  }
  bool may_slice() const { return slicing != Slicing::kOff && priority != kHighestPriority; }
  Nanos shortest_slice() const { return may_slice() ? gate_interval : 0ns; }
};

struct Option {
  const char* flag;
  const char* variable;
  const char* preset;  // The default, or "" for none.
  const char* help;
  void (*parse)(std::string_view text, Settings& into);

  // Throws an InputError that names `source`.
  void apply(std::string_view text, std::string_view source, Settings& into) const;
};

std::span<const Option> options();

constexpr const char* kClientVariable = "SLUICE_CLIENT";

// What the node has assigned to this container, or else the environment's. Empty if it is not set.
std::string_view variable(const char* name);

// Whether the environment makes this process a client, as `sluice run` does.
bool started_as_client();

Settings settings_from_environment();

uint64_t random_id();

}  // namespace sluice::share
