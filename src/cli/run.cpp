#include <unistd.h>

#include <memory>

#include "cli/command.h"
#include "share/ipc/state_folder.h"
#include "share/profile/profile_file.h"
#include "share/profile/trace.h"
#include "share/settings.h"
#include "share/tools/launch.h"
#include "share/tools/mps.h"
#include "support/error.h"

namespace sluice::cli {
namespace {

struct RunFlags {
  std::vector<std::optional<std::string>> values;  // One for each of share::options().
  std::vector<std::string> command;
};

// The program and, for an interpreter, the first thing that looks like its script.
std::string default_name(const std::vector<std::string>& command) {
  const auto last_part = [](const std::string& word) { return word.substr(word.rfind('/') + 1); };
  const bool has_script = command.size() > 1 && !command[1].starts_with('-');
  return last_part(command[0]) + (has_script ? " " + last_part(command[1]) : "");
}

void export_variable(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

// A run inside another keeps that one's settings, but is a client of its own. So an id that we make
// is marked as ours, and ends in the name if we made that too.
void export_identity(const std::vector<std::string>& command) {
  constexpr std::string_view kMark = "run-";
  const std::string_view id = share::variable(share::kClientVariable),
                         name = share::variable("SLUICE_NAME");
  const bool is_nested = id.starts_with(kMark);
  const bool needs_name = name.empty() || (is_nested && id.substr(id.find(':') + 1) == name);
  const std::string made_name = needs_name ? default_name(command) : "";
  if (id.empty() || is_nested) {
    export_variable(share::kClientVariable,
                    fmt::format("{}{:x}:{}", kMark, share::random_id(), made_name));
  }
  if (needs_name) export_variable("SLUICE_NAME", made_name);
  if (!share::started_as_client()) export_variable("SLUICE_PRIORITY", "low");
}

// A flag wins over its variable. The library can only warn once the program is running, so
// everything is tried here.
share::Settings export_settings(const RunFlags& flags) {
  for (size_t i = 0; const share::Option& option : share::options()) {
    const std::optional<std::string>& given = flags.values[i++];
    share::Settings tried;
    if (given && (!given->empty() || *option.preset)) option.apply(*given, option.flag, tried);
    if (given) export_variable(option.variable, *given);
  }
  // The command may change its folder.
  for (const char* name : {"SLUICE_TRACE", "SLUICE_PROFILE", share::kStateVariable}) {
    if (!share::variable(name).empty())
      export_variable(name, std::filesystem::absolute(share::variable(name)));
  }
  export_identity(flags.command);
  return share::settings_from_environment();
}

void check_files(const share::Settings& settings) {
  if (!settings.trace.empty()) share::Trace(settings.trace).flush();
  if (settings.profile.empty()) return;
  const std::filesystem::path profile = settings.profile;
  if (share::load_profile(profile).empty() && access(profile.parent_path().c_str(), W_OK) != 0) {
    fail_with_errno<InputError>("can't write the profile " + settings.profile);
  }
}

enum Verdict { kHasGpu, kNoGpu, kRefused };

// For a child process, since it starts CUDA.
Verdict check_gpus(const share::Settings& settings, const std::filesystem::path& folder) try {
  const share::DriverReport driver = share::ask_driver();
  if (!driver.problem.empty()) {
    if (settings.is_strict) fail("--strict: there is no GPU ({})", driver.problem);
    fmt::print(stderr, "sluice: no GPU ({}); running the command anyway\n", driver.problem);
    return kNoGpu;
  }
  for (const share::DriverReport::Gpu& gpu : driver.gpus) {
    if (settings.wants_mps && gpu.name.find(" MIG ") != std::string::npos) {
      fail("--mps can't serve {}, a MIG instance; without it, each is shared as a GPU is",
           gpu.name);
    }
    if (settings.is_strict) share::check_place(folder, gpu.uuid, settings.priority);
  }
  return kHasGpu;
} catch (const Error& refusal) {
  fmt::print(stderr, "sluice: {}\n", refusal.what());
  return kRefused;
}

int run(RunFlags flags) {
  auto& command = flags.command;
  if (!command.empty() && command.front() == "--") {
    command.erase(command.begin());
  } else if (!command.empty() && command.front().starts_with('-')) {
    fail("run has no flag {} (see --help)", command.front());
  }
  if (command.empty()) fail("run needs a command, as in: sluice run -- python train.py");

  const share::Settings settings = export_settings(flags);
  const std::filesystem::path folder = share::StateFolder().prepare();
  check_files(settings);

  const auto library = share::find_preload_library();
  const int verdict = share::in_child_process([&] { return check_gpus(settings, folder); });
  if (verdict == kRefused) return verdict;
  if (verdict > kRefused && settings.is_strict)
    fail<Error>("--strict: the driver crashed as it started");
  if (verdict == kHasGpu) {
    if (!library) fail<Error>("this build has no scheduler: it was made without CUDA's headers");
    if (settings.wants_mps) share::join_mps(folder, settings.priority);
  }
  if (library) share::preload(*library);
  return share::execute(command);
}

const Command run_command(
    "run", "Run a program as a client of the GPU scheduler", [](Flags& declare) {
      auto flags = std::make_shared<RunFlags>();
      flags->values.resize(share::options().size());
      for (size_t i = 0; const share::Option& option : share::options()) {
        declare.setting(option.flag, flags->values[i++], option.preset, option.help);
      }
      declare.remainder("-- COMMAND...", flags->command, "the program and its arguments");
      return Action([flags] { return run(*flags); });
    });

}  // namespace
}  // namespace sluice::cli
