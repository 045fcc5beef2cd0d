#include <unistd.h>

#include <memory>

#include "cli/command.h"
#include "share/launch.h"
#include "share/mps.h"
#include "share/profile_file.h"
#include "share/roster.h"
#include "share/settings.h"
#include "share/state_folder.h"
#include "share/trace.h"
#include "support/error.h"

namespace sluice::cli {
namespace {

struct RunFlags {
  std::vector<std::string> values;  // One for each of share::options().
  bool mps = false;
  std::vector<std::string> command;
};

// The program and, for an interpreter, the first thing that looks like its script.
std::string default_name(const std::vector<std::string>& command) {
  const auto last_part = [](const std::string& word) { return word.substr(word.rfind('/') + 1); };
  const bool has_script = command.size() > 1 && !command[1].starts_with('-');
  return last_part(command[0]) + (has_script ? " " + last_part(command[1]) : "");
}

// The library can only warn once the program is running, so everything is tried here.
share::Settings export_settings(const RunFlags& flags) {
  share::Settings settings;
  for (size_t i = 0; const share::Option& option : share::options()) {
    std::string value = flags.values[i++];
    const std::string_view flag = option.flag;
    if (flag == "--name" && value.empty()) value = default_name(flags.command);
    // The command may change its folder.
    if ((flag == "--trace" || flag == "--profile") && !value.empty()) {
      value = std::filesystem::absolute(value);
    }
    if (!value.empty() || *option.preset) option.apply(value, flag, settings);
    setenv(option.variable, value.c_str(), 1);
  }
  setenv(share::kClientVariable, fmt::format("{:x}", share::random_id()).c_str(), 1);
  return settings;
}

void check_files(const share::Settings& settings) {
  if (!settings.trace.empty()) share::Trace(settings.trace).flush();
  if (settings.profile.empty()) return;
  const std::filesystem::path profile = settings.profile;
  if (share::load_profile(profile).empty() && access(profile.parent_path().c_str(), W_OK) != 0) {
    fail_with_errno<InputError>("can't write the profile " + settings.profile);
  }
}

std::filesystem::path export_state_folder() {
  const std::filesystem::path folder = share::state_folder();
  share::Roster::check_folder(folder);
  if (const char* chosen = std::getenv(share::kStateVariable); chosen && *chosen) {
    setenv(share::kStateVariable, folder.c_str(), 1);
  }
  return folder;
}

bool announce_missing_gpu() {
  return share::in_child_process([] {
           const std::string problem = share::ask_driver().problem;
           if (problem.empty()) return 0;
           fmt::print(stderr, "sluice: no GPU ({}); running the command anyway\n", problem);
           return 1;
         }) != 0;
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
  const std::filesystem::path folder = export_state_folder();
  check_files(settings);

  const auto library = share::find_preload_library();
  if (!announce_missing_gpu()) {
    if (!library) fail<Error>("this build has no scheduler: it was made without CUDA's headers");
    if (flags.mps) share::join_mps(folder, settings.priority);
  }
  if (library) share::preload(*library);
  return share::execute(command);
}

const Command run_command(
    "run", "Run a program as a client of the GPU scheduler", [](Flags& declare) {
      auto flags = std::make_shared<RunFlags>();
      flags->values.reserve(share::options().size());
      for (const share::Option& option : share::options()) {
        declare.optional(option.flag, flags->values.emplace_back(option.preset), option.help);
      }
      declare.toggle("--mps", flags->mps,
                     "Share through a private MPS daemon: faster, but less isolated");
      declare.remainder("-- COMMAND...", flags->command, "the program and its arguments");
      return Action([flags] { return run(*flags); });
    });

}  // namespace
}  // namespace sluice::cli
