#include "onnx/split.h"

#include <onnx.pb.h>

#include <algorithm>

#include "graph/builder.h"
#include "onnx/input_shapes.h"
#include "onnx/translator.h"
#include "support/error.h"

namespace sluice::onnx {
namespace {

// With those that its subgraphs read, their own included.
void add_reads(const NodeDef& node, std::set<std::string>& names) {
  names.insert(node.inputs.begin(), node.inputs.end());
  for (const auto& [name, attribute] : node.attributes) {
    const auto* body = std::get_if<std::shared_ptr<Body>>(&attribute);
    if (!body) continue;
    names.insert((*body)->outputs.begin(), (*body)->outputs.end());
    for (const NodeDef& inner : (*body)->nodes) add_reads(inner, names);
  }
  names.erase("");
}

int element_code(DType dtype) {
  using Proto = ::onnx::TensorProto;
  constexpr int kCodes[] = {Proto::BOOL,   Proto::INT8,    Proto::INT16,    Proto::INT32,
                            Proto::INT64,  Proto::UINT8,   Proto::UINT16,   Proto::UINT32,
                            Proto::UINT64, Proto::FLOAT16, Proto::BFLOAT16, Proto::FLOAT,
                            Proto::DOUBLE};
  return *std::ranges::find(kCodes, dtype, [](int code) { return element_type(code).dtype; });
}

class Splitter {
 public:
  Splitter(const Model& model, const Bindings& bindings)
      : model_(model),
        translator_(model, graph_),
        scope_{.body = &model.body, .opset = model.opset} {
    for (const auto& [port, sizes, value] : bind_inputs(model, bindings)) {
      scope_.items[port->name] =
          value ? graph::constant(graph_, *value)
                : graph_.add_input(port->name, {port->dtype, graph::to_shape(sizes)});
    }
  }

  SplitModel run() && {
    split_.head = model_;
    split_.head.body.nodes.clear();
    for (const NodeDef& node : model_.body.nodes) {
      if (fits_head(node)) {
        split_.head.body.nodes.push_back(node);
      } else {
        add_to_tail(node);
      }
    }
    repeat_sequences();
    std::erase_if(split_.head.body.outputs,
                  [&](const std::string& name) { return dynamic_.contains(name); });
    write_tail();
    if (split_.head.body.outputs.empty()) {
      fail<UnsupportedError>(
          "nothing is left for the NPU: the shapes depend on data from {} node '{}' on",
          split_.causes[0]->op, split_.causes[0]->name);
    }
    return std::move(split_);
  }

 private:
  bool fits_head(const NodeDef& node) {
    std::set<std::string> reads;
    add_reads(node, reads);
    const auto is_dynamic = [&](const std::string& name) { return dynamic_.contains(name); };
    bool fits = std::ranges::none_of(reads, is_dynamic);
    try {
      if (fits) translator_.translate_node(node, scope_);
    } catch (const ValuesNeeded& needed) {
      const auto is_real = [&](const std::string& name) {
        return is_floating(model_.input(name).dtype);
      };
      if (node.op != "NonZero" && node.op != "Compress" &&
          std::ranges::none_of(needed.inputs, is_real))
        throw;
      split_.causes.push_back(&node);
      fits = false;
    }
    if (!fits) dynamic_.insert(node.outputs.begin(), node.outputs.end());
    return fits;
  }

  void add_to_tail(const NodeDef& node) {
    add_reads(node, tail_reads_);
    tail_writes_.insert(node.outputs.begin(), node.outputs.end());
    ++split_.tail_nodes;
  }

  // Only tensors cross over, so the tail builds for itself any sequence that it reads.
  void repeat_sequences() {
    const auto crosses = [&](const std::string& name) {
      return tail_reads_.contains(name) && scope_.items.contains(name) &&
             scope_.items.at(name).sequence;
    };
    for (auto node = model_.body.nodes.rbegin(); node != model_.body.nodes.rend(); ++node)
      if (std::ranges::any_of(node->outputs, crosses)) add_to_tail(*node);
  }

  void write_tail() {
    ::onnx::ModelProto proto;
    if (!proto.ParseFromArray(model_.serialized.data(), static_cast<int>(model_.serialized.size())))
      fail("the model is damaged");
    ::onnx::GraphProto tail;
    tail.set_name("epilogue");
    const auto is_written = [&](const std::string& name) {
      return !name.empty() && tail_writes_.contains(name);
    };
    for (const ::onnx::NodeProto& node : proto.graph().node())
      if (std::ranges::any_of(node.output(), is_written)) *tail.add_node() = node;
    for (const std::string& name : model_.body.outputs)
      if (dynamic_.contains(name)) tail.add_output()->set_name(name);
    for (const std::string& name : tail_reads_)
      if (!tail_writes_.contains(name)) hand_over(name, tail);
    if (tail.output_size() == 0) return;
    *proto.mutable_graph() = std::move(tail);
    proto.clear_doc_string();
    split_.tail = proto.SerializeAsString();
    parse_model(split_.tail);  // It must stand without the model's external data.
  }

  void hand_over(const std::string& name, ::onnx::GraphProto& tail) {
    const auto item = scope_.items.find(name);
    if (item == scope_.items.end()) {  // An initializer, or else a subgraph's own.
      const auto weight = model_.body.initializers.find(name);
      if (weight != model_.body.initializers.end()) embed(name, weight->second, tail);
      return;
    }
    const graph::Value value = item->second.tensor;
    if (translator_.known.is_fixed(value))
      return embed(name, {translator_.known.tensor(value), item->second.bits}, tail);

    ::onnx::ValueInfoProto& input = *tail.add_input();
    input.set_name(name);
    auto& type = *input.mutable_type()->mutable_tensor_type();
    type.set_elem_type(element_code(value.dtype()));
    auto& shape = *type.mutable_shape();
    for (const graph::Size& size : value.shape()) shape.add_dim()->set_dim_value(size.value());
    split_.tail_inputs.push_back(name);
    std::vector<std::string>& outputs = split_.head.body.outputs;
    const bool is_input = value->op == graph::Op::kInput && value->name == name;
    if (!is_input && !std::ranges::count(outputs, name)) outputs.push_back(name);
  }

  static void embed(const std::string& name, const Weight& weight, ::onnx::GraphProto& tail) {
    if (weight.bits)
      fail<UnsupportedError>("'{}' has {}-bit integers, which the host's part can't hold", name,
                             weight.bits);
    ::onnx::TensorProto& proto = *tail.add_initializer();
    proto.set_name(name);
    proto.set_data_type(element_code(weight.tensor.dtype()));
    for (const int64_t size : weight.tensor.shape()) proto.add_dims(size);
    proto.set_raw_data(weight.tensor.data(), weight.tensor.nbytes());
  }

  const Model& model_;
  graph::Graph graph_;
  Translator translator_;
  Scope scope_;
  SplitModel split_;
  std::set<std::string> dynamic_, tail_reads_, tail_writes_;
};

}  // namespace

SplitModel split_at_dynamic_shapes(const Model& model, const Bindings& bindings) {
  return Splitter(model, bindings).run();
}

}  // namespace sluice::onnx
