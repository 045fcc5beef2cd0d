#include "pipeline/npu_workload.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/transform.h"
#include "npu/import/legalize.h"
#include "onnx/importer.h"
#include "onnx/input_shapes.h"
#include "onnx/recognize.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::npu {
namespace {

constexpr int64_t kDefaultContext = 1024, kDefaultPrefill = 128, kLongestContext = 1 << 20;

constexpr int64_t kShortestGuess = 16;

using Samples = std::map<std::string, Tensor>;

// Entries `first` to `first + count` along the first axis, starting over at its end.
Tensor take_samples(const Tensor& samples, int64_t first, int64_t count, const Ints& shape) {
  Tensor batch(samples.dtype(), shape);
  const size_t bytes = samples.nbytes() / samples.shape()[0];
  for (int64_t i = 0; i < count; ++i) {
    const auto one = samples.bytes().subspan((first + i) % samples.shape()[0] * bytes, bytes);
    std::ranges::copy(one, batch.data() + i * bytes);
  }
  return batch;
}

void check_samples(const std::string& name, const Tensor& samples, DType wanted) {
  if (samples.rank() == 0 || samples.numel() == 0)
    fail("the calibration data for '{}' has no samples", name);
  if (!is_floating(samples.dtype())) return;
  const std::vector<double> values = samples.to_vector<double>();
  if (std::ranges::any_of(values, [](double value) { return std::isnan(value); })) {
    fail("the calibration data for '{}' holds NaN", name);
  }
  if (!is_floating(wanted) &&
      std::ranges::any_of(values, [](double v) { return v != std::floor(v); })) {
    fail("the calibration data for '{}' holds fractions, but the input is {}", name, wanted);
  }
}

// How many entries of the first axis make one run: a sample is a whole input, or one of its batch.
int64_t samples_per_run(graph::Value input, const Tensor& samples) {
  check_samples(input->name, samples, input.dtype());
  const Ints shape = graph::evaluate(input.shape());
  const Ints sample(samples.shape().begin() + 1, samples.shape().end());
  if (sample == shape) return 1;
  if (!shape.empty() && std::ranges::equal(sample, std::span(shape).subspan(1))) return shape[0];
  fail(
      "the calibration data for '{}' has shape {}, but the input has {} and the first axis counts "
      "samples",
      input->name, samples.shape(), shape);
}

Calibration calibrate(const graph::Graph& graph, const Samples& samples) {
  Calibration calibration;
  if (samples.empty()) return calibration;
  Ints per_run;
  int64_t runs = 0;
  for (const graph::Value input : graph.inputs()) {
    if (!samples.contains(input->name)) {
      fail(
          "input '{0}' has no calibration data: give --calibrate {0}=samples.npy, or fix it with "
          "--const",
          input->name);
    }
    const Tensor& given = samples.at(input->name);
    per_run.push_back(samples_per_run(input, given));
    const int64_t own_runs = cmdq::ceil_div(given.shape()[0], per_run.back());
    if (runs > 0 && own_runs != runs) {
      fail("the calibration data for '{}' makes {} runs, but that for '{}' makes {}", input->name,
           own_runs, graph.inputs()[0]->name, runs);
    }
    runs = own_runs;
  }
  for (int64_t run = 0; run < runs; ++run) {
    std::vector<Tensor> inputs;
    for (const graph::Value input : graph.inputs()) {
      const int64_t count = per_run[inputs.size()];
      const Ints shape = graph::evaluate(input.shape());
      inputs.push_back(
          take_samples(samples.at(input->name), run * count, count, shape).cast(input.dtype()));
    }
    calibration.observe(graph, inputs);
  }
  return calibration;
}

// A model that takes token ids, and past keys and values of any length.
class DecoderModel {
 public:
  DecoderModel(const onnx::Model& model, const CompileOptions& options)
      : model_(model), options_(options) {
    for (const onnx::Port& port : model.inputs) {
      const auto mentions = [&](const char* word) {
        return port.name.find(word) != std::string::npos;
      };
      const size_t rank = port.shape ? port.shape->size() : 0;
      // Whatever a past is called, it comes back longer as an output.
      if (token_axis(port) && (mentions("past") || mentions("cache") || returns_pasts())) {
        ports_.past.push_back(port.name);
      } else if (rank == 2 && mentions("mask")) {
        mask_ = port.name;
      } else if (rank == 2 && mentions("position")) {
        ports_.position_ids = port.name;
      } else if (rank == 2 && is_integer(port.dtype) && ports_.token_ids.empty()) {
        ports_.token_ids = port.name;
      } else if (!options.constants.contains(port.name)) {
        others_.push_back(port.name);
      }
    }
  }

  explicit operator bool() const { return !ports_.past.empty() && !ports_.token_ids.empty(); }

  Workload load(std::string name) const {
    if (!others_.empty()) {
      fail(
          "a decoder takes only tokens, positions, a mask and its past: fix '{0}' with --const "
          "{0}=VALUE",
          others_[0]);
    }
    const Lengths wanted = lengths();
    auto [decode, context] = decode_step(wanted);
    Workload workload{.name = std::move(name),
                      .graph = step(std::min(wanted.prefill, context), context)};
    DecoderPorts ports = ports_;
    if (ports.position_ids.empty()) ports.position_ids = kPositionPort;
    workload.decoding.emplace(std::move(decode), ports, context);
    if (!options_.calibration.empty()) workload.calibration = calibrate_on_tokens(context);
    return workload;
  }

 private:
  struct Lengths {
    int64_t context, prefill;
    bool context_is_given;
  };

  // Of a past that is [batch, heads, tokens, size] or [batch, tokens, heads, size], perhaps with
  // keys and values stacked in front.
  static std::optional<size_t> token_axis(const onnx::Port& port) {
    const size_t rank = port.shape ? port.shape->size() : 0;
    if (!is_floating(port.dtype) || (rank != 4 && rank != 5)) return std::nullopt;
    for (const size_t axis : {rank - 2, rank - 3})
      if (!(*port.shape)[axis].value) return axis;
    return std::nullopt;
  }

  bool returns_pasts() const {
    const auto pasts = std::ranges::count_if(
        model_.inputs, [](const onnx::Port& port) { return token_axis(port).has_value(); });
    return pasts > 1 && std::ssize(model_.body.outputs) > pasts;
  }

  // The graph for one token, and the context. A model's tables and masks may be too short for the
  // one wanted.
  std::pair<graph::Graph, int64_t> decode_step(const Lengths& wanted) const {
    for (int64_t context = wanted.context;; context /= 2) {
      try {
        graph::Graph graph = step(1, context);
        const int64_t longest = longest_context(graph, ports_, context);
        if (longest < wanted.context) {
          log::write(wanted.context_is_given ? log::Level::kWarn : log::Level::kInfo,
                     fmt::format("the KV cache holds {} tokens, since the model can't take {}",
                                 longest, wanted.context));
        }
        return {std::move(graph), longest};
      } catch (const InputError&) {
        if (wanted.context_is_given || context <= kShortestGuess) throw;
      }
    }
  }

  // The size of an input's axis, if --shape or --dim gives it.
  std::optional<int64_t> given_size(const std::string& input, size_t axis) const {
    if (input.empty()) return std::nullopt;
    const auto shape = options_.shapes.find(input);
    if (shape != options_.shapes.end() && axis < shape->second.size()) return shape->second[axis];
    const auto dim = options_.dims.find((*model_.input(input).shape)[axis].name);
    return dim == options_.dims.end() ? std::nullopt : std::optional(dim->second);
  }

  Lengths lengths() const {
    if (given_size(ports_.token_ids, 0).value_or(1) != 1) {
      fail<UnsupportedError>("a decoder's cache holds one sequence, so its batch must be 1");
    }
    const std::optional<int64_t> fixed = (*model_.input(ports_.token_ids).shape)[1].value;
    const int64_t tokens = fixed.value_or(given_size(ports_.token_ids, 1).value_or(0));
    const int64_t past = given_size(ports_.past[0], *token_axis(model_.input(ports_.past[0])))
                             .value_or(0),
                  total = given_size(mask_, 1).value_or(0);
    const int64_t context =
        options_.context.value_or(total > tokens ? total
                                  : past > 0     ? past + std::max<int64_t>(tokens, 1)
                                                 : std::max(tokens, kDefaultContext));
    const int64_t prefill = options_.prefill.value_or(
        fixed || tokens > 1 ? tokens : std::min(context, kDefaultPrefill));
    if (context < 2 || context > kLongestContext)
      fail("--context must be from 2 to {}, not {}", kLongestContext, context);
    if (prefill < 1 || prefill > context)
      fail("--prefill must be from 1 to the context of {}, not {}", context, prefill);
    return {context, prefill, options_.context || total > tokens || past > 0};
  }

  // `tokens` new ones at the end of the context.
  graph::Graph step(int64_t tokens, int64_t context) const {
    const int64_t past = std::max<int64_t>(context - tokens, 2);
    onnx::Bindings bindings{.dims = options_.dims, .constants = options_.constants};
    onnx::InputAxes varying;
    for (const std::string& name : ports_.past) {
      const std::vector<onnx::Dim>& dims = *model_.input(name).shape;
      const auto size = [&](size_t axis) {
        if (const auto known = dims[axis].value ? dims[axis].value : given_size(name, axis))
          return *known;
        fail("input '{}' has the open size '{}': give it with --dim or --shape", name,
             dims[axis].name);
      };
      const size_t along = *token_axis(model_.input(name)), batch = dims.size() - 4;
      Ints shape;
      for (size_t axis = 0; axis < dims.size(); ++axis)
        shape.push_back(axis == along ? past : axis == batch ? 1 : size(axis));
      bindings.shapes[name] = shape;
      varying.emplace(name, along);
    }
    bindings.shapes[ports_.token_ids] = {1, tokens};
    if (!ports_.position_ids.empty()) bindings.shapes[ports_.position_ids] = {1, tokens};
    if (!mask_.empty()) {
      bindings.constants.erase(mask_);
      bindings.shapes[mask_] = {1, past + tokens};
      varying.emplace(mask_, 1);
    }
    // A model may count positions from the length of its past, even if it takes them as an input
    // too. So that length is a symbol at first.
    const graph::Graph general = onnx::import_general_graph(model_, bindings, varying).graph;
    const graph::Graph fixed = harden_masks(expose_positions(general, ports_, mask_, past));
    return legalize(
        detach_cache(graph::eliminate_dead_code(onnx::recognize_layers(fixed)), ports_));
  }

  Calibration calibrate_on_tokens(int64_t context) const {
    const std::string& name = ports_.token_ids;
    if (!options_.calibration.contains(name))
      fail("a decoder calibrates on token ids: give --calibrate {}=samples.npy", name);
    const Tensor& given = options_.calibration.at(name);
    check_samples(name, given, DType::kInt64);
    if (given.rank() < 2 || given.shape().back() > context) {
      fail("the calibration data for '{}' has shape {}, but must be samples of up to {} tokens",
           name, given.shape(), context);
    }
    // A model that takes one token at a time is calibrated at that length too.
    const int64_t tokens = (*model_.input(name).shape)[1].value.value_or(given.shape().back());
    const graph::Graph graph = step(tokens, context);
    const Tensor ids = given.reshape({given.numel() / tokens, tokens});
    Calibration calibration;
    for (int64_t sample = 0; sample < ids.shape()[0]; ++sample) {
      Ints positions(tokens);
      std::iota(positions.begin(), positions.end(), sample * tokens % given.shape().back());
      std::vector<Tensor> inputs;
      for (const graph::Value input : graph.inputs()) {
        const Tensor values = input->name == name ? take_samples(ids, sample, 1, {1, tokens})
                              : input->name == kLastIndexPort ? Tensor::of({1}, Ints{tokens - 1})
                                                              : Tensor::of({1, tokens}, positions);
        inputs.push_back(values.cast(input.dtype()));
      }
      calibration.observe(graph, inputs);
    }
    return calibration;
  }

  const onnx::Model& model_;
  const CompileOptions& options_;
  DecoderPorts ports_;
  std::string mask_;
  std::vector<std::string> others_;
};

// One number fills its input, if the other inputs and the flags say how large that is.
onnx::Bindings bindings_of(const onnx::Model& model, const CompileOptions& options) {
  onnx::Bindings bindings{options.shapes, options.dims, options.constants};
  onnx::Bindings unfilled = bindings;
  std::erase_if(unfilled.constants, [&](const auto& entry) {
    const auto is_it = [&](const onnx::Port& port) { return port.name == entry.first; };
    return entry.second.numel() == 1 && std::ranges::any_of(model.inputs, is_it);
  });
  for (const onnx::BoundInput& input : onnx::bind_inputs(model, unfilled)) {
    const std::string& name = input.port->name;
    if (!bindings.constants.contains(name) || unfilled.constants.contains(name)) continue;
    const Tensor one = bindings.constants.at(name).cast(input.port->dtype).reshape({1});
    bindings.constants[name] = take_samples(one, 0, checked_numel(input.shape), input.shape);
  }
  return bindings;
}

}  // namespace

Workload load_workload(const Source& source, const CompileOptions& options) {
  const onnx::Model model =
      source.is_in_memory() ? onnx::parse_model(source.text()) : onnx::load_model(source.text());
  std::string name =
      source.is_in_memory() ? "model" : std::filesystem::path(source.text()).stem().string();
  for (const auto& entry : options.calibration) model.input(entry.first);
  for (const auto& entry : options.shapes) model.input(entry.first);

  if (const DecoderModel decoder(model, options); decoder) return decoder.load(std::move(name));
  if (options.context || options.prefill) {
    fail(
        "--context and --prefill are for decoders, and this model has no past keys and values "
        "among its inputs");
  }
  Workload workload{.name = std::move(name),
                    .graph = legalize(onnx::import_graph(model, bindings_of(model, options)))};
  workload.calibration = calibrate(workload.graph, options.calibration);
  return workload;
}

Effort effort_of(const CompileOptions& options) {
  if (options.optimization < 0 || options.optimization > 2)
    fail("-O takes 0, 1 or 2, not {}", options.optimization);
  if (!(options.search_seconds > 0 && options.search_seconds <= 86400)) {
    fail("a search takes more than 0 and at most 86400 seconds, not {}", options.search_seconds);
  }
  return {options.optimization, options.seed, options.search_seconds, options.profile};
}

}  // namespace sluice::npu
