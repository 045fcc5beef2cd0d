#include "share/settings.h"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <random>

#include "share/assignment.h"
#include "support/error.h"

namespace sluice::share {
namespace {

struct Quantity {
  double amount = -1;  // Negative if the text doesn't start with a number.
  std::string unit;    // In lower case.
};

Quantity split_quantity(std::string_view text) {
  Quantity quantity;
  const char* rest = std::from_chars(text.begin(), text.end(), quantity.amount).ptr;
  if (!std::isfinite(quantity.amount)) quantity.amount = -1;
  for (const char letter : std::string_view(rest, text.end())) {
    if (letter != ' ') quantity.unit += static_cast<char>(std::tolower(letter));
  }
  return quantity;
}

int parse_priority(std::string_view text) {
  if (text == "high") return kHighestPriority;
  if (text == "low") return kLowestPriority;
  if (text.size() != 1 || text[0] < '0' || text[0] > '7') fail("high, low or 0 to 7");
  return text[0] - '0';
}

uint64_t parse_bytes(std::string_view text) {
  const auto [amount, unit] = split_quantity(text);
  const size_t power = unit.empty() ? unit.npos : std::string_view("kmgt").find(unit[0]);
  const std::string rest = unit.substr(power == unit.npos ? 0 : 1);
  const double bytes = std::ldexp(amount, power == unit.npos ? 0 : 10 * (power + 1));
  const bool known_unit = rest.empty() || rest == "b" || rest == "i" || rest == "ib";
  // A bare "20" is far more likely a forgotten unit than twenty bytes.
  if (!known_unit || bytes < 1024 || bytes > 0x1p60) fail("a size such as 20G or 512M");
  return static_cast<uint64_t>(bytes);
}

double parse_percentage(std::string_view text, int most, int least = 0) {
  const auto [amount, unit] = split_quantity(text);
  if ((unit != "%" && !(unit.empty() && amount == 0)) || amount < least || amount > most) {
    fail("a percentage from {}% to {}%", least, most);
  }
  return amount / 100;
}

Nanos parse_interval(std::string_view text) {
  const auto [amount, unit] = split_quantity(text);
  if ((unit != "us" && unit != "ms") || amount <= 0 || amount > 1e6) {
    fail("auto, or a time such as 100us or 1ms");
  }
  return scaled(unit == "us" ? Nanos(1us) : Nanos(1ms), amount);
}

Nanos parse_idle_time(std::string_view text) {
  constexpr std::pair<std::string_view, Nanos> kUnits[] = {
      {"ms", 1ms}, {"s", 1s}, {"m", 1min}, {"min", 1min}, {"h", 1h}};
  if (text == "off") return 0ns;
  const auto [amount, unit] = split_quantity(text);
  for (const auto& [name, length] : kUnits) {
    if (unit == name && amount >= 0 && amount <= 1e6) return std::max(scaled(length, amount), 1ns);
  }
  fail("off, or a time such as 30s or 5min");
}

Slicing parse_slicing(std::string_view text) {
  if (text == "exact") return Slicing::kExact;
  if (text == "always") return Slicing::kAlways;
  if (text != "off") fail("exact, always or off");
  return Slicing::kOff;
}

bool parse_toggle(std::string_view text) {
  if (text != "true" && text != "false" && text != "1" && text != "0") fail("true, false, 1 or 0");
  return text == "true" || text == "1";
}

using Text = std::string_view;

constexpr Option kOptions[] = {
    {"--priority", "SLUICE_PRIORITY", "low", "high, low, or 0 (high) to 7 (low)",
     [](Text text, Settings& into) { into.priority = parse_priority(text); }},
    {"--name", "SLUICE_NAME", "", "What `sluice top` and traces call this client",
     [](Text text, Settings& into) { into.name = text; }},
    {"--memory", "SLUICE_MEMORY", "", "The most memory that it may allocate on a GPU, such as 20G",
     [](Text text, Settings& into) { into.memory_cap = parse_bytes(text); }},
    {"--trace", "SLUICE_TRACE", "", "A Perfetto timeline to add its operations to",
     [](Text text, Settings& into) { into.trace = text; }},
    {"--profile", "SLUICE_PROFILE", "", "A file to load learned durations from and save them to",
     [](Text text, Settings& into) { into.profile = text; }},
    {"--slowdown", "SLUICE_SLOWDOWN", "5%", "How much lower clients may slow this one",
     [](Text text, Settings& into) { into.slowdown = parse_percentage(text, 1000); }},
    {"--sm-threshold", "SLUICE_SM_THRESHOLD", "50%",
     "Its kernels that need fewer SMs may run beside a higher client",
     [](Text text, Settings& into) { into.sm_threshold = parse_percentage(text, 100); }},
    {"--min-share", "SLUICE_MIN_SHARE", "0%", "The part of the time that it runs regardless",
     [](Text text, Settings& into) { into.min_share = parse_percentage(text, 100); }},
    {"--max-share", "SLUICE_MAX_SHARE", "100%", "The most of the GPU's time that it may use",
     [](Text text, Settings& into) { into.max_share = parse_percentage(text, 100, 1); }},
    {"--swap", "SLUICE_SWAP", "false",
     "Move its memory to the host when a higher client needs room",
     [](Text text, Settings& into) { into.swaps = parse_toggle(text); }},
    {"--swap-idle", "SLUICE_SWAP_IDLE", "off",
     "Let anyone take its memory after that long with no work, such as 30s",
     [](Text text, Settings& into) { into.swap_idle = parse_idle_time(text); }},
    {"--slice", "SLUICE_SLICE", "exact", "When to cut its long work: exact, always or off",
     [](Text text, Settings& into) { into.slicing = parse_slicing(text); }},
    {"--rewrite", "SLUICE_REWRITE", "auto",
     "Whether to cut its own kernels by editing copies of their code: auto, on or off",
     [](Text text, Settings& into) {
       if (text != "auto" && text != "on" && text != "off") fail("auto, on or off");
       into.rewriting = text == "auto" ? Rewriting::kAuto
                        : text == "on" ? Rewriting::kOn
                                       : Rewriting::kOff;
     }},
    {"--confine", "SLUICE_CONFINE", "auto",
     "Under MPS, the part of the SMs for its long kernels that can't be cut, or auto",
     [](Text text, Settings& into) {
       into.confines_by_need = text == "auto";
       into.confinement = into.confines_by_need ? 0.5 : parse_percentage(text, 100);
     }},
    {"--gate-interval", "SLUICE_GATE_INTERVAL", "auto",
     "How long it may run between two chances to yield: auto, or a time such as 100us",
     [](Text text, Settings& into) {
       into.stretches_interval = text == "auto";
       into.gate_interval = into.stretches_interval ? timing::kGateInterval : parse_interval(text);
     }},
    {"--code", "SLUICE_CODE", "shared",
     "Its pages of CPU code: shared, or private, so that others who run them can't slow it",
     [](Text text, Settings& into) {
       if (text != "shared" && text != "private") fail("shared or private");
       into.wants_private_code = text == "private";
     }},
    {"--mps", "SLUICE_MPS", "false",
     "Share through a private MPS daemon: faster, but less isolated",
     [](Text text, Settings& into) { into.wants_mps = parse_toggle(text); }},
    {"--strict", "SLUICE_STRICT", "false", "Refuse to start rather than run unscheduled",
     [](Text text, Settings& into) { into.is_strict = parse_toggle(text); }},
};

}  // namespace

void Option::apply(std::string_view text, std::string_view source, Settings& into) const {
  try {
    parse(text, into);
  } catch (const InputError& expected) {
    fail("{}: expected {}, not '{}'", source, expected.what(), text);
  }
}

std::span<const Option> options() { return kOptions; }

std::string_view variable(const char* name) {
  if (const auto value = assigned(name)) return *value;
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool started_as_client() { return !variable("SLUICE_PRIORITY").empty(); }

Settings settings_from_environment() {
  Settings settings;
  for (const Option& option : kOptions) {
    std::string_view text = variable(option.variable);
    if (text.empty()) text = option.preset;
    if (!text.empty()) option.apply(text, option.variable, settings);
  }
  const std::string_view client = variable(kClientVariable);
  settings.client = client.empty() ? random_id() : std::hash<std::string_view>()(client) | 1;
  settings.promises_slowdown = settings.slowdown > 0 && !variable("SLUICE_SLOWDOWN").empty();
  settings.labels = variable("SLUICE_LABELS");
  if (settings.name.empty()) settings.name = program_invocation_short_name;
  return settings;
}

uint64_t random_id() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>()(source) | 1;
}

}  // namespace sluice::share
