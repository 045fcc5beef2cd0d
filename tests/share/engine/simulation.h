#pragma once

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <list>

#include "../fake/fake.h"
#include "share/slicing/slicer.h"
#include "support/rounding.h"

// The scheduler and the fake driver on virtual time. Everything runs on the test's own thread, and
// the same way each time.
namespace sluice::share {

class Timeline {
 public:
  struct Step {
    std::function<Nanos()> run;
    const bool* is_frozen;
    Nanos due;
    bool is_running = false;  // A step that sleeps lets the others run.
  };

  Nanos now() const { return now_; }
  Step& add(std::function<Nanos()> run, const bool& is_frozen) {
    return steps_.emplace_back(std::move(run), &is_frozen, now_);
  }

  // To the next event, but not past `limit`.
  void pass(Nanos limit = Clock::kNever) {
    Nanos next = std::min(limit, fake::run_streams());
    Step* first = nullptr;
    for (Step& step : steps_) {
      if (step.due <= next && !step.is_running && !*step.is_frozen) next = (first = &step)->due;
    }
    now_ = std::max(now_, next);
    fake::run_streams();
    if (!first) return;
    first->is_running = true;
    const Nanos pause = first->run();
    first->is_running = false;
    first->due = pause == Clock::kNever ? pause : now_ + std::max<Nanos>(pause, 1us);
  }

  void run_for(Nanos span) {
    for (const Nanos end = now_ + span; now_ < end;) pass(end);
  }

 private:
  Nanos now_ = 100s;
  std::list<Step> steps_;
};

// One process's view of the timeline. While it is frozen none of its timers runs, as after SIGSTOP.
class VirtualClock : public Clock {
 public:
  explicit VirtualClock(Timeline& timeline) : timeline_(timeline) {}

  Nanos now() const override { return timeline_.now(); }
  void sleep(Nanos span) override { timeline_.run_for(std::max<Nanos>(span, 1us)); }
  std::unique_ptr<Timer> repeat(const char*, std::function<Nanos()> step) override {
    return std::make_unique<VirtualTimer>(timeline_.add(std::move(step), is_frozen));
  }

  bool is_frozen = false;

 private:
  struct VirtualTimer : Timer {
    explicit VirtualTimer(Timeline::Step& step) : step(step) {}
    ~VirtualTimer() override { stop(); }
    void wake() override { step.due = 0ns; }
    void stop() final { step.is_frozen = &kStopped; }

    static constexpr bool kStopped = true;
    Timeline::Step& step;
  };

  Timeline& timeline_;
};

// A client with one thread, on the default stream of a context of its own.
class Program {
 public:
  Program(Timeline& timeline, Settings settings)
      : clock(timeline), timeline_(timeline), process_(std::move(settings), true, kDriver, clock) {}

  Client& client() {
    return *as_thread([&] { return process_.own_client(); });
  }
  Process& process() { return process_; }
  CUcontext context() { return &context_; }

  // Kernels of one duration are one kernel to the scheduler, unless they differ in `blocks`.
  CUresult launch(Nanos duration, int count = 1, unsigned blocks = 64,
                  CUstream stream = CU_STREAM_LEGACY) {
    const std::string name = std::to_string(duration.count());
    CUresult result = CUDA_SUCCESS;
    for (int i = 0; i < count && !result; ++i) {
      result = as_thread([&] { return issue(name, duration, blocks, stream); });
      issued_ += !result && stream == CU_STREAM_LEGACY;
    }
    return result;
  }

  // Runs a matmul that takes that long whole, and gives the number of its slices.
  int64_t multiply(const Matmul& matmul, Nanos duration, Nanos slice) {
    constexpr int64_t kTile = 128;
    const auto run = [&](const Matmul& part) {
      const Nanos share = scaled(duration, part.cost().flops / matmul.cost().flops);
      return issue("gemm", share, ceil_div(part.m, kTile) * ceil_div(part.n, kTile),
                   CU_STREAM_LEGACY);
    };
    const SliceRequest request{&client(), slice};
    const int64_t before = finished;
    as_thread(
        [&] { return run_in_slices({.name = "gemm", .matmul = matmul, .run = run}, request); });
    synchronise();
    return finished - before;
  }

  // A library's call of one kernel.
  void call(const Annotation& annotation, Nanos duration) {
    thread_.declared = annotation;
    request(duration);
  }
  bool would_cut(const Annotation& call) {
    return as_thread([&] { return bool(request_slices(process_, CU_STREAM_LEGACY, &call)); });
  }

  CUgraphExec capture(Nanos duration, int count) {
    CUstream stream = nullptr;
    CUgraph graph = nullptr;
    CUgraphExec exec = nullptr;
    as_thread([&] { return cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0); });
    cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    launch(duration, count, 64, stream);
    cuStreamEndCapture(stream, &graph);
    cuGraphInstantiate(&exec, graph, 0);
    graphs_.emplace_back(graph, cuGraphDestroy);
    graphs_.emplace_back(exec, cuGraphExecDestroy);
    process_.twins().add(exec, graph, client(), process_.context(&context_));
    return exec;
  }
  CUresult replay(CUgraphExec exec) {
    return as_thread(
        [&] { return submit(process_, GraphLaunch{exec, CU_STREAM_LEGACY, cuGraphLaunch}); });
  }

  // Gives the time that it took.
  Nanos synchronise() {
    const Nanos called = clock.now();
    Synchronisation wait;
    as_thread([&] { return wait.begin(process_), cuCtxSynchronize(), wait.end(process_), 0; });
    return clock.now() - called;
  }
  Nanos request(Nanos duration, int count = 1) {
    const Nanos start = clock.now();
    launch(duration, count);
    synchronise();
    return clock.now() - start;
  }

  // From now on it keeps a queue of such kernels, so that it is never idle.
  void keep_busy(Nanos duration, int64_t depth = 32) {
    loop_ = clock.repeat(
        "loop", [=, this] { return unfinished() < depth ? launch(duration), 5us : duration / 2; });
  }
  void stop_launching() { loop_.reset(); }

  int64_t unfinished() const { return issued_ - finished; }
  // The kernels that finish in that time.
  int64_t progress(Nanos span = 200ms) {
    const int64_t before = finished;
    timeline_.run_for(span);
    return finished - before;
  }

  VirtualClock clock;
  int64_t finished = 0;
  double slowness = 1;  // Of its kernels, as at a lower clock.
  Nanos launch_time{};  // In the driver, before the GPU hears of a kernel.

 private:
  static inline const Driver kDriver{[](const char* name) { return dlsym(RTLD_DEFAULT, name); }};

  static void count_finished(const FakeKernelArguments& kernel) {
    ++reinterpret_cast<Program*>(kernel.payload[0])->finished;
  }

  static CUresult launch_slowly(CUfunction function, unsigned x, unsigned y, unsigned z,
                                unsigned width, unsigned height, unsigned depth, unsigned bytes,
                                CUstream stream, void** parameters, void** extra) {
    const auto& kernel = *static_cast<FakeKernelArguments*>(parameters[0]);
    Program& program = *reinterpret_cast<Program*>(kernel.payload[0]);
    program.timeline_.run_for(program.launch_time);
    return cuLaunchKernel(function, x, y, z, width, height, depth, bytes, stream, parameters,
                          extra);
  }

  CUresult issue(const std::string& name, Nanos duration, unsigned blocks, CUstream stream) {
    FakeKernelArguments kernel{static_cast<int>(duration / 1us * slowness),
                               count_finished,
                               {reinterpret_cast<long>(this)}};
    void* parameters[] = {&kernel};
    KernelLaunch launch{.grid = {blocks, 1, 1},
                        .block = {128, 1, 1},
                        .stream = stream,
                        .parameters = parameters,
                        .entry = launch_slowly};
    cuModuleGetFunction(&launch.function, nullptr, name.c_str());
    return submit(process_, launch);
  }

  template <class Action>
  std::invoke_result_t<Action> as_thread(Action action) {
    CUcontext popped = nullptr;
    const ThreadState outer = std::exchange(this_thread, thread_);
    cuCtxPushCurrent(&context_);
    const auto result = action();
    cuCtxPopCurrent(&popped);
    thread_ = std::exchange(this_thread, outer);
    return result;
  }

  Timeline& timeline_;
  CUctx_st context_{0};
  ThreadState thread_;
  std::vector<std::shared_ptr<void>> graphs_;  // They outlive the process.
  Process process_;
  int64_t issued_ = 0;
  std::unique_ptr<Timer> loop_;
};

class Simulation : public testing::Test {
 protected:
  using Flags = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  Simulation() {
    setenv(kStateVariable, folder.c_str(), 1);
    fake::use_virtual_time(&gpu);
  }
  ~Simulation() override {
    programs_.clear();
    fake::use_virtual_time(nullptr);
    remove_all(folder);
  }

  // A program with those flags of `sluice run`, which has not used the GPU yet.
  Program& start(int priority, Flags flags = {}) {
    Settings settings = settings_from_environment();
    settings.client = 2 * programs_.size() + 1;
    settings.priority = priority;
    for (const auto& [flag, value] : flags)
      std::ranges::find(options(), flag, &Option::flag)->apply(value, flag, settings);
    return programs_.emplace_back(timeline, std::move(settings));
  }
  // One that has, and that the others have heard of.
  Program& client(int priority, Flags flags = {}) {
    Program& program = start(priority, flags);
    program.request(1us);
    run_for(30ms);
    return program;
  }

  void run_for(Nanos span) { timeline.run_for(span); }
  // Once what it had started has finished.
  bool is_held(Program& program) { return run_for(100ms), program.progress() == 0; }
  bool runs(Program& program) { return program.progress() > 20; }

  static constexpr int kHigh = kHighestPriority, kLow = kLowestPriority;
  const std::filesystem::path folder = testing::TempDir() + "sluice-" + std::to_string(random_id());
  Timeline timeline;
  fake::VirtualTime gpu{[this] { return timeline.now(); }, [this] { timeline.pass(); }};

 private:
  std::list<Program> programs_;
};

}  // namespace sluice::share
