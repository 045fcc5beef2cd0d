#include "onnx/known_values.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "graph/builder.h"
#include "graph/interpreter.h"
#include "onnx/importer.h"
#include "support/error.h"

namespace sluice::onnx {

using namespace graph;

namespace {

constexpr int64_t kMaxTrackedElements = 256;
constexpr int64_t kMaxAskedSizes = 2 * int64_t{kMaxRank};
constexpr int64_t kGuessedSize = 64;
constexpr int64_t kMaxEvaluatedElements = int64_t{1} << 26;

bool all_fixed(const Shape& sizes) { return std::ranges::all_of(sizes, &Size::is_constant); }

bool is_tracked(const Type& type) {
  const auto is_short = [](const Size& size) { return size.value() <= kMaxTrackedElements; };
  return all_fixed(type.shape) && std::ranges::all_of(type.shape, is_short) &&
         product(type.shape).value() <= kMaxTrackedElements;
}

bool mentions_symbols(const Node& node) {
  if (const auto* fill = std::get_if<Fill>(&node.attributes))
    return fill->value.integer() && !fill->value.integer()->is_constant();
  if (const auto* slicing = std::get_if<Slicing>(&node.attributes))
    return !all_fixed(slicing->starts);
  if (const auto* padding = std::get_if<Padding>(&node.attributes))
    return !all_fixed(padding->before);
  return false;
}

}  // namespace

bool KnownValues::is_fixed(Value value) {
  for (const Value node : graph_.nodes().subspan(is_fixed_.size())) {
    is_fixed_.push_back(
        node->op != Op::kInput && node->op != Op::kCall && all_fixed(node.shape()) &&
        !mentions_symbols(*node) &&
        std::ranges::all_of(node->operands, [&](Value x) { return is_fixed_[x->id]; }));
  }
  return is_fixed_[value->id];
}

bool KnownValues::is_known(Value value) const {
  return tensors_.contains(value->id) || symbolic_.contains(value->id);
}

std::map<int, Value> KnownValues::unknown_sources(Value value, bool through_symbols) const {
  std::map<int, Value> missing;
  for (std::vector<Value> stack = {value}; !stack.empty();) {
    const Value next = stack.back();
    stack.pop_back();
    if (through_symbols ? tensors_.contains(next->id) : is_known(next)) continue;
    if (!missing.emplace(next->id, next).second || next->op == Op::kCall) continue;
    stack.insert(stack.end(), next->operands.begin(), next->operands.end());
  }
  return missing;
}

bool KnownValues::depends_on_data(Value value) {
  catch_up();
  return std::ranges::any_of(unknown_sources(value, false), [](const auto& source) {
    return source.second->op == Op::kInput || source.second->op == Op::kCall;
  });
}

Tensor KnownValues::tensor(Value value) {
  catch_up();
  const std::map<int, Value> missing = unknown_sources(value, true);
  std::vector<std::string> inputs;
  for (const auto& [id, node] : missing) {
    if (node->op == Op::kCall) fail("it needs a value that '{}' finds at run time", node->name);
    if (node->op == Op::kInput) inputs.push_back(node->name);
  }
  if (!inputs.empty()) {
    throw ValuesNeeded(fmt::format("the value of input '{0}' decides a shape, an axis or a branch: "
                                   "give --const {0}=VALUE",
                                   inputs.front()),
                       inputs);
  }

  for (const auto& [id, node] : missing) {
    if (product(node.shape()).value() > kMaxEvaluatedElements || mentions_symbols(*node))
      fail("{} is too large or too open to compute while importing", node.type());
    std::vector<Tensor> operands;
    for (const Value operand : node->operands)
      operands.push_back(tensors_.at(operand->id).aligned());
    tensors_[id] = evaluate(*node, operands);
  }
  return tensors_.at(value->id);
}

Shape KnownValues::sizes(Value value, bool asks_host) {
  catch_up();
  if (is_floating(value.dtype())) fail("it wants integers, not {}", value.type());
  if (product(value.shape()).value() > kMaxNodes) fail("{} is too long a list", value.type());
  if (asks_host && host_.allowed()) resolve(value, 0);
  if (!is_known(value)) tensor(value);
  return elements(value);
}

// Inputs that are a few integers or flags are more likely settings than data.
bool KnownValues::is_steered(Value value) const {
  bool has_inputs = false;
  for (const auto& [id, node] : unknown_sources(value, false)) {
    if (node->op == Op::kCall) return false;
    if (node->op != Op::kInput) continue;
    has_inputs = true;
    if (is_floating(node.dtype()) || node.rank() > 1 || !all_fixed(node.shape()) ||
        product(node.shape()).value() > kMaxAskedSizes ||
        host_.policy.open_values.contains(node->name))
      return false;
  }
  return has_inputs;
}

// Asks as near to the data as it can, so that what is known of the other elements stays known.
void KnownValues::resolve(Value value, int depth) {
  if (is_known(value) || is_fixed(value) || is_steered(value)) return;
  const int64_t count = product(value.shape()).value();
  const auto is_no_larger = [&](Value operand) {
    return (operand.dtype() == DType::kInt64 || operand.dtype() == DType::kInt32) &&
           all_fixed(operand.shape()) && product(operand.shape()).value() <= count;
  };
  if (count > kMaxAskedSizes) return;
  const Op op = value->op;
  if (depth < kMaxNesting && (is_view(op) || op == Op::kConcat || op == Op::kCast) &&
      std::ranges::all_of(value->operands, is_no_larger)) {
    for (const Value operand : value->operands) {
      resolve(operand, depth + 1);
      if (!is_known(operand)) tensor(operand);
    }
    learn(*value);
    if (is_known(value)) return;
  }
  Shape asked;
  for (int64_t i = 0; i < count; ++i)
    asked.push_back(host_.new_size(value.dtype() == DType::kBool ? 1 : kGuessedSize));
  host_.call("sizes", {value}, {}, {});
  symbolic_[value->id] = std::move(asked);
}

// The graph's own checks give symbolic sizes the benefit of the doubt.
void KnownValues::require_valid(const Node& node) {
  const auto at_most = [&](const Size& a, const Size& b) {
    if (!(b - a).is_constant() && less(b, a))
      fail("{}: its sizes don't fit: {} is over {}", node.op, hint(a), hint(b));
  };
  const Shape& shape = node.type.shape;
  for (const Size& size : shape) at_most(0, size);
  if (node.operands.empty()) return;
  const Shape& from = node.operands[0].shape();
  if (node.op == Op::kReshape) {
    at_most(product(from), product(shape));
    at_most(product(shape), product(from));
  } else if (const auto* slicing = std::get_if<Slicing>(&node.attributes)) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] == 0) continue;
      const Size& first = slicing->starts[axis];
      const Size last = first + (shape[axis] - 1) * slicing->steps[axis];
      at_most(0, slicing->steps[axis] > 0 ? first : last);
      at_most((slicing->steps[axis] > 0 ? last : first) + 1, from[axis]);
    }
  } else if (const auto* indexing = std::get_if<Indexing>(&node.attributes)) {
    const Shape& positions = node.op == Op::kScatter ? node.operands[1].shape() : shape;
    for (size_t axis = 0; axis < from.size(); ++axis) {
      const int followed = indexing->follows[axis];
      if (followed != Indexing::kIndexed) at_most(positions[followed], from[axis]);
    }
  } else if (node.op == Op::kMatMul) {  // Libraries refuse a sum of no terms.
    at_most(1, from.back());
  } else if (node.op == Op::kAttention) {
    at_most(1, node.operands[1].size(2));
  } else if (std::holds_alternative<Window>(node.attributes)) {
    for (size_t axis = 1; axis < from.size(); ++axis) at_most(1, from[axis]);
  }
}

Value KnownValues::folded(Value value) {
  catch_up();
  const auto known = tensors_.find(value->id);
  if (known == tensors_.end() || value->op == Op::kConstant || !is_tracked(value.type()))
    return value;
  const std::span<const std::byte> bytes = known->second.bytes();
  const size_t width = size_of(value.dtype());
  if (bytes.empty() || !std::equal(bytes.begin() + width, bytes.end(), bytes.begin()))
    return constant(graph_, known->second);
  const Tensor repeated = Tensor::copy_of(value.dtype(), {}, bytes.first(width));
  return broadcast_to(constant(graph_, repeated), value.shape());
}

bool KnownValues::less(const Size& a, const Size& b) {
  const bool is_less = hint(a) < hint(b);
  if (a.is_constant() && b.is_constant()) return is_less;
  const Size margin = is_less ? b - a - 1 : a - b;
  if (!margin.known_nonnegative() && std::ranges::count(conditions_, margin) == 0)
    conditions_.push_back(margin);
  return is_less;
}

Size KnownValues::clamp(const Size& x, const Size& low, const Size& high) {
  return less(high, x) ? high : less(x, low) ? low : x;
}

int64_t KnownValues::hint(const Size& size) const {
  if (size.is_constant()) return size.value();
  return size.substitute([&](int symbol) { return graph_.symbols()[symbol].hint; }).value();
}

void KnownValues::catch_up() {
  while (nodes_seen_ < graph_.nodes().size()) {
    const Node& node = *graph_.nodes()[nodes_seen_++];
    if (!graph_.symbols().empty()) require_valid(node);
    learn(node);
  }
}

void KnownValues::learn(const Node& node) {
  if (node.op == Op::kConstant) {
    tensors_[node.id] = node.get<Literal>().tensor;
    return;
  }
  // Whole layers can be costly, and a quantized weight must keep its Dequantize.
  const bool is_layer = info(node.op).form == Form::kComposite && node.op != Op::kTake;
  const bool is_given = node.op == Op::kInput || info(node.op).form == Form::kHost;
  if (is_given || is_layer || !is_tracked(node.type)) return;

  std::vector<Tensor> operands;
  for (const Value operand : node.operands) {
    if (const auto known = tensors_.find(operand->id); known != tensors_.end()) {
      operands.push_back(known->second);
    } else if (!symbolic_.contains(operand->id)) {
      return;
    }
  }
  if (operands.size() == node.operands.size() && !mentions_symbols(node)) {
    tensors_[node.id] = evaluate(node, operands);
  } else if (auto sizes = symbolic_result(node); sizes && all_fixed(*sizes)) {
    tensors_[node.id] =
        Tensor::of(evaluate(node.type.shape), evaluate(*sizes)).cast(node.type.dtype);
  } else if (sizes) {
    symbolic_[node.id] = std::move(*sizes);
  }
}

std::optional<Shape> KnownValues::symbolic_result(const Node& node) {
  const auto holds_sizes = [](Value x) {
    return x.dtype() == DType::kInt64 || x.dtype() == DType::kInt32 || x.dtype() == DType::kBool;
  };
  if (!holds_sizes(&node) || !std::ranges::all_of(node.operands, holds_sizes)) return {};
  const int64_t count = product(node.type.shape).value();
  if (node.op == Op::kFull) return Shape(count, *node.get<Fill>().value.integer());
  if (mentions_symbols(node)) return {};

  if (is_view(node.op) || node.op == Op::kConcat ||
      (node.op == Op::kTake && tensors_.contains(node.operands[1]->id)))
    return moved_elements(node);
  if (node.op == Op::kReduce && node.get<Reducing>().reducer == Reducer::kProd && count == 1)
    return Shape{product(elements(node.operands[0]))};
  if (!is_elementwise(node.op)) return {};

  std::vector<Shape> columns;
  columns.reserve(node.operands.size());
  for (const Value operand : node.operands) columns.push_back(elements(operand));
  Shape result;
  for (int64_t i = 0; i < count; ++i) {
    Shape row;
    for (const Shape& column : columns) row.push_back(column[i]);
    const auto element = symbolic_element(node.op, row);
    if (!element) return {};
    result.push_back(node.type.dtype == DType::kBool ? Size(!equal(*element, 0)) : *element);
  }
  return result;
}

std::optional<Size> KnownValues::symbolic_element(Op op, std::span<const Size> operands) {
  const Size& a = operands.front();
  const Size& b = operands.back();
  switch (op) {
    case Op::kCast: return a;
    case Op::kNeg: return -a;
    case Op::kAbs: return less(a, 0) ? -a : a;
    case Op::kAdd: return a + b;
    case Op::kSub: return a - b;
    case Op::kMul: return a * b;
    case Op::kMod: return mod(a, b);
    case Op::kDiv: return less(a, 0) || less(b, 1) ? std::optional<Size>() : floor_div(a, b);
    case Op::kMaximum: return less(a, b) ? b : a;
    case Op::kMinimum: return less(b, a) ? b : a;
    case Op::kEq: return equal(a, b);
    case Op::kLt: return less(a, b);
    case Op::kLe: return !less(b, a);
    case Op::kWhere: return equal(a, 0) ? b : operands[1];
    default: return {};
  }
}

// The interpreter moves positions in place of the sizes themselves.
Shape KnownValues::moved_elements(const Node& node) {
  Shape pool;
  std::vector<Tensor> operands;
  for (const Value operand : node.operands) {
    if (node.op == Op::kTake && !operands.empty()) {
      operands.push_back(tensors_.at(operand->id));
      continue;
    }
    const Shape sizes = elements(operand);
    Ints positions(sizes.size());
    std::iota(positions.begin(), positions.end(), pool.size());
    operands.push_back(Tensor::of(evaluate(operand.shape()), positions));
    pool.insert(pool.end(), sizes.begin(), sizes.end());
  }
  Node on_positions = node;
  on_positions.type.dtype = DType::kInt64;
  Shape result;
  for (const int64_t position : evaluate(on_positions, operands).to_vector<int64_t>())
    result.push_back(pool[position]);
  return result;
}

Shape KnownValues::elements(Value value) const {
  const auto found = symbolic_.find(value->id);
  if (found != symbolic_.end()) return found->second;
  return to_shape(tensors_.at(value->id).to_vector<int64_t>());
}

}  // namespace sluice::onnx
