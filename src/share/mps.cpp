#include "share/mps.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <sstream>
#include <thread>

#include "share/file_lock.h"
#include "share/policy.h"
#include "share/state_folder.h"
#include "support/error.h"

namespace sluice::share {
namespace {

constexpr const char* kControl = "nvidia-cuda-mps-control";
constexpr size_t kLongestFolder = 85;  // The daemon's socket names must fit in 108 bytes.
constexpr Nanos kStartPatience = 30s;

bool shell(const std::string& command) { return std::system(command.c_str()) == 0; }

bool tell_daemon(const char* request) {
  return shell(fmt::format("echo {} | {} >/dev/null 2>&1", request, kControl));
}

// Leaves the terminal, the process group and every descriptor of the command behind.
void detach(int keep) {
  setsid();
  const int kept = fcntl(keep, F_DUPFD, 3);
  const int null = open("/dev/null", O_RDWR);
  for (const int stream : {0, 1, 2}) dup2(null, stream);
  dup2(kept, 3);
  fcntl(3, F_SETFD, FD_CLOEXEC);
  closefrom(4);
  std::ignore = chdir("/");
  // The daemon numbers GPUs for all its clients, so it must see them all.
  unsetenv("CUDA_VISIBLE_DEVICES");
  unsetenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
}

// One keeper stands in for each command, which knows nothing of the daemon. The keepers share a
// lock, and the last one out ends the daemon.
void keep_daemon(const std::filesystem::path& folder, pid_t command, Descriptor report) {
  const Descriptor door = open_state_file(folder / "door.lock");
  const Descriptor users = open_state_file(folder / "users.lock");
  {
    const FileLock turn(door, kStartPatience);
    if (!turn || flock(users.get(), LOCK_SH) != 0) return;
    if (!tell_daemon("get_server_list") && !shell(fmt::format("{} -d", kControl))) return;
  }
  std::ignore = write(report.get(), "!", 1);
  report = Descriptor();

  while (kill(command, 0) == 0 || errno != ESRCH) std::this_thread::sleep_for(100ms);
  const FileLock turn(door, kStartPatience);
  if (flock(users.get(), LOCK_EX | LOCK_NB) == 0) tell_daemon("quit");
  flock(users.get(), LOCK_UN);
}

// The keeper is a grandchild, so that the command has no child that it didn't start.
bool start_keeper(const std::filesystem::path& folder) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail_with_errno("can't make a pipe");
  const Descriptor answer(ends[0]);
  const pid_t command = getpid();

  const pid_t child = fork();
  if (child == 0) {
    try {
      if (fork() == 0) {
        detach(ends[1]);
        keep_daemon(folder, command, Descriptor(3));
      }
    } catch (const std::exception&) {
      _exit(1);
    }
    _exit(0);
  }
  close(ends[1]);
  waitpid(child, nullptr, 0);
  char started = 0;
  return read(answer.get(), &started, 1) == 1;
}

}  // namespace

std::optional<std::filesystem::path> find_mps_control() {
  const char* search_path = std::getenv("PATH");
  std::istringstream folders(search_path ? search_path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    auto program = std::filesystem::path(folder) / kControl;
    if (access(program.c_str(), X_OK) == 0) return program;
  }
  return std::nullopt;
}

void join_mps(const std::filesystem::path& state_folder, int priority) {
  if (!find_mps_control()) fail("--mps needs {}, which is not on the PATH", kControl);
  const auto folder = state_folder / "mps";
  if (folder.native().size() > kLongestFolder) {
    fail("--mps needs a state folder with a shorter path than {}", state_folder.string());
  }
  create_directory(folder, state_folder);

  setenv("CUDA_MPS_PIPE_DIRECTORY", folder.c_str(), 1);
  setenv("CUDA_MPS_LOG_DIRECTORY", folder.c_str(), 1);
  if (!start_keeper(folder)) {
    fail<Error>("the MPS daemon didn't start; see {}", (folder / "control.log").string());
  }
  // MPS has two priorities: normal, and below it.
  setenv("CUDA_MPS_CLIENT_PRIORITY", priority > kLowestPriority / 2 ? "1" : "0", 1);
}

}  // namespace sluice::share
