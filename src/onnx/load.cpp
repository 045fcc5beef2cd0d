// From the bytes of a file to a Model.

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <climits>
#include <functional>
#include <unordered_set>

#include "onnx/check.h"
#include "onnx/errors.h"
#include "onnx/weights.h"
#include "support/files.h"

namespace sluice::onnx {
namespace {

namespace pb = google::protobuf;
using Wire = pb::internal::WireFormatLite;

constexpr size_t kMaxModelBytes = INT_MAX;  // Protobuf's limit.

pb::io::CodedInputStream wire_stream(std::string_view bytes) {
  return pb::io::CodedInputStream(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size());
}

// Parses a message, but hands each field `number` to `divert`, uncopied. This is how weights stay
// in the mapped file.
void parse_except(int number, std::string_view bytes, pb::MessageLite& message,
                  const std::function<void(std::string_view)>& divert) {
  const auto merge = [&](size_t start, size_t end) {
    auto part = wire_stream(bytes.substr(start, end - start));
    if (!message.MergeFromCodedStream(&part) || !part.ConsumedEntireMessage())
      fail("it is truncated or damaged, is not an ONNX model, or nests subgraphs over 30 deep");
  };
  auto stream = wire_stream(bytes);
  size_t merged = 0;
  for (size_t start = 0; const uint32_t tag = stream.ReadTag(); start = stream.CurrentPosition()) {
    uint32_t length = 0;
    if (tag != Wire::MakeTag(number, Wire::WIRETYPE_LENGTH_DELIMITED)) {
      if (Wire::SkipField(&stream, tag)) continue;
      break;
    }
    if (!stream.ReadVarint32(&length)) break;
    merge(merged, start);
    const size_t payload = stream.CurrentPosition();
    merged = payload + length;
    if (merged > bytes.size())
      fail("it is truncated: it has {} bytes of at least {}", bytes.size(), merged);
    divert(bytes.substr(payload, length));
    stream.Skip(length);
  }
  merge(merged, bytes.size());
}

bool is_default_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

std::string qualified_op(const std::string& domain, const std::string& op,
                         const std::string& overload) {
  return (is_default_domain(domain) ? op : domain + "." + op) +
         (overload.empty() ? "" : ":" + overload);
}

template <class Proto>
int default_opset(const Proto& proto, int otherwise) {
  for (const auto& opset : proto.opset_import()) {
    if (!is_default_domain(opset.domain())) continue;
    if (opset.version() < kOldestOpset || opset.version() > kNewestOpset) {
      fail<UnsupportedError>("it uses opset {}, and opsets {} to {} are supported", opset.version(),
                             kOldestOpset, kNewestOpset);
    }
    return opset.version();
  }
  return otherwise;
}

Port read_port(const ::onnx::ValueInfoProto& proto, std::string_view role) try {
  if (!proto.type().has_tensor_type())
    fail<UnsupportedError>("only tensors are supported, not sequences, maps or optionals");
  const auto& type = proto.type().tensor_type();
  const auto [dtype, bits] = element_type(type.elem_type());
  if (bits) fail<UnsupportedError>("{}-bit integers are supported only inside a model", bits);

  Port port{.name = proto.name(), .dtype = dtype};
  if (!type.has_shape()) return port;
  if (type.shape().dim_size() > kMaxRank) fail("it has more than {} axes", kMaxRank);
  port.shape.emplace();
  for (const auto& dim : type.shape().dim()) {
    port.shape->push_back({.name = dim.dim_param()});
    if (dim.has_dim_value() && dim.dim_value() >= 0) port.shape->back().value = dim.dim_value();
  }
  return port;
} catch (const InputError&) {
  rethrow_within(fmt::format("{} '{}'", role, proto.name()));
}

class ModelReader {
 public:
  ModelReader(Borrowed file, std::vector<std::filesystem::path> folders)
      : file_(std::move(file)), weights_(std::move(folders)) {}

  Model read(Factors factors) {
    parse();
    Model model{.body = read_body(proto_.graph()), .opset = default_opset(proto_, kNewestOpset)};
    for (const auto& [tensor, raw_data] : initializers_) {
      const bool stays = factors == Factors::kAsTheyLie && !not_factors_.contains(tensor.name());
      add_initializer(model.body, tensor.name(), tensor, raw_data, stays);
    }
    for (const auto& function : proto_.functions()) {
      model.functions[qualified_op(function.domain(), function.name(), function.overload())] =
          read_function(function, model.opset);
    }
    model.serialized = file_.bytes;
    model.storage = file_.owner;
    read_ports(model);
    check_and_order(model, unsupported_);
    return model;
  }

 private:
  void parse() {
    if (file_.bytes.empty()) fail("it is empty");
    if (file_.bytes.size() > kMaxModelBytes)
      fail("it is over protobuf's limit of 2 GiB: save it with external data");
    refuse_lfs_pointer(file_.bytes, "it");

    const auto parse_initializer = [&](std::string_view bytes) {
      auto& [tensor, raw_data] = initializers_.emplace_back();
      parse_except(::onnx::TensorProto::kRawDataFieldNumber, bytes, tensor,
                   [&](std::string_view raw) { raw_data = Borrowed{raw, file_.owner}; });
    };
    parse_except(::onnx::ModelProto::kGraphFieldNumber, file_.bytes, proto_, [&](auto bytes) {
      parse_except(::onnx::GraphProto::kInitializerFieldNumber, bytes, *proto_.mutable_graph(),
                   parse_initializer);
    });
    if (!proto_.has_graph()) fail("it has no graph: it is truncated, or not an ONNX model");
    if (proto_.opset_import().empty()) fail("it names no opset: it is truncated, or too old");
  }

  // Notes what is unsupported and goes on, so that one message can tell it all.
  void tolerate(const std::function<void()>& step) {
    try {
      step();
    } catch (const UnsupportedError& error) {
      unsupported_.emplace_back(error.what());
    }
  }

  template <class... Source>
  void add_initializer(Body& body, const std::string& name, const Source&... source) {
    Weight& weight = body.initializers[name];
    tolerate([&] { weight = weights_.read(source...); });
  }

  void read_ports(Model& model) {
    for (const auto& input : proto_.graph().input()) {
      const bool has_default = model.body.initializers.contains(input.name());
      auto& ports = has_default ? model.optional_inputs : model.inputs;
      tolerate([&] { ports.push_back(read_port(input, "input")); });
    }
    for (const auto& output : proto_.graph().output()) {
      if (output.has_type() &&
          (!output.type().has_tensor_type() || output.type().tensor_type().elem_type() != 0))
        tolerate([&] { read_port(output, "output"); });
    }
  }

  Body read_body(const ::onnx::GraphProto& proto) {
    Body body;
    for (const auto& input : proto.input()) body.inputs.push_back(input.name());
    for (const auto& output : proto.output()) body.outputs.push_back(output.name());
    not_factors_.insert(body.outputs.begin(), body.outputs.end());
    for (const auto& dense : proto.initializer()) add_initializer(body, dense.name(), dense);
    for (const auto& sparse : proto.sparse_initializer())
      add_initializer(body, sparse.values().name(), sparse);
    for (const auto& node : proto.node()) body.nodes.push_back(read_node(node));
    return body;
  }

  Function read_function(const ::onnx::FunctionProto& proto, int model_opset) {
    Function function{.body = {.inputs = {proto.input().begin(), proto.input().end()},
                               .outputs = {proto.output().begin(), proto.output().end()}},
                      .defaults = read_attributes(proto.attribute_proto()),
                      .opset = default_opset(proto, model_opset)};
    for (const auto& node : proto.node()) function.body.nodes.push_back(read_node(node));
    return function;
  }

  NodeDef read_node(const ::onnx::NodeProto& proto) {
    const std::string& op = proto.op_type();
    const bool has_factor = op == "MatMul" || op == "Gemm" || op == "Conv" || op == "ConvTranspose";
    for (int i = 0; i < proto.input_size(); ++i) {
      if (!has_factor || i != 1) not_factors_.insert(proto.input(i));
    }
    const bool use_output_name = proto.name().empty() && proto.output_size() > 0;
    return {.name = use_output_name ? proto.output(0) : proto.name(),
            .op = qualified_op(proto.domain(), proto.op_type(), proto.overload()),
            .inputs = {proto.input().begin(), proto.input().end()},
            .outputs = {proto.output().begin(), proto.output().end()},
            .attributes = read_attributes(proto.attribute())};
  }

  AttributeMap read_attributes(const pb::RepeatedPtrField<::onnx::AttributeProto>& protos) {
    AttributeMap attributes;
    for (const auto& proto : protos)
      tolerate([&] { attributes.emplace(proto.name(), read_attribute(proto)); });
    return attributes;
  }

  Attribute read_attribute(const ::onnx::AttributeProto& proto) {
    using Kind = ::onnx::AttributeProto;
    using Strings = std::vector<std::string>;
    if (!proto.ref_attr_name().empty()) return Reference{proto.ref_attr_name()};
    switch (proto.type()) {
      case Kind::INT: return graph::Ints{proto.i()};
      case Kind::INTS: return graph::Ints(proto.ints().begin(), proto.ints().end());
      case Kind::FLOAT: return std::vector<double>{proto.f()};
      case Kind::FLOATS: return std::vector<double>(proto.floats().begin(), proto.floats().end());
      case Kind::STRING: return Strings{proto.s()};
      case Kind::STRINGS: return Strings(proto.strings().begin(), proto.strings().end());
      case Kind::TENSOR: return weights_.read(proto.t());
      case Kind::SPARSE_TENSOR: return weights_.read(proto.sparse_tensor());
      case Kind::GRAPH: return std::make_shared<Body>(read_body(proto.g()));
      default: fail<UnsupportedError>("the kind of attribute '{}' is not supported", proto.name());
    }
  }

  Borrowed file_;
  WeightReader weights_;
  ::onnx::ModelProto proto_;
  std::vector<std::pair<::onnx::TensorProto, std::optional<Borrowed>>> initializers_;
  std::vector<std::string> unsupported_;
  std::unordered_set<std::string> not_factors_;  // Names with some use besides as a weight.
};

Borrowed own_bytes(std::string bytes) {
  auto owner = std::make_shared<std::string>(std::move(bytes));
  return {*owner, owner};
}

Borrowed open_model_file(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored))  // Such as a pipe.
    return own_bytes(read_file(path, kMaxModelBytes));
  auto file = std::make_shared<MappedFile>(path);
  return {file->contents(), file};
}

}  // namespace

Model load_model(const std::filesystem::path& path, Factors factors) {
  Borrowed file = open_model_file(path);
  // A model hub links both the model and its data into a second folder.
  std::error_code ignored;
  std::vector folders = {std::filesystem::canonical(absolute(path).parent_path(), ignored)};
  if (const auto real = std::filesystem::canonical(path, ignored); !real.empty())
    folders.push_back(real.parent_path());
  try {
    return ModelReader(std::move(file), std::move(folders)).read(factors);
  } catch (const InputError&) {
    rethrow_within("can't load " + path.string());
  }
}

Model parse_model(std::string bytes, const std::filesystem::path& folder) try {
  std::vector<std::filesystem::path> folders;
  if (!folder.empty()) folders.push_back(weakly_canonical(absolute(folder)));
  return ModelReader(own_bytes(std::move(bytes)), std::move(folders)).read(Factors::kAligned);
} catch (const InputError&) {
  rethrow_within("can't load the model");
}

}  // namespace sluice::onnx
