#include "cuda/compiler.h"

#include <fmt/ranges.h>
#include <nvrtc.h>

#include <memory>

#include "cuda/codegen.h"
#include "cuda/driver.h"
#include "runtime/kernel_cache.h"
#include "runtime/parallel.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::cuda {
namespace {

struct Nvrtc {
  void* library = load_nvidia_library("libnvrtc.so.13");

  SLUICE_IMPORT(nvrtcGetErrorString);
  SLUICE_IMPORT(nvrtcCreateProgram);
  SLUICE_IMPORT(nvrtcDestroyProgram);
  SLUICE_IMPORT(nvrtcCompileProgram);
  SLUICE_IMPORT(nvrtcGetProgramLogSize);
  SLUICE_IMPORT(nvrtcGetProgramLog);
  SLUICE_IMPORT(nvrtcGetCUBINSize);
  SLUICE_IMPORT(nvrtcGetCUBIN);
};

std::string compile_to_cubin(const std::string& name, const std::string& source,
                             std::span<const char* const> options) {
  static const Nvrtc nvrtc;
  const auto check = [&](nvrtcResult result) {
    if (result != NVRTC_SUCCESS) fail<Error>("NVRTC: {}", nvrtc.nvrtcGetErrorString(result));
  };
  nvrtcProgram program = nullptr;
  check(nvrtc.nvrtcCreateProgram(&program, source.c_str(), name.c_str(), 0, nullptr, nullptr));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);

  size_t size = 0;
  if (nvrtc.nvrtcCompileProgram(program, std::ssize(options), options.data()) != NVRTC_SUCCESS) {
    check(nvrtc.nvrtcGetProgramLogSize(program, &size));
    std::string log(size, '\0');
    check(nvrtc.nvrtcGetProgramLog(program, log.data()));
    fail<Error>("NVRTC failed on generated code:\n{}", log.substr(0, 4000).c_str());
  }
  check(nvrtc.nvrtcGetCUBINSize(program, &size));
  std::string cubin(size, '\0');
  check(nvrtc.nvrtcGetCUBIN(program, cubin.data()));
  return cubin;
}

}  // namespace

std::vector<std::string> compile_kernels(std::span<const runtime::KernelCode* const> kernels,
                                         int capability) {
  const std::string prelude = std::string(ptx_prelude()) + portable_prelude();
  const std::string architecture = fmt::format("--gpu-architecture=sm_{}{}", capability,
                                               Gpu{capability}.has_warp_groups() ? "a" : "");
  // Products are not contracted into sums: x * 1e30 - max(x * 1e30) must be zero at the maximum.
  const std::vector<const char*> options = {architecture.c_str(), "--std=c++17", "--fmad=false",
                                            "-w"};
  const runtime::KernelCache cache(fmt::format("{} {}", options, prelude), ".cubin");

  std::vector<std::string> cubins;
  std::vector<size_t> missing;
  for (const runtime::KernelCode* kernel : kernels) {
    cubins.push_back(kernel->binary.empty() ? cache.read(kernel->name).value_or("")
                                            : kernel->binary);
    if (cubins.back().empty()) missing.push_back(cubins.size() - 1);
  }
  if (!missing.empty()) log::info("compiling {} CUDA kernels", missing.size());
  runtime::run_in_parallel(missing.size(), [&](size_t job) {
    const runtime::KernelCode& kernel = *kernels[missing[job]];
    cubins[missing[job]] = compile_to_cubin(kernel.name, prelude + kernel.source, options);
    cache.write({&kernel.name, 1}, cubins[missing[job]]);
  });
  return cubins;
}

}  // namespace sluice::cuda
