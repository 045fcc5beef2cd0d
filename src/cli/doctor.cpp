#include <dlfcn.h>
#include <fmt/ranges.h>

#include <memory>

#include "cli/command.h"
#include "share/launch.h"
#include "share/mps.h"
#include "share/roster.h"
#include "share/state_folder.h"
#include "support/error.h"

namespace sluice::cli {
namespace {

// Set for the copy of this program that runs with the library preloaded.
constexpr const char* kInsideVariable = "SLUICE_DOCTOR_INSIDE";

bool is_healthy = true;

void say(bool is_good, const char* topic, const char* finding) {
  fmt::print("{:<8}{:<14}{}\n", is_good ? "ok" : "PROBLEM", topic, finding);
  is_healthy &= is_good;
}

void say_text(bool is_good, const char* topic, const std::string& finding) {
  say(is_good, topic, finding.c_str());
}

bool check_driver_and_gpus() {
  const share::DriverReport driver = share::ask_driver();
  const std::string release =
      fmt::format("CUDA {}.{}", driver.version / 1000, driver.version % 1000 / 10);
  say_text(driver.version >= 12000, "driver", driver.version ? release : "none");
  say_text(driver.problem.empty(), "GPU",
           driver.problem.empty() ? fmt::format("{}", fmt::join(driver.gpus, ", "))
                                  : "no GPU: " + driver.problem);
  return driver.problem.empty();
}

void check_state_folder() {
  try {
    const std::filesystem::path folder = share::state_folder();
    share::Roster::check_folder(folder);
    const bool in_memory = share::is_in_memory(folder);
    say_text(
        in_memory, "state folder",
        folder.string() + (in_memory ? "" : " is not on tmpfs, so the driver may not gate on it"));
  } catch (const Error& error) {
    say(false, "state folder", error.what());
  }
}

int check_from_inside() {
  share::ask_driver();
  const auto self_check =
      reinterpret_cast<void (*)(decltype(&say))>(dlsym(RTLD_DEFAULT, "sluice_self_check"));
  self_check ? self_check(say) : say(false, "hooks", "the loader refused the library");
  return is_healthy ? 0 : 1;
}

void check_hooks(bool has_gpu) {
  const auto library = share::find_preload_library();
  if (!library) return say(false, "hooks", "this build was made without CUDA's headers");
  if (!has_gpu)
    return say_text(true, "hooks", library->string() + " is there; trying it takes a GPU");

  const int status = share::in_child_process([&] {
    setenv(kInsideVariable, "1", 1);
    setenv("SLUICE_PRIORITY", "low", 1);
    share::preload(*library);
    return share::execute({std::filesystem::canonical("/proc/self/exe"), "doctor"});
  });
  if (status > 1) say_text(false, "hooks", fmt::format("the trial ended with status {}", status));
  is_healthy &= status == 0;
}

int doctor() {
  if (std::getenv(kInsideVariable)) return check_from_inside();
  const bool has_gpu = check_driver_and_gpus();
  const auto control = share::find_mps_control();
  say_text(true, "MPS", control ? control->string() : "not installed; only --mps needs it");
  check_state_folder();
  check_hooks(has_gpu);
  return is_healthy ? 0 : 1;
}

const Command doctor_command("doctor", "Check that this machine can share its GPUs",
                             [](Flags&) { return Action(doctor); });

}  // namespace
}  // namespace sluice::cli
