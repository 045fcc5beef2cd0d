#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

// What it takes to start a program under the scheduler.
namespace sluice::share {

struct DriverReport {
  struct Gpu {
    std::string name, uuid;
    bool is_exclusive;  // Its compute mode admits one process.
  };

  std::string problem;  // Why there is no GPU to use, or empty.
  int version = 0;      // Of CUDA: 13000 for 13.0.
  std::vector<Gpu> gpus;
};

// This starts CUDA, which can't be undone.
DriverReport ask_driver();

// Throws unless a client of that priority would find a place on that GPU.
void check_place(const std::filesystem::path& folder, const std::string& gpu, int priority);

// The exit status of `body`, run in a child process.
int in_child_process(const std::function<int()>& body);

// The folder above that of the running program.
std::filesystem::path installation();

// Beside the running program. Nothing if it was built without CUDA.
std::optional<std::filesystem::path> find_preload_library();

// Adds the library to LD_PRELOAD, after whatever is there.
void preload(const std::filesystem::path& library);

// Becomes the command. If it can't, says why and gives a shell's status for that.
int execute(const std::vector<std::string>& command);

}  // namespace sluice::share
