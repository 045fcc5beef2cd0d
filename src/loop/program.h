#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "graph/graph.h"
#include "loop/expr.h"
#include "loop/library_offer.h"

// The loop IR: buffers, and the loops and calls that fill them. Each buffer is written once.
namespace sluice::loop {

// Axes from the one with the largest stride to the one with the smallest.
using AxisOrder = std::vector<int>;

struct FixedLayout {
  DType dtype = DType::kFloat32;
  Shape sizes;
  Shape strides;  // In elements.
  Size offset = 0;

  static FixedLayout dense(DType dtype, Shape sizes, const AxisOrder& order);
  // Whether `other` would put every element where `strides` does.
  bool has_strides(const Shape& other) const;
  Index address(const Indices& indices) const { return dot(indices, strides) + offset; }
};

struct Buffer {
  int id = 0;
  FixedLayout layout;
  // If set, this is a later state of that buffer, in the same memory.
  const Buffer* overwrites = nullptr;
  // The first buffer in that memory.
  const Buffer* storage = this;
  bool aligned = true;             // Whether kernels may take it to start as the device likes.
  std::optional<Tensor> constant;  // Its elements, if they are known.
  std::string_view origin;         // The graph op that it came from.
  std::set<std::string> indexing_nodes;  // Names of the gathers and scatters that may be inside it.

  Buffer() = default;
  Buffer(const Buffer&) = delete;
  virtual ~Buffer() = default;
  std::string name() const { return "buf" + std::to_string(id); }
};

// An input of the graph, or a constant.
struct InputBuffer : Buffer {};

// Some or all of a buffer, seen as a tensor.
struct BufferView {
  const Buffer* buffer = nullptr;
  FixedLayout layout;
};

struct Store {
  const Buffer* buffer = nullptr;
  Index index;
  Expr value = nullptr;
  Expr guard = nullptr;       // If set, nothing is stored where it is false.
  bool may_collide = false;   // Whether several iterations may have one index.
  std::optional<Op> combine;  // If set, the value is joined to the element and doesn't replace it.

  // The value, the guard and the indirect values in the index.
  std::vector<Expr> inputs() const;
};

// A buffer that one loop nest fills. Variable i of `store` runs over ranges[i].
struct ComputedBuffer : Buffer {
  // contraction.h and attention.h give the ranges of the last two.
  enum class Kind : uint8_t { kPointwise, kReduction, kScan, kScatter, kContraction, kAttention };

  Kind kind = Kind::kPointwise;
  Shape ranges;
  AxisOrder order;  // Of the loops, as memory would have them.
  Store store;
  // kReduction and kScan: the stored value is folded with `fold` along these axes.
  std::vector<int> folded_axes;
  Op fold = Op::kAdd;
};

// A graph node that a library or the host runs.
struct ExternCall {
  Op op;
  graph::Attributes attributes;
  Epilogue epilogue;
  std::vector<BufferView> operands;
  std::vector<const Buffer*> results;  // Null for one that nothing uses.

  // Such as "matmul+relu" or "aten.sort.default".
  std::string name() const;
  bool is_fallback() const;
};

using Operation = std::variant<const ComputedBuffer*, const ExternCall*>;

struct Program {
  ExprPool pool;
  graph::Ints hints;  // A typical value for each symbol.
  std::vector<const InputBuffer*> inputs;
  std::vector<Operation> operations;  // In an order in which they can run.
  std::vector<BufferView> outputs;    // Each is all of a buffer that no other output or input is.
  std::vector<const Buffer*> updated_inputs;     // Their last states.
  std::vector<std::shared_ptr<Buffer>> buffers;  // By id.
  std::deque<ExternCall> calls;

  template <class T = Buffer>
  T& add_buffer(FixedLayout layout, const Buffer* overwrites = nullptr) {
    const auto buffer = std::make_shared<T>();
    buffer->id = static_cast<int>(buffers.size());
    buffer->layout = std::move(layout);
    buffer->overwrites = overwrites;
    if (overwrites) buffer->storage = overwrites->storage;
    buffers.push_back(buffer);
    return *buffer;
  }

  int64_t hint(const Size& size) const { return size.evaluate(hints); }
  // By these strides. Axes that don't move through memory keep their places.
  AxisOrder order_of(const Shape& sizes, const Shape& strides) const;
  // As the load that reads the most elements would have the axes of `sizes`.
  AxisOrder order_of(const Shape& sizes, Expr value) const;
};

AxisOrder row_major_order(size_t rank);
Shape permuted(const Shape& sizes, const AxisOrder& order);

// Each buffer once. That includes the one that an operation overwrites.
std::vector<const Buffer*> reads_of(const Operation& operation);
std::vector<const Buffer*> writes_of(const Operation& operation);

}  // namespace sluice::loop
