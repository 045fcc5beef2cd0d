// Generated CUDA, checked with no GPU: NVRTC compiles it, and an emulator runs it.

#include "cuda/codegen.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <array>
#include <barrier>
#include <cmath>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "cpu/compiler.h"
#include "cpu/device.h"
#include "cuda/compiler.h"
#include "graph/builder.h"
#include "graph/transform.h"
#include "programs.h"
#include "runtime/kernel_cache.h"
#include "support/error.h"
#include "support/files.h"

namespace sluice::cuda {
namespace {

// As in emulation.hpp.
struct Block {
  unsigned thread, index;
  void (*yield)();
  void (*wait_for_cluster)();
  char** shared_bases;
  unsigned rank;
  bool failed;
};
using Entry = void (*)(Block*, const int64_t*);

// Runs a block's threads in turn, each as far as its next barrier.
class BlockRunner {
 public:
  BlockRunner(const runtime::Launch& launch, std::barrier<>& cluster)
      : entry_(reinterpret_cast<Entry>(launch.function)),
        cluster_(cluster),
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
              false};
    for (size_t i = 0; i < fibers_.size(); ++i) {
      getcontext(&fibers_[i]);
      fibers_[i].uc_stack = {.ss_sp = &stacks_[i * kStackBytes], .ss_size = kStackBytes};
      fibers_[i].uc_link = &home_;
      makecontext(&fibers_[i], start, 0);
    }
    for (ended_ = 0; ended_ == 0;) {
      for (block_.thread = 0; block_.thread < fibers_.size(); ++block_.thread) {
        swapcontext(&home_, &fibers_[block_.thread]);
      }
    }
    EXPECT_EQ(ended_, fibers_.size()) << "some threads skipped a barrier";
    return !block_.failed;
  }

 private:
  static constexpr size_t kStackBytes = 1 << 15;
  static inline thread_local BlockRunner* running = nullptr;

  static void start() {
    running->entry_(&running->block_, running->arguments_);
    ++running->ended_;
  }

  Entry entry_;
  std::barrier<>& cluster_;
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
  explicit EmulatedGpu(bool also_nvrtc, size_t choice = 0)
      : also_nvrtc_(also_nvrtc), choice_(choice) {}

  loop::Target target() const override { return {true, gpu_.multiprocessors}; }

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
        BlockRunner runner(launch, cluster);
        std::vector<int64_t> arguments(given.begin(), given.end());
        int64_t& first_block = arguments.emplace_back();
        for (int64_t block = rank; block < launch.tasks; block += launch.cluster) {
          first_block = block < cut ? 0 : cut;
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
  Gpu gpu_{.capability = 90, .multiprocessors = 2, .least_tuned_bytes = 0};
  bool also_nvrtc_;
  size_t choice_;
  std::map<void*, runtime::KernelCode> winners_;  // As on a GPU, each brings its own grid.
};

TEST(CudaCode, CompilesAndMatchesTheInterpreter) {
  for (const auto& [name, build] : testing::test_programs()) {
    SCOPED_TRACE(name);
    testing::expect_matches_interpreter(build(), std::make_shared<EmulatedGpu>(true));
  }
}

graph::Graph normalized_rows(DType dtype, int64_t rows, int64_t length) {
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {dtype, {rows, length}});
  graph.add_output(rms_norm(softmax(x, 1) * 1000, {}, 1, 1e-5));
  return graph;
}

// In a cluster's registers, in its shared memory, and in the registers of one block.
TEST(CudaCode, EveryTilingOfALongRowMatchesTheInterpreter) {
  for (const auto& [dtype, rows, length] : {std::tuple(DType::kFloat16, 1, 24003),
                                            {DType::kFloat16, 2, 24003},
                                            {DType::kFloat16, 2, 24008},
                                            {DType::kFloat32, 2, 24008}}) {
    SCOPED_TRACE(fmt::format("{} by {} of {}", rows, length, dtype));
    testing::expect_matches_interpreter(normalized_rows(dtype, rows, length),
                                        std::make_shared<EmulatedGpu>(true));
  }
}

TEST(CudaCode, TuningChangesNoBit) {
  Tensor x(DType::kFloat32, {8, 4096});
  std::ranges::generate(x.values<float>(), [i = 0]() mutable { return std::sin(++i); });
  std::set<std::vector<float>> results;
  for (size_t choice = 0; choice < 3; ++choice) {
    const auto executable = compile(normalized_rows(DType::kFloat32, 8, 4096),
                                    {{std::make_shared<EmulatedGpu>(false, choice)}});
    results.insert(executable->run(std::array{x})[0].to_vector<float>());
  }
  EXPECT_EQ(results.size(), 1);
}

// Their code is the same, as is that of the casts of all a model's gradients under autocast.
TEST(CudaCode, TunedKernelsThatDifferOnlyInSizeKeepTheirOwnGrids) {
  for (size_t choice = 1; choice < 3; ++choice) {
    SCOPED_TRACE(choice);
    graph::Graph graph;
    for (const int64_t rows : {128, 256}) {
      const auto x = graph.add_input(fmt::format("x{}", rows), {DType::kBFloat16, {rows, 1024}});
      graph.add_output(cast(x, DType::kFloat32));
    }
    testing::expect_matches_interpreter(std::move(graph),
                                        std::make_shared<EmulatedGpu>(false, choice));
  }
}

TEST(CudaCode, RaggedRowsAreReadAndWrittenInWholeWords) {
  graph::Graph graph;
  const graph::Size length = graph.add_symbol("length", 500);
  graph.add_output(softmax(graph.add_input("x", {DType::kFloat16, {64, length}}), 1));
  const std::string source =
      explain(std::move(graph), {{std::make_shared<EmulatedGpu>(false)}}).source;
  EXPECT_NE(source.find("store_lanes("), source.npos);
  EXPECT_EQ(source.find("load("), source.npos);
}

TEST(CudaCode, AFoldedConvolutionMatchesTheInterpreter) {
  graph::Graph graph;
  const graph::Value x = graph.add_input("x", {DType::kFloat16, {1, 3, 9, 12}});
  const graph::Value weight = graph.add_input("w", {DType::kFloat16, {2, 3, 5, 3}});
  graph.add_output(
      conv(x, weight, {}, {.strides = {2, 3}, .pad_before = {2, 1}, .pad_after = {2, 0}}));
  EXPECT_EQ(graph::fold_strides(graph).outputs()[0].value->operands[0].size(1), 24);
  testing::expect_matches_interpreter(std::move(graph), std::make_shared<EmulatedGpu>(false));
}

TEST(CudaCode, RandomProgramsMatchTheInterpreter) {
  for (unsigned seed = 100; seed < 108; ++seed) {
    SCOPED_TRACE(seed);
    testing::expect_matches_interpreter(testing::random_program(seed),
                                        std::make_shared<EmulatedGpu>(false));
  }
}

TEST(CudaCode, TheCopyKernelCompilesForOldAndNewGpus) {
  const runtime::KernelCode copier = copy_kernel();
  for (const int capability : {75, 90}) {
    EXPECT_TRUE(compile_kernels(std::array{&copier}, capability)[0].starts_with("\177ELF"));
  }
}

}  // namespace
}  // namespace sluice::cuda
