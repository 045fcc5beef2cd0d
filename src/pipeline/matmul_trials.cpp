#include "pipeline/matmul_trials.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "graph/builder.h"
#include "graph/contractions.h"
#include "runtime/device.h"
#include "runtime/kernel_cache.h"
#include "support/log.h"

namespace sluice {
namespace {

// With more rows, a library's larger instructions outweigh anything that fusion saves.
constexpr int64_t kMostTimedRows = 512;
// Up to here, dequantizing a weight into memory would take longer than the matmul.
constexpr int64_t kMostQuantizedRows = 256;
// A generated matmul usually takes in a neighbour, which a trial doesn't have.
constexpr double kSavedLaunchSeconds = 2e-6;
// A model's weights don't stay in the cache, so a trial goes through this many bytes of them.
constexpr int64_t kUncachedBytes = 128 << 20;

bool lies_along_depth(graph::Value weight) {
  bool is_transposed = false;
  for (; weight->op == graph::Op::kPermute || weight->op == graph::Op::kCast;
       weight = weight->operands[0]) {
    is_transposed ^= weight->op == graph::Op::kPermute;
  }
  const bool is_column_major =
      weight->op == graph::Op::kInput && weight->get<graph::Placement>().strides[0] == 1;
  return is_transposed != is_column_major;
}

}  // namespace

struct MatmulTrials::Problem {
  DType dtype;
  int64_t rows, columns, depth;
  bool weight_lies_along_depth;

  std::string name() const {
    return fmt::format("matmul_{}_{}x{}x{}{}", dtype, rows, columns, depth,
                       weight_lies_along_depth ? "_t" : "");
  }

  // Few rows stream their weights, which takes blocks that are many or short.
  bool usually_wins() const {
    constexpr int64_t kManyColumns = 512, kShortDepth = 8192;
    return rows <= graph::kFewRows && weight_lies_along_depth &&
           (columns >= kManyColumns || depth <= kShortDepth);
  }
};

bool MatmulTrials::wins(const graph::Node& matmul) {
  const runtime::Library* library = options_.environment.library.get();
  if (options_.matmuls == Matmuls::kGenerated || !library || !library->takes(matmul)) return true;
  const graph::Value weight = matmul.operands[1];
  if (weight.rank() != 2) return false;
  const graph::Shape& sizes = matmul.type.shape;
  const auto rows = product(std::span(sizes).first(sizes.size() - 1)).constant();
  if (has_quantized_weight(matmul)) return rows.value_or(0) <= kMostQuantizedRows;

  const auto depth = weight.size(0).constant(), columns = weight.size(1).constant();
  if (!rows || !depth || !columns || *rows > kMostTimedRows || *rows * *depth * *columns == 0)
    return false;
  const Problem problem{weight.dtype(), *rows, *columns, *depth, lies_along_depth(weight)};
  if (options_.matmuls == Matmuls::kAuto) return problem.usually_wins();
  const auto [entry, is_new] = decided_.try_emplace(problem.name());
  if (is_new) entry->second = wins(problem);
  return entry->second;
}

bool MatmulTrials::wins(const Problem& problem) const {
  const runtime::Device& device = *options_.environment.device;
  const runtime::KernelCache winners(
      fmt::format("{} {} {}", device.features(), device.target().workers, device.prelude()),
      ".winner");
  const std::string name = problem.name();
  if (const std::optional<std::string> winner = winners.read(name)) return *winner == "generated";
  // Nothing can be timed during a capture, or beside a higher client.
  if (!device.can_replay(options_.stream) ||
      device.slice_limits(options_.stream).kernel_seconds > 0)
    return problem.usually_wins();

  const double generated = seconds_for(problem, Matmuls::kGenerated);
  const double library = seconds_for(problem, Matmuls::kLibrary);
  log::debug("{} takes {:.2f} us generated, and {:.2f} us in the library", name, 1e6 * generated,
             1e6 * library);
  const bool is_quicker = generated < library + kSavedLaunchSeconds;
  winners.write({&name, 1}, is_quicker ? "generated" : "library");
  return is_quicker;
}

// Of one among many in a row, replayed as a model's are. The operands hold whatever was there.
double MatmulTrials::seconds_for(const Problem& problem, Matmuls matmuls) const {
  constexpr int kRounds = 6;  // The first two warm up and record.
  const auto& [dtype, rows, columns, depth, along_depth] = problem;
  const int64_t fitting = kUncachedBytes / (columns * depth * static_cast<int64_t>(size_of(dtype)));
  const int64_t count = std::clamp<int64_t>(4 * fitting, 6, 32);

  graph::Graph graph;
  std::vector<graph::Value> weights;
  while (std::ssize(weights) < std::clamp<int64_t>(fitting, 1, count)) {
    weights.push_back(along_depth ? transpose(graph.add_input({}, {dtype, {columns, depth}}), 0, 1)
                                  : graph.add_input({}, {dtype, {depth, columns}}));
  }
  for (int64_t i = 0; i < count; ++i) {
    graph.add_output(
        matmul(graph.add_input({}, {dtype, {rows, depth}}), weights[i % weights.size()]));
  }

  CompileOptions options = options_;
  runtime::Environment& environment = options.environment;
  options.matmuls = matmuls;
  environment.replay = true;
  if (!environment.host) environment.host = make_plain_host(environment.device);
  std::vector<runtime::Memory> inputs;
  for (const graph::Value input : graph.inputs()) {
    const graph::Ints sizes = evaluate(input.shape());
    inputs.push_back(environment.host->allocate({dtype, sizes, {sizes[1], 1}}, options.stream));
  }
  const auto executable = compile(std::move(graph), options);

  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int round = 0; round < kRounds; ++round) {
    environment.device->synchronize(options.stream);
    const auto start = std::chrono::steady_clock::now();
    executable->run(inputs, {}, options.stream);
    environment.device->synchronize(options.stream);
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count() / static_cast<double>(count);
}

}  // namespace sluice
