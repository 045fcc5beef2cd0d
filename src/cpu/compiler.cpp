#include "cpu/compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/ranges.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "cpu/codegen.h"
#include "runtime/kernel_cache.h"
#include "runtime/parallel.h"
#include "support/error.h"
#include "support/files.h"
#include "support/log.h"

namespace sluice::cpu {
namespace {

namespace fs = std::filesystem;

// Starting a compiler costs as much as a few kernels do.
constexpr size_t kMinKernelsPerRun = 4;

class ScratchFolder {
 public:
  ScratchFolder() : path_((fs::temp_directory_path() / "sluice-XXXXXX").string()) {
    if (!mkdtemp(path_.data())) fail_with_errno("can't make " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  std::string operator/(std::string_view name) const { return fs::path(path_) / name; }

 private:
  std::string path_;
};

std::vector<std::string> compiler_command() {
  const char* chosen = std::getenv("CXX");
  std::istringstream words(chosen ? chosen : "");
  std::vector<std::string> command(std::istream_iterator<std::string>(words), {});
  return command.empty() ? std::vector<std::string>{"c++"} : command;
}

// Products are not contracted into sums: x * 1e30 - max(x * 1e30) must be zero at the maximum.
std::vector<std::string> kernel_flags() {
  return {"-O2",
          "-march=native",
#ifdef __x86_64__
          "-mprefer-vector-width=512",
#endif
          "-fopenmp-simd",
          "-ffp-contract=off",
          "-fno-math-errno",
          "-fno-trapping-math",
          "-fno-exceptions",
          "-fno-asynchronous-unwind-tables",
          "-fno-stack-protector",
          "-nostdlib",
          "-lm"};
}

// What -march=native depends on.
const std::string& processor_features() {
  static const std::string features = [] {
    std::ifstream info("/proc/cpuinfo");
    std::string line;
    while (std::getline(info, line) && !line.starts_with("flags") &&
           !line.starts_with("Features")) {
    }
    return line;
  }();
  return features;
}

void run_command(std::vector<std::string> command, const std::string& log_file) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log_file.c_str(), O_WRONLY | O_CREAT,
                                   0600);
  pid_t child = 0;
  errno = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  const int cause = errno;
  posix_spawn_file_actions_destroy(&actions);
  if (cause != 0) {
    fail<Error>(
        "CPU kernels need a C++ compiler, but '{}' can't be run: {}; install one or set CXX",
        command[0], std::generic_category().message(cause));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (status != 0) {
    fail<Error>("'{}' failed on generated code:\n{}", command[0],
                read_file(log_file, SIZE_MAX).substr(0, 4000));
  }
}

// Libraries stay loaded until the process ends.
void* open_library(const fs::path& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) fail<Error>("can't load a compiled kernel: {}", dlerror());
  return library;
}

}  // namespace

std::string compile_library(const std::string& source, std::span<const std::string> flags) {
  const ScratchFolder folder;
  write_file_atomically(folder / "kernels.cpp", source);
  std::vector<std::string> command = compiler_command();
  command.insert(command.end(), {"-std=c++17", "-w", "-pipe", "-fPIC", "-shared", "-o",
                                 folder / "kernels.so", folder / "kernels.cpp"});
  command.insert(command.end(), flags.begin(), flags.end());
  run_command(std::move(command), folder / "log");
  return read_file(folder / "kernels.so", SIZE_MAX);
}

std::vector<void*> build_kernels(std::span<const runtime::KernelCode* const> kernels) {
  const std::string common = prelude();
  const std::vector<std::string> flags = kernel_flags();
  const runtime::KernelCache cache(
      fmt::format("{} {} {} {}", compiler_command(), flags, processor_features(), common), ".so");

  std::vector<void*> functions(kernels.size());
  // One library often holds many of the kernels.
  const auto load = [&](const std::string& name) {
    void* library = open_library(cache.path_of(name));
    for (size_t i = 0; i < kernels.size(); ++i) {
      if (!functions[i]) functions[i] = dlsym(library, kernels[i]->name.c_str());
    }
  };
  std::vector<const runtime::KernelCode*> missing;
  for (size_t i = 0; i < kernels.size(); ++i) {
    if (!functions[i] && cache.read(kernels[i]->name)) load(kernels[i]->name);
    if (!functions[i]) missing.push_back(kernels[i]);
  }
  if (missing.empty()) return functions;

  log::info("compiling {} CPU kernels", missing.size());
  const size_t runs =
      std::clamp<size_t>(missing.size() / kMinKernelsPerRun, 1, runtime::available_cores());
  runtime::run_in_parallel(runs, [&](size_t run) {
    std::string source = common;
    std::vector<std::string> names;
    for (size_t i = run; i < missing.size(); i += runs) {
      source += missing[i]->source;
      names.push_back(missing[i]->name);
    }
    cache.write(names, compile_library(source, flags));
  });
  for (size_t i = 0; i < kernels.size(); ++i) {
    if (!functions[i]) load(kernels[i]->name);
    SLUICE_ASSERT(functions[i]);
  }
  return functions;
}

std::string export_kernels(std::span<const runtime::KernelCode> kernels) {
  log::info("compiling {} CPU kernels", kernels.size());
  std::string source = prelude();
  for (const runtime::KernelCode& kernel : kernels) source += kernel.source;
  return compile_library(source, kernel_flags());
}

std::vector<void*> import_kernels(std::span<const runtime::KernelCode> kernels,
                                  const fs::path& file) {
  void* library = open_library(file);
  std::vector<void*> functions;
  for (const runtime::KernelCode& kernel : kernels) {
    functions.push_back(dlsym(library, kernel.name.c_str()));
    if (!functions.back()) fail("{} lacks the kernel {}", file.string(), kernel.name);
  }
  return functions;
}

// Those that a compiler may use unasked.
std::vector<std::string> instruction_sets() {
  constexpr std::string_view kFamilies[] = {"sse", "ssse", "avx",    "fma",   "f16c",
                                            "bmi", "abm",  "popcnt", "movbe", "gfni",
                                            "xop", "tbm",  "apx",    "asimd", "sve"};
  std::istringstream words(processor_features());
  std::vector<std::string> sets(std::istream_iterator<std::string>(words), {});
  std::erase_if(sets, [&](const std::string& word) {
    return std::ranges::none_of(kFamilies, [&](auto family) { return word.starts_with(family); });
  });
  return sets;
}

}  // namespace sluice::cpu
