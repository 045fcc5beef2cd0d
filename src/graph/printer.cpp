#include <fmt/ranges.h>

#include "graph/graph.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

template <class T>
std::string bracketed(const std::vector<T>& items) {
  return fmt::format("[{}]", fmt::join(items, ", "));
}

std::string scalar_text(const Scalar& scalar) {
  return scalar.real() ? fmt::format("{:#}", *scalar.real()) : scalar.integer()->str();
}

std::string describe(const None&) { return {}; }
std::string describe(const Fill& fill) { return scalar_text(fill.value); }
std::string describe(const Axis& a) { return fmt::format("axis={}", a.axis); }
std::string describe(const Axes& a) { return "axes=" + bracketed(a.axes); }

std::string describe(const Placement& p) {
  return fmt::format("index={}, strides={}", p.index, bracketed(p.strides));
}

std::string describe(const Literal& literal) {
  constexpr int kMostShown = 8;
  return literal.tensor.numel() > kMostShown ? "..."
                                             : bracketed(literal.tensor.to_vector<double>());
}

std::string describe(const Slicing& s) {
  return fmt::format("starts={}, steps={}", bracketed(s.starts), bracketed(s.steps));
}

std::string describe(const Unfolding& u) {
  return fmt::format("axis={}, step={}, dilation={}", u.axis, u.step, u.dilation);
}

std::string describe(const Padding& p) {
  return fmt::format("before={}, value={}", bracketed(p.before), scalar_text(p.value));
}

std::string describe(const Reducing& r) {
  return fmt::format("{}, axes={}", r.reducer, bracketed(r.axes));
}

std::string describe(const Indexing& i) {
  return "follows=" + bracketed(i.follows) + (i.combine ? fmt::format(", {}", *i.combine) : "");
}

std::string describe(const Callee& callee) {
  std::string text = callee.name;
  if (!callee.sizes.empty()) text += ", sizes=" + bracketed(callee.sizes);
  if (callee.has_effects) text += ", has_effects";
  for (const auto& [result, operand] : callee.mutated) {
    text += fmt::format(", result {} is operand {}", result, operand);
  }
  return text;
}

std::string describe(const Normalizing& n) {
  return fmt::format("axis={}, epsilon={}", n.axis, n.epsilon);
}

std::string describe(const Window& w) {
  return fmt::format("kernel={}, strides={}, dilations={}, padding={}{}, groups={}{}{}",
                     bracketed(w.kernel), bracketed(w.strides), bracketed(w.dilations),
                     bracketed(w.pad_before), bracketed(w.pad_after), w.groups,
                     w.ceil_mode ? ", ceil_mode" : "", w.count_padding ? ", count_padding" : "");
}

std::string describe(const Attending& a) {
  return fmt::format("scale={}{}", a.scale, a.causal ? ", causal" : "");
}

std::string describe(const Quantizing& q) {
  return fmt::format("axis={}, block_size={}, bits={}", q.axis, q.block_size, q.bits);
}

// A name can be any text, but must not break its line.
std::string name_comment(std::string name) {
  for (char& c : name) c = static_cast<unsigned char>(c) < ' ' ? '?' : c;
  return name.empty() ? name : "  # " + name;
}

}  // namespace

std::string format_as(const Type& type) {
  return fmt::format("{}{}", type.dtype, to_string(type.shape));
}

std::string to_string(const Node& node) {
  std::vector<std::string> arguments;
  arguments.reserve(node.operands.size() + 1);
  for (const Value operand : node.operands) arguments.push_back(fmt::format("%{}", operand->id));
  std::string attributes = std::visit([](const auto& a) { return describe(a); }, node.attributes);
  if (!attributes.empty()) arguments.push_back(std::move(attributes));
  return fmt::format("%{} = {}({}){}{}", node.id, node.op, fmt::join(arguments, ", "),
                     node.op == Op::kCall ? "" : " : " + format_as(node.type),
                     name_comment(node.name));
}

std::string to_string(const Graph& graph) {
  std::string text;
  for (size_t s = 0; s < graph.symbols().size(); ++s) {
    text += fmt::format("symbol s{}{}\n", s, name_comment(graph.symbols()[s].name));
  }
  for (const Value node : graph.nodes()) text += to_string(*node) + '\n';
  for (const Output& output : graph.outputs()) {
    text += fmt::format(
        "output %{}, strides={}{}{}\n", output.value->id, to_string(output.strides),
        output.overwrites ? fmt::format(", overwrites input {}", *output.overwrites) : "",
        name_comment(output.name));
  }
  return text;
}

}  // namespace sluice::graph
