#include "share/tools/launch.h"

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "gpu/loader.h"
#include "share/ipc/client_table.h"
#include "support/error.h"

namespace sluice::share {
namespace {

void append_to_list(const char* variable, const std::string& item) {
  const char* list = std::getenv(variable);
  if (!list || !*list) {
    setenv(variable, item.c_str(), 1);
  } else if (!std::string_view(list).ends_with(item)) {
    setenv(variable, fmt::format("{}:{}", list, item).c_str(), 1);
  }
}

}  // namespace

DriverReport ask_driver() {
  void* driver = nullptr;
  try {
    driver = gpu::load_nvidia_library(gpu::kDriverFile);
  } catch (const Error&) {
    return {.problem = "no NVIDIA driver is installed"};
  }
  // By name, since a build may lack CUDA's headers.
  const auto call = [&](const char* name, auto... args) {
    const auto function = reinterpret_cast<int (*)(decltype(args)...)>(dlsym(driver, name));
    return function ? function(args...) : -1;
  };

  DriverReport report;
  call("cuDriverGetVersion", &report.version);
  int count = 0;
  if (const int error = call("cuInit", 0U); error != 0) {
    const char* text = nullptr;
    call("cuGetErrorString", error, &text);
    report.problem = fmt::format("the driver says: {}", text ? text : std::to_string(error));
  } else if (call("cuDeviceGetCount", &count) != 0 || count == 0) {
    report.problem = "the driver sees none";
  }
  for (int device = 0; device < count; ++device) {
    constexpr int kComputeMode = 20, kExclusiveProcess = 3;
    char name[256] = "", uuid[16] = "";
    int mode = 0;
    call("cuDeviceGetName", +name, int{sizeof name}, device);
    call("cuDeviceGetUuid_v2", +uuid, device);
    call("cuDeviceGetAttribute", &mode, kComputeMode, device);
    report.gpus.push_back({name, gpu::uuid_text(uuid), mode == kExclusiveProcess});
  }
  return report;
}

void check_place(const std::filesystem::path& folder, const std::string& gpu, int priority) {
  ClientTable().join(folder / (gpu + ClientTable::kExtension), priority);
}

int in_child_process(const std::function<int()>& body) {
  std::fflush(nullptr);
  const auto inherited =
      std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, waitpid learns nothing.
  const pid_t child = fork();
  if (child < 0) fail_with_errno("can't start a process");
  if (child == 0) _exit(body());
  int status = 0;
  waitpid(child, &status, 0);
  std::signal(SIGCHLD, inherited);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::filesystem::path installation() {
  return std::filesystem::canonical("/proc/self/exe").parent_path().parent_path();
}

std::optional<std::filesystem::path> find_preload_library() {
  const auto library = installation() / "lib" / "libsluice.so";
  return exists(library) ? std::optional(library) : std::nullopt;
}

void preload(const std::filesystem::path& library) {
  if (library.native().find(':') != std::string::npos) {
    fail<Error>("can't preload {}: the loader takes no colon in a path", library.string());
  }
  // The loader splits LD_PRELOAD at spaces, but not its search path.
  const bool has_space = library.native().find(' ') != std::string::npos;
  if (has_space) append_to_list("LD_LIBRARY_PATH", library.parent_path());
  append_to_list("LD_PRELOAD", has_space ? library.filename() : library);
}

int execute(const std::vector<std::string>& command) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words.front(), words.data());
  const int cause = errno;
  fmt::print(stderr, "sluice: can't run {}: {}\n", command.front(), std::strerror(cause));
  return cause == ENOENT ? 127 : 126;
}

}  // namespace sluice::share
