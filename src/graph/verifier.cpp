#include <fmt/ranges.h>

#include <algorithm>

#include "graph/graph.h"
#include "graph/shapes.h"
#include "support/error.h"

namespace sluice::graph {
namespace {

constexpr size_t kMostAxes = 64;

bool has_own_attributes(const Node& node) {
  static constexpr bool (*kHolds[])(const Attributes&) = {
#define SLUICE_OP(Name, name, form, fewest, most, domain, Attribute) \
  [](const Attributes& attributes) { return std::holds_alternative<Attribute>(attributes); },
#include "graph/ops.def"
#undef SLUICE_OP
  };
  return kHolds[static_cast<int>(node.op)](node.attributes);
}

// A symbolic size gets the benefit of the doubt: its front end has guarded it.
bool may_be_at_most(const Size& a, const Size& b) { return (b - a).constant().value_or(0) >= 0; }
bool may_equal(const Size& a, const Size& b) { return (b - a).constant().value_or(0) == 0; }

class NodeVerifier {
 public:
  explicit NodeVerifier(const Node& node) : node_(node), shape_(node.type.shape) {}

  void run() const {
    const OpInfo& row = info(node_.op);
    for (const Value operand : node_.operands) {
      if (!operand) fail("{}: an operand is missing", node_.op);
      SLUICE_ASSERT(operand->graph == node_.graph && operand->id < node_.id);
      require((operand->op == Op::kCall) == (node_.op == Op::kResult), "a call has only results");
    }
    const int count = static_cast<int>(node_.operands.size());
    require(count >= row.min_operands && count <= row.max_operands, "wrong number of operands");
    require(has_own_attributes(node_), "wrong kind of attributes");
    require(in_domain(node_.type.dtype, row.domain), "not defined for this dtype");
    check_extent();
    if (is_elementwise(node_.op)) return check_elementwise(row.form);
    if (row.form == Form::kView) same_dtype();
    check_own_rule();
  }

 private:
  void require(bool condition, std::string_view problem) const {
    if (condition) return;
    std::vector<Type> types;
    types.reserve(node_.operands.size());
    for (const Value operand : node_.operands) types.push_back(operand.type());
    fail("{}: {}: ({}) -> {}", node_.op, problem, fmt::join(types, ", "), node_.type);
  }

  Value x(size_t i = 0) const { return node_.operands[i]; }
  int rank() const { return static_cast<int>(shape_.size()); }
  void gives(const Shape& shape) const { require(shape_ == shape, "shapes don't match"); }

  int checked_axis(int axis, int rank) const {
    require(axis >= 0 && axis < rank, "axis out of range");
    return axis;
  }

  // The first `count` operands have the result's dtype.
  void same_dtype(size_t count = kMany) const {
    for (size_t i = 0; i < std::min(count, node_.operands.size()); ++i) {
      require(x(i).dtype() == node_.type.dtype, "dtypes differ");
    }
  }

  void check_extent() const {
    require(shape_.size() <= kMostAxes, "more than 64 axes");
    Ints known;
    for (const Size& size : shape_) known.push_back(size.constant().value_or(1));
    require(std::ranges::all_of(known, [](int64_t size) { return size >= 0; }), "negative size");
    checked_numel(known);
  }

  void check_elementwise(Form form) const {
    for (const Value operand : node_.operands) gives(operand.shape());
    const DType dtype = node_.type.dtype;
    if (form == Form::kCompare) {
      require(x(0).dtype() == x(1).dtype() && dtype == DType::kBool, "dtypes differ");
    } else if (form == Form::kSelect) {
      require(x(0).dtype() == DType::kBool, "the condition must be bool");
      require(x(1).dtype() == dtype && x(2).dtype() == dtype, "dtypes differ");
    } else if (node_.op == Op::kBitcast) {
      require(size_of(x().dtype()) == size_of(dtype), "widths differ");
    } else if (node_.op != Op::kCast) {
      same_dtype();
    }
  }

  void check_own_rule() const {
    switch (node_.op) {
      case Op::kInput:
      case Op::kResult:
        return require(node_.get<Placement>().strides.size() == shape_.size(), "wrong strides");
      case Op::kConstant: return check_constant(node_.get<Literal>().tensor);
      case Op::kIota:
        checked_axis(node_.get<Axis>().axis, rank());
        return require(node_.type.dtype == DType::kInt64, "must be int64");
      case Op::kReshape:
        return require(may_equal(product(x().shape()), product(shape_)), "element counts differ");
      case Op::kBroadcast: return check_broadcast(x().shape(), shape_);
      case Op::kPermute: return check_permute(node_.get<Axes>().axes);
      case Op::kSlice: return check_slice(node_.get<Slicing>());
      case Op::kUnfold: return check_unfold(node_.get<Unfolding>());
      case Op::kConcat: return check_concat(checked_axis(node_.get<Axis>().axis, rank()));
      case Op::kPad:
        same_dtype();
        return require(x().rank() == rank() && node_.get<Padding>().before.size() == shape_.size(),
                       "ranks differ");
      case Op::kGather: return check_indexing(1, shape_);
      case Op::kScatter: gives(x().shape()); return check_indexing(2, x(1).shape());
      case Op::kReduce:
      case Op::kScan: return check_fold(node_.get<Reducing>());
      case Op::kCall:
        for (const auto& [result, operand] : node_.get<Callee>().mutated) {
          require(result >= 0 && operand >= 0 && operand < std::ssize(node_.operands),
                  "mutates an operand that it lacks");
        }
        return require(node_.get<Callee>().operand_strides.size() == node_.operands.size(),
                       "each operand needs strides");
      case Op::kTake:
        same_dtype(1);
        require(x(1).dtype() == DType::kInt64, "indices must be int64");
        return gives(taken_shape(x().shape(), x(1).shape(),
                                 checked_axis(node_.get<Axis>().axis, x().rank())));
      case Op::kMean: same_dtype(); return gives(reduced(node_.get<Axes>().axes));
      case Op::kSoftmax:
      case Op::kLogSoftmax:
        same_dtype();
        checked_axis(node_.get<Axis>().axis, rank());
        return gives(x().shape());
      case Op::kLayerNorm:
      case Op::kRmsNorm:
      case Op::kBatchNorm: return check_norm(checked_axis(node_.get<Normalizing>().axis, rank()));
      case Op::kMatMul: return check_matmul();
      case Op::kConv:
      case Op::kConvTranspose: return check_conv(node_.get<Window>());
      case Op::kMaxPool:
      case Op::kAvgPool:
        same_dtype();
        return gives(windowed_shape(node_.op, x().shape(), x().size(1), node_.get<Window>()));
      case Op::kAttention: return check_attention();
      case Op::kContraction: return check_contraction();
      case Op::kWeightedSum:
      case Op::kSoftmaxSum:
      case Op::kLogSumExp: return check_attention_sum();
      case Op::kQuantize:
      case Op::kDequantize: return check_quantization(node_.get<Quantizing>());
      default: return;
    }
  }

  void check_constant(const Tensor& tensor) const {
    require(node_.type == Type{tensor.dtype(), to_shape(tensor.shape())}, "not the tensor's type");
  }

  void check_broadcast(const Shape& from, const Shape& to) const {
    require(std::ranges::equal(from, to, [](auto& a, auto& b) { return a == 1 || a == b; }),
            "shapes don't broadcast");
  }

  void check_permute(const std::vector<int>& axes) const {
    require(std::ranges::is_permutation(axes, axis_range(0, x().rank())), "not a permutation");
    Shape shape;
    for (const int axis : axes) shape.push_back(x().size(axis));
    gives(shape);
  }

  void check_slice(const Slicing& slicing) const {
    require(x().rank() == rank() && std::ssize(slicing.starts) == rank() &&
                std::ssize(slicing.steps) == rank(),
            "ranks differ");
    for (int axis = 0; axis < rank(); ++axis) {
      if (shape_[axis] == 0) continue;
      const Size& first = slicing.starts[axis];
      // A symbolic length may be 0, and then the start may lie at the end.
      const Size last_valid = x().size(axis) - (shape_[axis].is_constant() ? 1 : 0);
      for (const Size& end : {first, first + (shape_[axis] - 1) * slicing.steps[axis]}) {
        require(may_be_at_most(0, end) && may_be_at_most(end, last_valid), "out of range");
      }
    }
  }

  void check_unfold(const Unfolding& unfolding) const {
    const int axis = checked_axis(unfolding.axis, x().rank());
    require(rank() == x().rank() + 1 && unfolding.step > 0 && unfolding.dilation > 0, "bad window");
    Shape shape = with_size(x().shape(), axis, shape_[axis]);
    shape.push_back(shape_.back());
    gives(shape);
    const Size last =
        (shape_[axis] - 1) * unfolding.step + (shape_.back() - 1) * unfolding.dilation;
    require(shape_[axis] == 0 || may_be_at_most(last + 1, x().size(axis)), "out of range");
  }

  void check_concat(int axis) const {
    same_dtype();
    Size total = 0;
    for (const Value part : node_.operands) {
      require(part.rank() == rank(), "ranks differ");
      gives(with_size(part.shape(), axis, shape_[axis]));
      total = total + part.size(axis);
    }
    require(may_equal(total, shape_[axis]), "sizes don't add up");
  }

  void check_indexing(size_t first_index, const Shape& positions) const {
    same_dtype(first_index);
    const auto& [follows, combine] = node_.get<Indexing>();
    require(std::ssize(follows) == x().rank(), "each axis must be indexed or follow one");
    require(std::ranges::count(follows, Indexing::kIndexed) + first_index == node_.operands.size(),
            "each indexed axis needs an operand");
    require(combine < Reducer::kArgMax, "can't combine by position");
    for (int axis = 0; axis < x().rank(); ++axis) {
      if (follows[axis] == Indexing::kIndexed) continue;
      const Size& size = positions[checked_axis(follows[axis], static_cast<int>(positions.size()))];
      require(may_be_at_most(size, x().size(axis)), "out of range");
    }
    for (size_t i = first_index; i < node_.operands.size(); ++i) {
      require(x(i).type() == Type{DType::kInt64, positions}, "indices have the wrong type");
    }
  }

  Shape reduced(const std::vector<int>& axes) const {
    for (const int axis : axes) checked_axis(axis, x().rank());
    require(std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end(),
            "an axis repeats");
    return reduced_shape(x().shape(), axes);
  }

  void check_fold(const Reducing& reducing) const {
    const Shape folded = reduced(reducing.axes);
    const bool scans = node_.op == Op::kScan;
    gives(scans ? x().shape() : folded);
    if (reducing.reducer >= Reducer::kArgMax) {
      require(!scans && node_.type.dtype == DType::kInt64, "positions must be int64");
    } else {
      same_dtype();
      require(reducing.reducer >= Reducer::kMax || x().dtype() != DType::kBool, "needs numbers");
    }
    require(reducing.axes.size() == 1 || (!scans && reducing.reducer < Reducer::kArgMax),
            "takes one axis");
  }

  void check_norm(int axis) const {
    const bool by_channel = node_.op == Op::kBatchNorm;
    same_dtype(by_channel ? 1 : kMany);
    gives(x().shape());
    const Shape wanted(shape_.begin() + axis,
                       by_channel ? shape_.begin() + axis + 1 : shape_.end());
    for (size_t i = 1; i < node_.operands.size(); ++i) {
      require(x(i).shape() == wanted && is_floating(x(i).dtype()), "parameters don't fit");
    }
  }

  void check_bias(const Size& size) const {
    require(node_.operands.size() < 3 || x(2).shape() == Shape{size}, "the bias doesn't fit");
  }

  void check_factors() const {
    if (x(0).dtype() != DType::kUInt8 || x(1).dtype() != DType::kInt8) return same_dtype();
    require(node_.type.dtype == DType::kInt32 && node_.operands.size() == 2, "dtypes differ");
  }

  void check_matmul() const {
    check_factors();
    const Value a = x(0), b = x(1);
    require(a.rank() >= 2 && (b.rank() == 2 || b.rank() == a.rank()), "wrong ranks");
    require(a.size(-1) == b.size(-2), "inner sizes differ");
    require(std::equal(b.shape().begin(), b.shape().end() - 2, a.shape().begin()),
            "batches differ");
    gives(with_size(a.shape(), a.rank() - 1, b.size(-1)));
    check_bias(b.size(-1));
  }

  void check_conv(const Window& window) const {
    check_factors();
    const Value weight = x(1);
    require(x().rank() >= 3 && weight.rank() == x().rank(), "wrong ranks");
    require(Shape(weight.shape().begin() + 2, weight.shape().end()) == to_shape(window.kernel),
            "the kernel is not the weight's");
    require(window.groups > 0 && may_equal(mod(weight.size(0), window.groups), 0), "bad groups");
    Size in = weight.size(1) * window.groups, out = weight.size(0);
    if (node_.op == Op::kConvTranspose) std::swap(in, out);
    require(x().size(1) == in, "channels differ");
    gives(windowed_shape(node_.op, x().shape(), out, window));
    check_bias(out);
  }

  void check_attention() const {
    same_dtype(3);
    const Value q = x(0), k = x(1), v = x(2);
    require(q.rank() == 4 && k.rank() == 4 && v.rank() == 4, "wants rank 4");
    require(k.size(0) == q.size(0) && with_size(v.shape(), 3, q.size(3)) == k.shape(),
            "keys and values don't fit");
    require(k.size(1) != 0 && may_equal(mod(q.size(1), k.size(1)), 0), "heads don't group");
    gives(with_size(q.shape(), 3, v.size(3)));
    if (node_.operands.size() < 4) return;
    require(x(3).dtype() == DType::kBool || x(3).dtype() == q.dtype(), "wrong dtype of mask");
    check_broadcast(x(3).shape(), with_size(q.shape(), 3, k.size(2)));
  }

  void check_contraction() const {
    const Value a = x(0), b = x(1);
    require(is_floating(a.dtype()) && b.dtype() == a.dtype(), "dtypes differ");
    require(a.rank() >= 2 && (b.rank() == 2 || b.rank() == a.rank()), "wrong ranks");
    require(a.size(-1) == b.size(-1), "inner sizes differ");
    require(std::equal(b.shape().begin(), b.shape().end() - 2, a.shape().begin()),
            "batches differ");
    gives(with_size(a.shape(), a.rank() - 1, b.size(-2)));
    check_bias(b.size(-2));
  }

  void check_attention_sum() const {
    const Value weights = x(1);
    require(weights.rank() >= 2 && is_floating(weights.dtype()), "wants float matrices");
    require(x(0).type() == Type{DType::kBool, weights.shape()}, "the mask doesn't fit");
    const int last = weights.rank() - 1;
    if (node_.op == Op::kLogSumExp) return gives(with_size(weights.shape(), last, 1));
    require(x(2).rank() == weights.rank() && is_floating(x(2).dtype()), "wants float matrices");
    const Shape result = with_size(weights.shape(), last, x(2).size(-1));
    require(x(2).shape() == with_size(result, last - 1, weights.size(-1)), "the values don't fit");
    gives(result);
  }

  void check_quantization(const Quantizing& quantizing) const {
    const Value scale = x(1), zero_point = x(2);
    const bool quantizes = node_.op == Op::kQuantize;
    const DType real = quantizes ? x().dtype() : node_.type.dtype;
    const DType integer = quantizes ? node_.type.dtype : x().dtype();
    require(is_floating(real) && scale.dtype() == real, "wrong dtype of scale");
    require(is_integer(integer) && zero_point.type() == Type{integer, scale.shape()},
            "wrong type of zero point");
    require(quantizing.bits >= 0 && quantizing.bits <= 32 && quantizing.block_size >= 0,
            "bad width");
    gives(x().shape());
    if (scale.rank() == 0) return;
    const int axis = checked_axis(quantizing.axis, rank());
    const int64_t block = quantizing.block_size;
    require(scale.shape() == (block > 0 ? with_size(shape_, axis, ceil_div(shape_[axis], block))
                                        : Shape{shape_[axis]}),
            "the scale doesn't fit");
  }

  const Node& node_;
  const Shape& shape_;
};

}  // namespace

void verify(const Node& node) { NodeVerifier(node).run(); }

void verify(const Graph& graph) {
  for (const Value node : graph.nodes()) {
    SLUICE_ASSERT(node->graph == &graph && graph.nodes()[node->id] == node);
    try {
      verify(*node);
    } catch (const InputError& error) {
      fail<InternalError>("invalid node %{}: {}", node->id, error.what());
    }
  }
  for (const Output& output : graph.outputs()) SLUICE_ASSERT(output.value->graph == &graph);
}

}  // namespace sluice::graph
