#include "parser.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <map>
#include <sstream>

#include "support/error.h"

namespace sluice::graph {
namespace {

Attributes blank_attributes(Op op) {
  static const Attributes kByOp[] = {
#define SLUICE_OP(Name, name, form, fewest, most, domain, Type) Type{},
#include "graph/ops.def"
#undef SLUICE_OP
  };
  return kByOp[static_cast<int>(op)];
}

class Parser {
 public:
  Graph parse(std::string_view text) {
    std::istringstream lines{std::string(text)};
    for (std::string line; std::getline(lines, line); ++line_number_) {
      const size_t comment = line.find("  # ");
      const std::string name = comment == std::string::npos ? "" : line.substr(comment + 4);
      rest_ = std::string_view(line).substr(0, comment);
      if (take("symbol ")) {
        expect(graph_.add_symbol(name).str());
      } else if (take("output ")) {
        read_output(name);
      } else {
        read_node(name);
      }
      if (!rest_.empty()) wanted("the end of the line");
    }
    return std::move(graph_);
  }

 private:
  [[noreturn]] void wanted(std::string_view what) const {
    fail("line {}: expected {} at '{}'", line_number_, what, rest_);
  }

  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  void expect(std::string_view text) {
    if (!take(text)) wanted(fmt::format("'{}'", text));
  }

  std::string_view word() {
    const auto is_inside = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.'; };
    const std::string_view found(rest_.begin(), std::ranges::find_if_not(rest_, is_inside));
    rest_.remove_prefix(found.size());
    return found;
  }

  template <class T>
  T named(std::optional<T> (*parse_name)(std::string_view), std::string_view what) {
    const std::string_view start = rest_;
    if (const std::optional<T> found = parse_name(word())) return *found;
    rest_ = start;
    wanted(what);
  }

  // Each `read` takes one value of its argument's type, and `field` a label before it.
  template <class T>
  void field(std::string_view label, T& into) {
    expect(label);
    read(into);
  }

  template <class T>
    requires std::is_arithmetic_v<T>
  void read(T& number) {
    const std::string text(rest_);
    char* end = nullptr;
    number = static_cast<T>(std::is_integral_v<T> ? std::strtoll(text.c_str(), &end, 10)
                                                  : std::strtold(text.c_str(), &end));
    if (end == text.c_str()) wanted("a number");
    rest_.remove_prefix(end - text.c_str());
  }

  template <class T>
  void read(std::vector<T>& items) {
    expect("[");
    for (const char* separator = ""; !take("]"); separator = ", ") {
      field(separator, items.emplace_back());
    }
  }

  Size factor() {
    if (take("-")) return -factor();
    for (const auto& [name, function] :
         {std::pair{"floor_div(", &floor_div}, {"min(", &min}, {"max(", &max}}) {
      if (!take(name)) continue;
      Size left, right;
      read(left);
      field(", ", right);
      expect(")");
      return function(left, right);
    }
    const bool is_symbol = take("s");
    int64_t number = 0;
    read(number);
    if (!is_symbol) return number;
    if (number < 0 || number >= std::ssize(graph_.symbols())) wanted("a declared symbol");
    return Size::symbol(static_cast<int>(number));
  }

  Size term() {
    Size product = factor();
    while (take("*")) product = product * factor();
    return product;
  }

  void read(Size& size) {
    size = term();
    for (bool adds = false; (adds = take(" + ")) || take(" - ");) {
      size = adds ? size + term() : size - term();
    }
  }

  void read(Scalar& scalar) {
    const std::string_view first = rest_.substr(0, rest_.find_first_of(" ,()"));
    if (first.find('.') != first.npos || first.ends_with("inf") || first.ends_with("nan")) {
      double real = 0;
      read(real);
      scalar = real;
    } else {
      Size integer;
      read(integer);
      scalar = integer;
    }
  }

  void read(Value& value) {
    int id = 0;
    field("%", id);
    if (!values_.contains(id)) fail("line {}: %{} is not defined", line_number_, id);
    value = values_[id];
  }

  void read(Reducer& reducer) { reducer = named(parse_reducer, "a reducer"); }
  void read(None&) {}
  void read(Fill& fill) { read(fill.value); }
  void read(Axis& a) { field("axis=", a.axis); }
  void read(Axes& a) { field("axes=", a.axes); }

  void read(Placement& p) {
    field("index=", p.index);
    field(", strides=", p.strides);
  }

  void read(Literal& literal) {
    std::vector<double> elements;
    read(elements);
    literal.tensor = Tensor::copy_of(DType::kFloat64, {std::ssize(elements)},
                                     std::as_bytes(std::span(elements)));
  }

  void read(Slicing& s) {
    field("starts=", s.starts);
    field(", steps=", s.steps);
  }

  void read(Unfolding& u) {
    field("axis=", u.axis);
    field(", step=", u.step);
    field(", dilation=", u.dilation);
  }

  void read(Padding& p) {
    field("before=", p.before);
    field(", value=", p.value);
  }

  void read(Reducing& r) {
    read(r.reducer);
    field(", axes=", r.axes);
  }

  void read(Indexing& i) {
    field("follows=", i.follows);
    if (take(", ")) read(i.combine.emplace());
  }

  void read(Callee& callee) {
    callee.name = word();
    callee.id = callee_ids_.emplace(callee.name, callee_ids_.size()).first->second;
    if (take(", sizes=")) read(callee.sizes);
    callee.has_effects = take(", has_effects");
    for (int result = 0; take(", result ");) {
      read(result);
      field(" is operand ", callee.mutated[result]);
    }
  }

  void read(Normalizing& n) {
    field("axis=", n.axis);
    field(", epsilon=", n.epsilon);
  }

  void read(Window& w) {
    field("kernel=", w.kernel);
    field(", strides=", w.strides);
    field(", dilations=", w.dilations);
    field(", padding=", w.pad_before);
    read(w.pad_after);
    field(", groups=", w.groups);
    w.ceil_mode = take(", ceil_mode");
    w.count_padding = take(", count_padding");
  }

  void read(Attending& a) {
    field("scale=", a.scale);
    a.causal = take(", causal");
  }

  void read(Quantizing& q) {
    field("axis=", q.axis);
    field(", block_size=", q.block_size);
    field(", bits=", q.bits);
  }

  void read_node(const std::string& name) {
    int id = 0;
    field("%", id);
    expect(" = ");
    const Op op = named(parse_op, "an op");
    expect("(");
    std::vector<Value> operands;
    while (rest_.starts_with('%')) {
      read(operands.emplace_back());
      take(", ");
    }
    Attributes attributes = blank_attributes(op);
    std::visit([this](auto& each) { read(each); }, attributes);
    expect(")");

    Type type;
    if (op == Op::kCall) {
      for (const Value operand : operands) {
        std::get<Callee>(attributes).operand_strides.push_back(contiguous_strides(operand.shape()));
      }
    } else {
      expect(" : ");
      type.dtype = named(parse_dtype, "a dtype");
      read(type.shape);
    }
    if (auto* literal = std::get_if<Literal>(&attributes)) {
      literal->tensor = literal->tensor.cast(type.dtype).reshape(evaluate(type.shape));
    }
    graph_.set_scope(name);
    values_[id] = op == Op::kInput
                      ? graph_.add_input(name, type, std::get<Placement>(attributes).strides)
                      : graph_.add(op, operands, attributes, type);
  }

  void read_output(const std::string& name) {
    Output output;
    read(output.value);
    field(", strides=", output.strides);
    if (take(", overwrites input ")) read(output.overwrites.emplace());
    graph_.add_output(output.value, name, output.strides, output.overwrites);
  }

  Graph graph_;
  std::string_view rest_;  // Of the line.
  int line_number_ = 1;
  std::map<int, Value> values_;
  std::map<std::string, int> callee_ids_;
};

}  // namespace

Graph parse_graph(std::string_view text) { return Parser().parse(text); }

}  // namespace sluice::graph
