#include "pipeline/npu_decoder.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "graph/transform.h"
#include "npu/import/legalize.h"
#include "npu/import/positions.h"
#include "npu/quantize/samples.h"
#include "onnx/importer.h"
#include "onnx/recognize.h"
#include "support/error.h"
#include "support/log.h"
#include "support/progress.h"

namespace sluice::npu {
namespace {

constexpr int64_t kDefaultContext = 1024, kDefaultPrefill = 128, kLongestContext = 1 << 20;

constexpr int64_t kShortestGuess = 16, kLargestBatch = 1 << 16;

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
      if (mentions("encoder") || mentions("cross")) {
        others_.push_back(port.name);
      } else if (token_axis(port) && (mentions("past") || mentions("cache") || returns_pasts())) {
        ports_.past.push_back(port.name);
      } else if (rank == 2 && mentions("mask")) {
        mask_ = port.name;
      } else if (rank == 2 && mentions("position")) {
        ports_.position_ids = port.name;
      } else if (rank == 2 && is_integer(port.dtype) && ports_.token_ids.empty()) {
        ports_.token_ids = port.name;
      } else {
        others_.push_back(port.name);
      }
    }
  }

  explicit operator bool() const { return !ports_.past.empty() && !ports_.token_ids.empty(); }

  Workload load(std::string name, Calibration::Options calibrating) {
    const Lengths wanted = lengths();
    auto [decode, context] = decode_step(wanted);
    Workload workload{.name = std::move(name),
                      .graph = step(std::min(wanted.prefill, context), context)};
    DecoderPorts ports = ports_;
    if (ports.position_ids.empty()) ports.position_ids = kPositionPort;
    workload.decoding.emplace(std::move(decode), ports, context, traits_);
    if (!options_.calibration.empty())
      workload.calibration = calibrate_on_tokens(context, calibrating);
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
  std::pair<graph::Graph, int64_t> decode_step(const Lengths& wanted) {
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

  int64_t batch() const {
    const std::optional<int64_t> fixed = (*model_.input(ports_.token_ids).shape)[0].value;
    const int64_t size = fixed.value_or(given_size(ports_.token_ids, 0).value_or(1));
    if (size < 1 || size > kLargestBatch)
      fail("a decoder's batch must be from 1 to {}, not {}", kLargestBatch, size);
    return size;
  }

  int64_t size_of_axis(const std::string& input, size_t axis) const {
    const onnx::Dim& dim = (*model_.input(input).shape)[axis];
    if (const auto known = dim.value ? dim.value : given_size(input, axis)) return *known;
    fail("input '{}' has the open size '{}': give it with --dim or --shape", input, dim.name);
  }

  // An input that stays the same from step to step, such as an encoder's output.
  void bind_other(const std::string& name, onnx::Bindings& bindings) const {
    const auto constant = bindings.constants.find(name);
    const bool is_constant = constant != bindings.constants.end();
    const auto& dims = model_.input(name).shape;
    if (!dims || (is_constant && constant->second.numel() != 1)) return;
    const std::string& along_tokens = (*model_.input(ports_.token_ids).shape)[1].name;
    Ints shape;
    for (size_t axis = 0; axis < dims->size(); ++axis) {
      const onnx::Dim& dim = (*dims)[axis];
      if (!dim.value && !dim.name.empty() && dim.name == along_tokens) {
        if (!is_constant)
          fail("a decoder takes no other value for each token: fix '{0}' with --const {0}=VALUE",
               name);
        shape.push_back(bindings.shapes.at(ports_.token_ids)[1]);
      } else {
        shape.push_back(axis == 0 && !dim.value ? given_size(name, 0).value_or(batch())
                                                : size_of_axis(name, axis));
      }
    }
    bindings.shapes[name] = shape;
    if (is_constant)
      constant->second =
          take_samples(constant->second.reshape({1}), 0, checked_numel(shape), shape);
  }

  Lengths lengths() const {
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
  graph::Graph step(int64_t tokens, int64_t context) {
    const int64_t past = std::max<int64_t>(context - tokens, 2);
    onnx::Bindings bindings{.dims = options_.dims, .constants = options_.constants};
    onnx::InputAxes varying;
    for (const std::string& name : ports_.past) {
      const std::vector<onnx::Dim>& dims = *model_.input(name).shape;
      const size_t along = *token_axis(model_.input(name)), across = dims.size() - 4;
      Ints shape;
      for (size_t axis = 0; axis < dims.size(); ++axis)
        shape.push_back(axis == along ? past : axis == across ? batch() : size_of_axis(name, axis));
      bindings.shapes[name] = shape;
      varying.emplace(name, along);
    }
    bindings.shapes[ports_.token_ids] = {batch(), tokens};
    for (const std::string& name : others_) bind_other(name, bindings);
    if (!ports_.position_ids.empty()) bindings.shapes[ports_.position_ids] = {batch(), tokens};
    if (!mask_.empty()) {
      bindings.constants.erase(mask_);
      bindings.shapes[mask_] = {batch(), past + tokens};
      varying.emplace(mask_, 1);
    }
    // A model may count positions from the length of its past, even if it takes them as an input
    // too. So that length is a symbol at first.
    const graph::Graph general = onnx::import_general_graph(model_, bindings, varying).graph;
    const graph::Graph fixed =
        lift_score_caps(harden_masks(expose_positions(general, ports_, mask_, past)), traits_);
    return legalize(
        detach_cache(graph::eliminate_dead_code(onnx::recognize_layers(fixed)), ports_, traits_));
  }

  Calibration calibrate_on_tokens(int64_t context, Calibration::Options calibrating) {
    const std::string& name = ports_.token_ids;
    if (!options_.calibration.contains(name))
      fail("a decoder calibrates on token ids: give --calibrate {}=samples.npy", name);
    const Tensor& given = options_.calibration.at(name);
    for (const auto& [input, samples] : options_.calibration)
      check_samples(input, samples, model_.input(input).dtype);
    if (given.rank() < 2 || given.shape().back() > context) {
      fail("the calibration data for '{}' has shape {}, but must be samples of up to {} tokens",
           name, given.shape(), context);
    }
    // A model that takes one token at a time is calibrated at that length too.
    const int64_t tokens = (*model_.input(name).shape)[1].value.value_or(given.shape().back());
    const graph::Graph graph = step(tokens, context);
    const Tensor ids = given.reshape({given.numel() / tokens, tokens});
    Calibration calibration(calibrating);
    Progress progress("calibrating", ceil_div(ids.shape()[0], batch()));
    for (int64_t sample = 0; sample < ids.shape()[0]; sample += batch()) {
      std::vector<Tensor> inputs;
      for (const graph::Value input : graph.inputs()) {
        const Tensor values = input->name == name
                                  ? take_samples(ids, sample, batch(), {batch(), tokens})
                              : input->name == kLastIndexPort ? Tensor::of({1}, Ints{tokens - 1})
                              : is_position_input(input, ports_)
                                  ? positions_from(sample * tokens % given.shape().back(), input)
                                  : sample_for(input, options_.calibration,
                                               sample * tokens / given.shape().back() / batch());
        inputs.push_back(values.cast(input.dtype()));
      }
      calibration.observe(graph, inputs);
      progress.advance();
    }
    return calibration;
  }

  const onnx::Model& model_;
  const CompileOptions& options_;
  DecoderPorts ports_;
  std::string mask_;
  std::vector<std::string> others_;
  TraitsByName traits_;
};

}  // namespace

std::optional<Workload> load_decoder(const onnx::Model& model, const std::string& name,
                                     const CompileOptions& options,
                                     Calibration::Options calibrating) {
  DecoderModel decoder(model, options);
  if (!decoder) return std::nullopt;
  return decoder.load(name, calibrating);
}

}  // namespace sluice::npu
