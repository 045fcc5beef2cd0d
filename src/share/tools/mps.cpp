#include "share/tools/mps.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "share/ipc/file_lock.h"
#include "share/ipc/state_folder.h"
#include "share/settings.h"
#include "support/error.h"
#include "support/text.h"

namespace sluice::share {
namespace {

constexpr const char* kControl = "nvidia-cuda-mps-control";
constexpr const char* kNodeFolder = "mps-node";
constexpr size_t kLongestFolder = 85;  // The daemon's socket names must fit in 108 bytes.

bool shell(const std::string& command) { return std::system(command.c_str()) == 0; }

bool tell_daemon(const char* request) {
  return shell(fmt::format("echo {} | {} >/dev/null 2>&1", request, kControl));
}

bool is_for_node(const std::filesystem::path& folder) { return folder.filename() == kNodeFolder; }

// Gives its process id, or nothing if it won't start. A daemon that serves one user at a time would
// keep the others waiting, so its folder stays closed, and they run without MPS.
std::optional<pid_t> ensure_daemon(const std::filesystem::path& folder) {
  if (!tell_daemon("get_server_list")) {
    const bool serves_all = is_for_node(folder) && geteuid() == 0 &&
                            shell(fmt::format("{} -d -multiuser-server", kControl));
    chmod(folder.c_str(), serves_all ? 0755 : 0700);
    if (!serves_all && !shell(fmt::format("{} -d", kControl))) return std::nullopt;
  }
  pid_t daemon = 0;
  std::ifstream(folder / fmt::format("{}.pid", kControl)) >> daemon;
  return daemon;
}

// Leaves the terminal, the process group and every descriptor of the command behind.
void detach(int keep) {
  setsid();
  const int kept = fcntl(keep, F_DUPFD, 3);
  const int null = open("/dev/null", O_RDWR);
  for (const int stream : {0, 1, 2}) dup2(null, stream);
  dup2(kept, 3);
  fcntl(3, F_SETFD, FD_CLOEXEC);
  std::vector<int> others;  // closefrom came with glibc 2.34.
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd"))
    others.push_back(std::stoi(entry.path().filename()));
  for (const int other : others) {
    if (other > 3) close(other);
  }
  std::ignore = chdir("/");
  // The daemon numbers GPUs for all its clients, so it must see them all.
  unsetenv("CUDA_VISIBLE_DEVICES");
  unsetenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
  unsetenv("LD_PRELOAD");  // With our library, it would count as its own user.
}

// Every process under the command shares a lock on `users`, and a keeper stands in for the command
// itself. Afterwards one keeper stays, and ends the daemon once nobody holds that lock.
void keep_daemon(const std::filesystem::path& folder, pid_t command, Descriptor report) {
  const Descriptor door = open_state_file(folder / "door.lock");
  const Descriptor users = open_state_file(folder / "users.lock");
  const Descriptor last = open_state_file(folder / "last.lock");
  fchmod(users.get(), 0644);
  std::optional<pid_t> daemon;
  {
    const FileLock turn(door, timing::kDaemonStart);
    if (!turn || flock(users.get(), LOCK_SH) != 0) return;
    daemon = ensure_daemon(folder);
    if (!daemon) return;
  }
  std::ignore = write(report.get(), "!", 1);
  report = Descriptor();

  constexpr int kChecksBetweenRevivals = 20;
  for (int64_t checks = 1; kill(command, 0) == 0 || errno != ESRCH; ++checks) {
    system_clock().sleep(timing::kDaemonCheck);
    if (!is_for_node(folder) || checks % kChecksBetweenRevivals != 0) continue;
    if (const FileLock turn(door, timing::kDaemonStart); turn) daemon = ensure_daemon(folder);
  }
  if (const FileLock turn(door, timing::kDaemonStart); flock(last.get(), LOCK_EX | LOCK_NB) != 0)
    return;
  // Twice, since a process lets go for a moment as it starts another program.
  for (int unused = 0;; system_clock().sleep(timing::kDaemonCheck)) {
    const FileLock turn(door, timing::kDaemonStart), alone(users, 0ns);
    unused = alone ? unused + 1 : 0;
    if (unused < 2) continue;
    // If the folder was deleted, its path leads to no daemon or to a later one.
    struct stat status{};
    const bool is_deleted = fstat(users.get(), &status) == 0 && status.st_nlink == 0;
    if (!is_deleted) tell_daemon("quit");
    if (is_deleted && daemon > 0) kill(*daemon, SIGTERM);
    flock(last.get(), LOCK_UN);
    return;
  }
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

void start_or_join(const std::filesystem::path& folder) {
  if (!find_mps_control()) fail("--mps needs {}, which is not on the PATH", kControl);
  if (folder.native().size() > kLongestFolder) {
    fail("--mps needs a state folder with a shorter path than {}", folder.parent_path().string());
  }
  mkdir(folder.c_str(), S_IRWXU);
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid())
    fail("--mps can't use {}: it is not this user's own folder", folder.string());

  setenv("CUDA_MPS_PIPE_DIRECTORY", folder.c_str(), 1);
  setenv("CUDA_MPS_LOG_DIRECTORY", folder.c_str(), 1);
  if (!start_keeper(folder)) {
    fail<Error>("the MPS daemon didn't start; see {}", (folder / "control.log").string());
  }
}

}  // namespace

std::optional<std::filesystem::path> find_mps_control() {
  for (const std::filesystem::path folder : split_words(variable("PATH"), ":")) {
    if (access((folder / kControl).c_str(), X_OK) == 0) return folder / kControl;
  }
  return std::nullopt;
}

void keep_node_mps(const std::filesystem::path& state_folder) {
  start_or_join(state_folder / kNodeFolder);
}

std::optional<std::filesystem::path> find_node_mps(const std::filesystem::path& state_folder) {
  const auto folder = state_folder / kNodeFolder;
  const Descriptor users(open((folder / "users.lock").c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return users && !FileLock(users, 0ns) ? std::optional(folder) : std::nullopt;
}

// MPS has two: normal, and below it.
const char* mps_priority(int priority) { return priority > kLowestPriority / 2 ? "1" : "0"; }

void join_mps(const std::filesystem::path& state_folder, int priority) {
  if (const auto folder = find_node_mps(state_folder)) {
    setenv("CUDA_MPS_PIPE_DIRECTORY", folder->c_str(), 1);
  } else {
    // A daemon serves one user at a time, and would keep another's server from starting.
    struct stat status{};
    const bool is_owner = stat(state_folder.c_str(), &status) == 0 && status.st_uid == geteuid();
    start_or_join(state_folder / (is_owner ? "mps" : fmt::format("mps-{}", geteuid())));
  }
  setenv("CUDA_MPS_CLIENT_PRIORITY", mps_priority(priority), 1);
}

}  // namespace sluice::share
