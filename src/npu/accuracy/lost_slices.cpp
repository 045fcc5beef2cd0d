#include "npu/accuracy/lost_slices.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "cmdq/simulator/machine.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

constexpr int64_t kFewestValues = 8;                 // With fewer, a slice is not judged.
constexpr int64_t kMostCheckedMacs = 8'000'000'000;  // Beyond the first run.
constexpr int64_t kLongestCheckedAxis = 1 << 20;

// The elements of an output that have one index along one axis.
class SliceError {
 public:
  void add(float expected, float actual) {
    if (!std::isfinite(expected)) return;
    nonzeros_ += expected != 0;
    energy_ += double{expected} * expected;
    error_ += std::pow(double{actual} - expected, 2);
    expected_.add(expected);
    actual_.add(actual);
  }

  // Its error is most of its size, or it should vary and does not.
  bool is_lost() const {
    const bool is_flat = actual_.width() == 0 && expected_.width() > expected_.reach() / 4;
    return nonzeros_ >= kFewestValues && (is_flat || !(error_ < energy_ / 2));
  }

 private:
  struct Extent {
    float low = INFINITY, high = -INFINITY;

    void add(float value) {
      low = std::min(low, value);
      high = std::max(high, value);
    }
    float width() const { return high - low; }
    float reach() const { return std::max(high, -low); }
  };

  int64_t nonzeros_ = 0;
  double energy_ = 0, error_ = 0;
  Extent expected_, actual_;
};

// The runs of lost indices along an axis.
std::vector<Range> lost_along(int axis, std::span<const Tensor> expected,
                              std::span<const Tensor> actual) {
  const Ints& shape = expected[0].shape();
  const int64_t inner = product(std::span(shape).subspan(axis + 1));
  std::vector<SliceError> slices(shape[axis]);
  for (size_t run = 0; run < expected.size(); ++run) {
    const float *want = expected[run].values<float>().data(),
                *got = actual[run].values<float>().data();
    for (int64_t at = 0; at < expected[run].numel();) {
      for (SliceError& slice : slices)
        for (const int64_t end = at + inner; at < end; ++at) slice.add(want[at], got[at]);
    }
  }
  std::vector<Range> lost;
  for (int64_t index = 0; index < shape[axis]; ++index) {
    if (!slices[index].is_lost()) continue;
    if (lost.empty() || lost.back().end < index) lost.push_back({index, index});
    ++lost.back().end;
  }
  return lost;
}

// Such as "[:, 4:84, :]", along the axis that loses the largest share. Empty if none is lost.
std::string worst_slices(std::span<const Tensor> expected, std::span<const Tensor> actual) {
  constexpr size_t kMostNamed = 4;
  const Ints& shape = expected[0].shape();
  std::string worst;
  double largest_share = 0;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] > kLongestCheckedAxis) continue;
    double share = 0;
    std::vector<std::string> named;
    for (const Range run : lost_along(axis, expected, actual)) {
      share += 1. * run.size() / shape[axis];
      std::vector<std::string> indices(shape.size(), ":");
      indices[axis] = fmt::format("{}:{}", run.begin, run.end);
      if (named.size() < kMostNamed)
        named.push_back(fmt::format("[{}]", fmt::join(indices, ", ")));
      else if (named.size() == kMostNamed)
        named.emplace_back("more");
    }
    if (share <= largest_share) continue;
    largest_share = share;
    worst = fmt::to_string(fmt::join(named, " and "));
  }
  return worst;
}

// Enough to judge the smallest slices, if that is affordable.
int64_t runs_to_check(const Calibration& calibration, const cmdq::Queue& queue) {
  int64_t wanted = 1, macs = 1;
  for (const Tensor& output : calibration.runs()[0].outputs) {
    for (const int64_t size : output.shape())
      wanted = std::max(wanted, ceil_div(4 * kFewestValues * size, output.numel()));
  }
  for (const cmdq::Layer& layer : queue.layers) macs += layer.macs;
  return std::min({wanted, std::ssize(calibration.runs()), 1 + kMostCheckedMacs / macs});
}

}  // namespace

std::vector<std::string> find_lost_slices(const Workload& workload, const cmdq::Program& program) {
  const auto& runs = workload.calibration.runs();
  if (runs.empty() || workload.decoding || !program.why_no_values.empty()) return {};
  cmdq::Machine machine(program);
  std::vector<cmdq::NamedTensors> results(runs_to_check(workload.calibration, program.main.queue));
  for (size_t run = 0; run < results.size(); ++run) {
    cmdq::NamedTensors inputs;
    for (size_t i = 0; i < runs[run].inputs.size(); ++i)
      inputs[workload.graph.inputs()[i]->name] = runs[run].inputs[i];
    try {
      results[run] = machine.run(inputs);
    } catch (const InputError& error) {
      return {
          fmt::format("the compiled model fails on calibration sample {}: {}", run, error.what())};
    }
  }

  std::vector<std::string> messages;
  for (size_t index = 0; index < workload.graph.outputs().size(); ++index) {
    const graph::Output& output = workload.graph.outputs()[index];
    if (!is_floating(output.value.dtype())) continue;
    std::vector<Tensor> expected, actual;
    for (size_t run = 0; run < results.size(); ++run) {
      expected.push_back(runs[run].outputs[index].cast(DType::kFloat32));
      actual.push_back(results[run].at(output.name).cast(DType::kFloat32));
    }
    if (const std::string slices = worst_slices(expected, actual); !slices.empty()) {
      messages.push_back(fmt::format(
          "quantization loses {} of the output '{}' on the calibration data: give the layers "
          "before it more bits with --qconfig",
          slices, output.name));
    }
  }
  return messages;
}

}  // namespace sluice::npu
