#include "cmdq/reports/sweep.h"

#include <chrono>
#include <filesystem>
#include <memory>

#include "cli/compile_flags.h"
#include "cmdq/checker/checker.h"
#include "pipeline/npu_workload.h"
#include "support/error.h"
#include "support/output_folder.h"

namespace sluice::cli {
namespace {

struct SweepFlags : CompileFlags {
  std::vector<std::string> vary;
  std::string output;
};

struct Design {
  cmdq::Hardware hardware;
  npu::QConfig qconfig;
};

// The keys `hw` and `qconfig` replace a whole description, so they apply before the others.
Design design_at(const cmdq::Sweep& sweep, const cmdq::SweepPoint& point, Design design) {
  for (size_t i = 0; i < sweep.axes.size(); ++i) {
    if (sweep.axes[i].key == "hw") design.hardware = cmdq::load_hardware(point.values[i]);
    if (sweep.axes[i].key == "qconfig") design.qconfig = npu::load_qconfig(point.values[i]);
  }
  for (size_t i = 0; i < sweep.axes.size(); ++i) {
    const std::string& key = sweep.axes[i].key;
    if (npu::is_qconfig_key(key) || key.starts_with("qconfig.")) {
      npu::set_qconfig_key(design.qconfig, key, point.values[i]);
    } else if (key != "hw" && key != "qconfig") {
      cmdq::set_hardware_key(design.hardware, key, point.values[i]);
    }
  }
  for (size_t i = 0; i < sweep.axes.size(); ++i) {  // A rate that is given beats the array's.
    if (sweep.axes[i].key.ends_with("macs_per_cycle_base"))
      cmdq::set_hardware_key(design.hardware, sweep.axes[i].key, point.values[i]);
  }
  return design;
}

// A design that the model doesn't fit is a result like any other.
void evaluate(cmdq::SweepPoint& point, const npu::Workload& model, const Design& design,
              const npu::Effort& effort) {
  try {
    const cmdq::Program program =
        npu::compile(model, design.hardware, design.qconfig, effort).program;
    cmdq::check(program);
    point.measure(program);
  } catch (const InputError& mistake) {
    point.error = mistake.what();
  }
}

int run_sweep(const SweepFlags& flags) {
  cmdq::Sweep sweep(flags.vary);
  const Design base{cmdq::load_hardware(flags.hardware), npu::load_qconfig(flags.qconfig)};
  std::vector<Design> designs;  // All at once, so that a bad value shows before any work is done.
  designs.reserve(sweep.points.size());
  for (const cmdq::SweepPoint& point : sweep.points)
    designs.push_back(design_at(sweep, point, base));

  const npu::CompileOptions options = flags.options();
  const npu::Effort effort = npu::effort_of(options);
  const npu::Workload model = npu::load_workload(flags.model, options);
  const std::filesystem::path folder = flags.output;

  const auto start = std::chrono::steady_clock::now();
  size_t done = 0, failures = 0;
  for (cmdq::SweepPoint& point : sweep.points) {
    evaluate(point, model, designs[done++], effort);
    failures += !point.run;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    const double left = elapsed.count() / done * (designs.size() - done);
    fmt::print(stderr, "[{}/{}] {}: {}{}\n", done, designs.size(), sweep.label(point),
               point.run ? fmt::format("{} cycles", point.run->cycles) : point.error,
               left >= 1 ? fmt::format(" (about {:.0f} s left)", left) : "");
    // As it goes, so that an interrupted sweep keeps what it has; in a long one, every 1%.
    if (failures == done || (done < designs.size() && done % (1 + designs.size() / 100))) continue;
    OutputFolder output(folder);
    output.add("sweep.csv", sweep.csv());
    output.add("sweep.svg", sweep.svg(model.name));
    output.commit();
  }
  if (failures == done) fail("no point of the sweep compiles: {}", sweep.points.front().error);
  fmt::print("wrote {} and {}\n", (folder / "sweep.csv").string(), (folder / "sweep.svg").string());
  return 0;
}

const Command kSweep(
    "sweep", "Compile and time a model over a grid of NPU designs", [](Flags& flags) -> Action {
      const auto given = std::make_shared<SweepFlags>();
      flags.repeated(
          "--vary", given->vary,
          "KEY=A,B,C: a key of a hardware file or a QConfig, or hw or qconfig for whole ones");
      flags.required("-o,--output", given->output, "The folder that gets sweep.csv and sweep.svg");
      given->declare(flags);
      return [given] { return run_sweep(*given); };
    });

}  // namespace
}  // namespace sluice::cli
