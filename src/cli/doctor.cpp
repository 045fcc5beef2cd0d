#include <dlfcn.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <memory>

#include "cli/command.h"
#include "gpu/loader.h"
#include "share/ipc/state_folder.h"
#include "share/policy/admission.h"
#include "share/tools/launch.h"
#include "share/tools/mps.h"
#include "share/tools/outsiders.h"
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

void warn(const char* topic, const std::string& finding) {
  fmt::print("{:<8}{:<14}{}\n", "WARNING", topic, finding);
}

void check_driver_and_gpus(const share::DriverReport& driver) {
  const std::string release =
      fmt::format("CUDA {}.{}", driver.version / 1000, driver.version % 1000 / 10);
  say_text(driver.version >= 12000, "driver", driver.version ? release : "none");
  if (!driver.problem.empty()) say_text(false, "GPU", "no GPU: " + driver.problem);
  for (const auto& gpu : driver.gpus) {
    say_text(true, "GPU",
             gpu.name + (gpu.is_exclusive ? ", in exclusive mode: every client needs --mps" : ""));
  }
}

// What Sluice does without a function that came after CUDA 12.0.
void check_features() {
  constexpr struct {
    const char *function, *since, *loss;
  } kFeatures[] = {
      {"cuFuncGetName", "12.3", "kernels have no names, and are not rewritten"},
      {"cuGraphGetEdges_v2", "12.3", "a graph gets one gate in front, and none inside"},
      {"cuGreenCtxStreamCreate", "12.5", "--confine does nothing"},
  };
  void* driver = gpu::loaded_driver();
  for (const auto& [function, since, loss] : kFeatures) {
    if (driver && !dlsym(driver, function))
      warn("features", fmt::format("{}: that takes a driver of CUDA {}", loss, since));
  }
}

// A process outside may be meant to be there, so it is no problem of the machine's.
void check_processes(const std::filesystem::path& folder) {
  const share::Snapshot snapshot = share::take_snapshot(folder, {});
  for (const share::ClientReport& client : snapshot.clients) {
    if (client.state == client.kUnscheduled)
      say_text(false, "processes", client.name + " runs unscheduled");
  }
  for (const std::string& outsider : share::describe_outsiders(snapshot)) {
    warn("processes", outsider + ", so it is neither held nor protected");
  }
}

void check_state_folder(const share::DriverReport& driver) try {
  const std::filesystem::path folder = share::StateFolder().prepare();
  check_processes(folder);
  for (const auto& gpu : driver.gpus) share::check_place(folder, gpu.uuid, share::kLowestPriority);
  // The driver can pin, and so gate on, only memory that no disk backs.
  struct statfs status{};
  const bool in_memory = statfs(folder.c_str(), &status) == 0 && status.f_type == TMPFS_MAGIC;
  say_text(
      in_memory, "state folder",
      folder.string() + (in_memory ? "" : " is not on tmpfs, so the driver may not gate on it"));
} catch (const Error& error) {
  say(false, "state folder", error.what());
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
  const share::DriverReport driver = share::ask_driver();
  check_driver_and_gpus(driver);
  check_features();
  const auto control = share::find_mps_control();
  say_text(true, "MPS", control ? control->string() : "not installed; only --mps needs it");
  check_state_folder(driver);
  check_hooks(driver.problem.empty());
  return is_healthy ? 0 : 1;
}

const Command doctor_command("doctor", "Check that this machine can share its GPUs",
                             [](Flags&) { return Action(doctor); });

}  // namespace
}  // namespace sluice::cli
