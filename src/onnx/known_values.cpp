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
        node->op != Op::kInput && all_fixed(node.shape()) && !mentions_symbols(*node) &&
        std::ranges::all_of(node->operands, [&](Value x) { return is_fixed_[x->id]; }));
  }
  return is_fixed_[value->id];
}

Tensor KnownValues::tensor(Value value) {
  catch_up();
  std::map<int, Value> missing;  // By id, so that operands come first.
  std::vector<std::string> inputs;
  for (std::vector<Value> stack = {value}; !stack.empty();) {
    const Value next = stack.back();
    stack.pop_back();
    if (tensors_.contains(next->id) || !missing.emplace(next->id, next).second) continue;
    if (next->op == Op::kInput) inputs.push_back(next->name);
    stack.insert(stack.end(), next->operands.begin(), next->operands.end());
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

Shape KnownValues::sizes(Value value) {
  catch_up();
  if (is_floating(value.dtype())) fail("it wants integers, not {}", value.type());
  if (product(value.shape()).value() > kMaxNodes) fail("{} is too long a list", value.type());
  if (!symbolic_.contains(value->id)) tensor(value);
  return elements(value);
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
  while (nodes_seen_ < graph_.nodes().size()) learn(*graph_.nodes()[nodes_seen_++]);
}

void KnownValues::learn(const Node& node) {
  if (node.op == Op::kConstant) {
    tensors_[node.id] = node.get<Literal>().tensor;
    return;
  }
  // Whole layers can be costly, and a quantized weight must keep its Dequantize.
  const bool is_layer = info(node.op).form == Form::kComposite && node.op != Op::kTake;
  if (node.op == Op::kInput || is_layer || !is_tracked(node.type)) return;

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
