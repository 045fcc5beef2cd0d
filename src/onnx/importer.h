#pragma once

#include <set>

#include "onnx/host_calls.h"
#include "onnx/model.h"

// From a Model to the graph IR. Importing is cheap and graphs share the model's weights, so a
// caller may import many times.
namespace sluice::onnx {

// What a model leaves open. Every input's shape must follow from the model and from these.
struct Bindings {
  std::map<std::string, graph::Ints> shapes;  // By input.
  std::map<std::string, int64_t> dims;        // By a size's name, such as "batch".
  // These become constants, not inputs. One element may stand for a shape of ones, and a flat list
  // for several axes. Any dtype is cast to the input's.
  std::map<std::string, Tensor> constants;
};

// The values of these inputs decide a shape, an axis or a branch, so they must be constants.
class ValuesNeeded : public InputError {
 public:
  ValuesNeeded(const std::string& message, std::vector<std::string> inputs)
      : InputError(message), inputs(std::move(inputs)) {}

  std::vector<std::string> inputs;
};

// A cleaned-up graph of fixed sizes, with spelled-out layers recognised (see recognize.h). Its
// inputs and outputs have the model's names and order, and its nodes the names of ONNX nodes.
// Messages about what is unbound name the flags --shape, --dim and --const.
graph::Graph import_graph(const Model& model, const Bindings& bindings = {});

// A graph that serves a family of input shapes.
struct GeneralGraph {
  graph::Graph graph;
  std::vector<graph::Size> conditions;  // It is right wherever none of these is negative.
  std::vector<DataSize> data_sizes;     // The last of its symbols.
};

using InputAxes = std::set<std::pair<std::string, int>>;

// What a graph leaves open besides its inputs' sizes, and to whom. See HostPolicy.
struct Generality {
  HostWork host_work = HostWork::kNone;
  ObservedSizes observed;
  std::set<std::string> open_values;
  bool has_cpu_calls = false;  // Those of graph/cpu_calls.h, and products of bytes.
  // Then the inputs' sizes are guesses that must stay open, and may be 0 or 1 too.
  bool is_ahead_of_time = false;
  bool keeps_codes_packed = false;
};

// As import_graph, but the `varying` sizes are symbols, as far as the model's ops allow. The
// result always admits the shapes in `bindings`.
GeneralGraph import_general_graph(const Model& model, const Bindings& bindings,
                                  const InputAxes& varying, const Generality& generality = {});

}  // namespace sluice::onnx
