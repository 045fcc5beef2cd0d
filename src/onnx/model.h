#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/attributes.h"

// An ONNX file once it is read and checked: plain data, with no protobuf in it.
namespace sluice::onnx {

inline constexpr int kOldestOpset = 7;
inline constexpr int kNewestOpset = 29;
inline constexpr int kMaxRank = 32;
inline constexpr int64_t kMaxElements = int64_t{1} << 36;  // Of one tensor.
inline constexpr int kMaxNesting = 64;                     // Of function calls and subgraphs.
inline constexpr int64_t kMaxNodes = 1'000'000;  // With functions inlined and loops unrolled.

struct ElementType {
  DType dtype = DType::kFloat32;
  int bits = 0;  // 4 or 2 for the narrow integers, which are widened to a byte; else 0.
};

// From a TensorProto.DataType. An UnsupportedError names any other.
ElementType element_type(int64_t code);

struct Weight {
  Tensor tensor;  // May view a mapped file.
  int bits = 0;
};

struct Body;

// Inside a function: the value of the caller's attribute of this name.
struct Reference {
  std::string name;
};

// A single number or string is a list of one.
using Attribute = std::variant<graph::Ints, std::vector<double>, std::vector<std::string>, Weight,
                               std::shared_ptr<Body>, Reference>;
using AttributeMap = std::map<std::string, Attribute, std::less<>>;

struct NodeDef {
  std::string name;
  std::string op;                            // "Conv", or "domain.Op" outside the default domain.
  std::vector<std::string> inputs, outputs;  // An empty name is an absent one.
  AttributeMap attributes;
};

// A graph, a subgraph, or the inside of a function.
struct Body {
  std::vector<std::string> inputs, outputs;
  std::map<std::string, Weight> initializers;
  std::vector<NodeDef> nodes;  // Each comes after those that it reads.
};

struct Function {
  Body body;
  AttributeMap defaults;
  int opset = 0;
};

// A fixed size, or a name such as "batch", or neither.
struct Dim {
  std::optional<int64_t> value;
  std::string name;
};

struct Port {
  std::string name;
  DType dtype = DType::kFloat32;
  std::optional<std::vector<Dim>> shape;  // Absent if even the rank is open.
};

// Such as "int64[batch, 128]".
std::string format_as(const Port& port);
// An InputError unless an input of this shape has the rank and the fixed sizes of `port`.
void check_shape(const Port& port, const graph::Ints& shape);

struct Model {
  std::vector<Port> inputs;           // Those that a caller must give.
  std::vector<Port> optional_inputs;  // Those that have an initializer.
  Body body;                          // Its `outputs` are the model's.
  std::map<std::string, Function> functions;
  int opset = 0;
  std::string_view serialized;  // The file's bytes, which `storage` keeps alive.
  std::shared_ptr<const void> storage;

  // An InputError that lists the inputs if there is none of this name.
  const Port& input(const std::string& name) const;
};

// Weights inside a model file are rarely aligned, and are then copied. A back end whose libraries
// copy the weights of products and convolutions anyway may have those as unaligned views instead.
enum class Factors { kAligned, kAsTheyLie };

// Weights are mapped, not read. A bad file is an InputError that names the cause; a model that
// Sluice can't run is an UnsupportedError that lists every op at fault.
Model load_model(const std::filesystem::path& path, Factors factors = Factors::kAligned);
// From a serialized ModelProto. External data, if there is any, lies in `folder`.
Model parse_model(std::string bytes, const std::filesystem::path& folder = {});

}  // namespace sluice::onnx
