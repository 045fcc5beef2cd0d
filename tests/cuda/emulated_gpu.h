#pragma once

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <map>
#include <thread>
#include <utility>

#include "cpu/compiler.h"
#include "cpu/device.h"
#include "cuda/codegen.h"
#include "cuda/compiler.h"
#include "runtime/kernel_cache.h"
#include "support/error.h"
#include "support/files.h"

// A device that runs generated CUDA on the host. emulation.hpp is the other half.
namespace sluice::cuda {

// As in emulation.hpp.
struct Block {
  unsigned thread, index;
  void (*yield)();
  void (*wait_for_cluster)();
  char** shared_bases;
  unsigned rank;
  bool failed;
  bool is_at_barrier;
  void* dynamic_shared;
};
using Entry = void (*)(Block*, const int64_t*);

// Runs a block's warps in turn, each as far as its next barrier, so a missing one shows. A warp's
// threads take turns as far as whatever they do together.
class BlockRunner {
 public:
  BlockRunner(const runtime::Launch& launch, std::barrier<>& cluster, void* dynamic_shared)
      : entry_(reinterpret_cast<Entry>(launch.function)),
        cluster_(cluster),
        dynamic_shared_(dynamic_shared),
        fibers_(launch.threads),
        stacks_(new char[launch.threads * kStackBytes]) {}

  bool run(unsigned index, unsigned rank, char** shared_bases, const int64_t* arguments) {
    running = this;
    arguments_ = arguments;
    block_ = {0,
              index,
              [] { swapcontext(&running->fibers_[running->block_.thread], &running->home_); },
              [] { running->cluster_.arrive_and_wait(); },
              shared_bases,
              rank,
              false,
              false,
              dynamic_shared_};
    for (size_t i = 0; i < fibers_.size(); ++i) {
      getcontext(&fibers_[i]);
      fibers_[i].uc_stack = {.ss_sp = &stacks_[i * kStackBytes], .ss_size = kStackBytes};
      fibers_[i].uc_link = &home_;
      makecontext(&fibers_[i], start, 0);
    }
    for (ended_ = 0; ended_ == 0;) {
      for (size_t first = 0; first < fibers_.size(); first += kWarp) run_warp(first);
    }
    EXPECT_EQ(ended_, fibers_.size()) << "some threads skipped a barrier";
    return !block_.failed;
  }

 private:
  static constexpr size_t kWarp = 32, kStackBytes = 1 << 16;
  static inline thread_local BlockRunner* running = nullptr;

  void run_warp(size_t first) {
    const size_t ended_before = ended_;
    for (block_.is_at_barrier = false; !block_.is_at_barrier && ended_ == ended_before;) {
      for (block_.thread = first; block_.thread < std::min(first + kWarp, fibers_.size());
           ++block_.thread) {
        swapcontext(&home_, &fibers_[block_.thread]);
      }
    }
  }

  static void start() {
    running->entry_(&running->block_, running->arguments_);
    ++running->ended_;
  }

  Entry entry_;
  std::barrier<>& cluster_;
  void* dynamic_shared_;
  std::vector<ucontext_t> fibers_;
  std::unique_ptr<char[]> stacks_;
  ucontext_t home_{};
  Block block_{};
  const int64_t* arguments_ = nullptr;
  size_t ended_ = 0;
};

class EmulatedGpu : public runtime::Device {
 public:
  // Few multiprocessors, so that small tensors take the paths of large ones.
  static constexpr Gpu kSmall{.capability = 90, .multiprocessors = 2, .least_tuned_bytes = 0};

  explicit EmulatedGpu(bool also_nvrtc, size_t choice = 0, const Gpu& gpu = kSmall)
      : gpu_(gpu), also_nvrtc_(also_nvrtc), choice_(choice) {}

  loop::Target target() const override { return gpu_.target(); }

  runtime::KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints,
                               bool wide) const override {
    return cuda::generate(kernel, hints, wide, gpu_);
  }

  std::string prelude() const override {
    return
#include "emulation.hpp.inc"
        +portable_prelude();
  }

  std::vector<void*> build(std::span<const runtime::KernelCode* const> offered) override {
    // Whichever candidate tuning chooses must be right.
    std::vector<const runtime::KernelCode*> kernels;
    for (const runtime::KernelCode* kernel : offered) {
      const size_t choice = choice_ % (kernel->candidates.size() + 1);
      kernels.push_back(choice == 0 ? kernel : &kernel->candidates[choice - 1]);
    }
    std::string source = prelude();
    runtime::KernelCode all{"all"};
    for (const runtime::KernelCode* kernel : kernels) {
      all.name = "all_" + runtime::digest(all.source += kernel->source);
      source += fmt::format(
          "{0}extern \"C\" void run_{1}(Block* b, const i64* a) {{ run_thread({1}, b, a); }}\n",
          kernel->source, kernel->name);
    }
    if (also_nvrtc_) compile_kernels(std::array{&std::as_const(all)}, gpu_.capability);

    const std::vector<std::string> flags = {
        "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error", "-ffp-contract=off"};
    const std::string path = ::testing::TempDir() + all.name + ".so";
    write_file_atomically(path, cpu::compile_library(source, flags));
    void* library = dlopen(path.c_str(), RTLD_NOW);
    std::filesystem::remove(path);
    if (!library) fail<Error>("{}", dlerror());
    std::vector<void*> entries;
    entries.reserve(kernels.size());
    for (size_t i = 0; i < kernels.size(); ++i) {
      entries.push_back(dlsym(library, ("run_" + kernels[i]->name).c_str()));
      EXPECT_LE(kernels[i]->shared_bytes, gpu_.shared_bytes());
      shared_bytes_[entries.back()] = kernels[i]->shared_bytes;
      if (kernels[i] != offered[i]) winners_[entries.back()] = *kernels[i];
    }
    return entries;
  }

  // In two slices, as a background job would.
  void launch(const runtime::Launch& asked, std::span<int64_t> given, runtime::Stream) override {
    runtime::Launch launch = asked;
    if (const auto winner = winners_.find(launch.function); winner != winners_.end()) {
      launch.tasks = winner->second.tasks.value();
      launch.threads = winner->second.threads;
      launch.cluster = winner->second.cluster;
    }
    std::barrier cluster(launch.cluster);
    std::vector<char*> shared_bases(launch.cluster);
    const int64_t cut = launch.tasks / launch.cluster / 2 * launch.cluster;
    std::vector<std::jthread> blocks;
    blocks.reserve(launch.cluster);
    for (int rank = 0; rank < launch.cluster; ++rank) {
      blocks.emplace_back([&, rank] {
        const int shared_bytes = shared_bytes_.at(launch.function);
        const runtime::Memory shared = allocate(shared_bytes, nullptr);
        BlockRunner runner(launch, cluster, shared.data);
        std::vector<int64_t> arguments(given.begin(), given.end());
        arguments.resize(given.size() + 2);  // The last is the flag for a bad index.
        int64_t& first_block = arguments[given.size()];
        for (int64_t block = rank; block < launch.tasks; block += launch.cluster) {
          first_block = block < cut ? 0 : cut;
          std::fill_n(static_cast<char*>(shared.data), shared_bytes, -1);  // NaN, in any type.
          EXPECT_TRUE(runner.run(block - first_block, rank, shared_bases.data(), arguments.data()));
        }
      });
    }
  }

  // It ends at a page that can't be touched, and starts as rubbish.
  runtime::Memory allocate(size_t bytes, runtime::Stream) override {
    constexpr size_t kPage = 1 << 16;
    const size_t usable = (bytes / kPage + 1) * kPage;
    auto* start = static_cast<char*>(
        mmap(nullptr, usable + kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    std::fill_n(start, usable, 0x7b);
    mprotect(start + usable, kPage, PROT_NONE);
    return {start + usable - (bytes + 15) / 16 * 16,
            std::shared_ptr<void>(start, [=](void* mapped) { munmap(mapped, usable + kPage); })};
  }

  void transfer(const runtime::Copy& copy, runtime::Stream) override {
    cpu::open_device()->transfer(copy, nullptr);
  }

 private:
  Gpu gpu_;
  bool also_nvrtc_;
  size_t choice_;
  std::map<void*, int> shared_bytes_;
  std::map<void*, runtime::KernelCode> winners_;  // As on a GPU, each brings its own grid.
};

}  // namespace sluice::cuda
