#include "cpu/device.h"

#include <omp.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "cpu/codegen.h"
#include "cpu/compiler.h"
#include "cpu/huge_pages.h"
#include "cpu/threads.h"
#include "support/error.h"

namespace sluice::cpu {
namespace {

class CpuDevice : public runtime::Device {
 public:
  loop::Target target() const override { return {.workers = omp_get_max_threads()}; }

  runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints,
                               bool /*wide*/) const override {
    return cpu::generate(kernel, hints);
  }

  std::string prelude() const override { return cpu::prelude(); }

  std::vector<void*> build(std::span<const runtime::KernelCode* const> kernels) override {
    return build_kernels(kernels);
  }

  std::string export_kernels(std::span<const runtime::KernelCode> kernels) const override {
    return cpu::export_kernels(kernels);
  }

  std::vector<void*> import_kernels(std::span<const runtime::KernelCode> kernels,
                                    const std::filesystem::path& file) override {
    return cpu::import_kernels(kernels, file);
  }

  std::vector<std::string> features() const override { return instruction_sets(); }

  void launch(const runtime::Launch& launch, std::span<int64_t> arguments,
              runtime::Stream) override {
    const auto function = reinterpret_cast<KernelFunction>(launch.function);
    const int threads = launch.serial ? 1 : threads_for(launch.work.flops + launch.work.bytes);
    std::atomic<bool> failed = false;
    share_out(launch.tasks, threads, [&](int64_t begin, int64_t end) {
      if (function(arguments.data(), begin, end)) failed = true;
    });
    if (failed) fail("index out of range");
  }

  runtime::Memory allocate(size_t bytes, runtime::Stream) override {
    constexpr size_t kLine = 64;
    void* data = std::aligned_alloc(kLine, (bytes / kLine + 1) * kLine);
    if (!data) fail<Error>("out of memory: can't allocate {} bytes", bytes);
    prefer_huge_pages(data, bytes);
    return {data, std::shared_ptr<void>(data, std::free)};
  }

  void transfer(const runtime::Copy& copy, runtime::Stream) override {
    if (copy.bytes != 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
};

}  // namespace

std::shared_ptr<runtime::Device> open_device() { return std::make_shared<CpuDevice>(); }

}  // namespace sluice::cpu
