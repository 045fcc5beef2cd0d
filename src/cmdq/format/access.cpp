#include "cmdq/format/access.h"

#include "cmdq/format/runs.h"

namespace sluice::cmdq {
namespace {

class AccessList {
 public:
  AccessList(const Entry& entry, int64_t max_position)
      : entry_(entry), max_position_(max_position) {
    accesses_.reserve(4);
  }

  std::vector<Access> take() { return std::move(accesses_); }

  void operator()(const Control&) {}

  void operator()(const Transfer& transfer) {
    const bool stores = entry_.opcode == Opcode::kStore;
    add("spm", transfer.spm, transfer.shape, !stores);
    add("index", transfer.index, {transfer.shape[0]});
    add("dram", transfer.dram, transfer.shape, stores);
    if (transfer.index) accesses_.back().shape.set(0, transfer.table_rows);
  }

  void operator()(const CacheTransfer& cache) {
    const bool stores = entry_.opcode == Opcode::kKvStore;
    Transfer transfer = as_transfer(entry_);
    add("spm", transfer.spm, transfer.shape, !stores);
    if (cache.at_position) {
      const int64_t room = std::max(cache.t_max - cache.t_start, 0);
      transfer.shape.set(0, std::min(cache.t_len + max_position_, room));
    }
    add("dram", transfer.dram, transfer.shape, stores);
  }

  void operator()(const Product& product) {
    Operand wgt = product.wgt;
    wgt.strides = weight_strides(product, entry_.opcode);
    add("ifm", product.ifm, {product.m, product.k});
    add("wgt", wgt, {product.k, product.n});
    add("partial", product.partial, {product.m, product.n});
    add("bias", product.bias, {product.n});
    add("scales", product.scales, {product.groups(), product.n});
    add("zero_points", product.zero_points, {product.groups(), product.n});
    add("row_scales", product.row_scales, {product.m});
    add("ofm", product.ofm, {product.m, product.n}, true);
  }

  void operator()(const Vector& vector) {
    const VectorShapes shapes = shapes_of(vector, entry_.opcode);
    add("in", vector.in, shapes.in);
    add("in2", vector.in2, shapes.in2);
    add("in3", vector.in3, shapes.in3);
    add("scales", vector.scales, {vector.shape.back()});
    add("state", vector.state, shapes.state, true);
    add("out", vector.out, shapes.out, true);
  }

  void operator()(const Move& move) {
    if (entry_.opcode != Opcode::kIm2col) {
      add("in", move.in, move.shape);
      add("out", move.out, move.shape, true);
      return;
    }
    const Window& window = move.window;
    const Dims& shape = move.shape;
    add("in", move.in, {window.in_h, window.in_w, shape[2]});
    add("out", move.out, {shape[0], shape[1], window.kernel_h, window.kernel_w, shape[2]}, true);
  }

  void operator()(const HostCall& call) {
    for (const Port& port : call.inputs) add("dram", port.data, layout_of(port));
    for (const Port& port : call.outputs) add("dram", port.data, layout_of(port), true);
  }

 private:
  void add(const char* name, const Operand& operand, const Dims& shape, bool writes = false) {
    if (!operand) return;
    accesses_.push_back({name, with_strides(operand, shape), shape, writes});
  }

  const Entry& entry_;
  int64_t max_position_;
  std::vector<Access> accesses_;
};

}  // namespace

int64_t Access::end() const {
  // Saturates, so that no size in a file can wrap around into range.
  constexpr int64_t kFar = int64_t{1} << 52;
  int64_t last = operand.skip;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return operand.offset;
    last = std::min(kFar, last + (shape[axis] - 1) * operand.strides[axis]);
  }
  return operand.offset + bytes_of(operand.type, last + 1);
}

void for_each_byte_range(const Access& access, const std::function<void(int64_t, int64_t)>& visit) {
  // The order of the axes doesn't matter here, and that of memory gives the longest runs.
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < access.shape.size(); ++axis) {
    if (access.shape[axis] == 0) return;
    if (access.operand.strides[axis] > 0)
      axes.emplace_back(access.operand.strides[axis], access.shape[axis]);
  }
  std::ranges::sort(axes, std::greater());
  Operand view = access.operand;
  view.strides = {};
  Dims shape;
  for (const auto& [stride, size] : axes) {
    view.strides.push_back(stride);
    shape.push_back(size);
  }
  const Runs runs(shape, view);
  runs.for_each([&](int64_t index, int64_t) {
    visit(view.offset + index * bits_of(view.type) / 8,
          view.offset + bytes_of(view.type, index + runs.length()));
  });
}

VectorShapes shapes_of(const Vector& vector, Opcode opcode) {
  const Dims& shape = vector.shape;
  VectorShapes shapes{shape, shape, shape, shape, shape};
  shapes.state.set(shape.size() - 1, 3);
  const Form form = info(opcode).form;
  if (form == Form::kNorm) {
    shapes.in2 = shapes.in3 = {shape.back()};
  } else if (form == Form::kReduce) {
    shapes.out = {};
    for (int axis = 0; axis + 1 < shape.size(); ++axis) shapes.out.push_back(shape[axis]);
  } else if (form == Form::kWindow) {
    shapes.in = {vector.window.in_h, vector.window.in_w, shape.back()};
    shapes.in2 = {vector.window.kernel_h, vector.window.kernel_w, shape.back()};
    shapes.in3 = {shape.back()};
  }
  return shapes;
}

std::vector<Access> accesses_of(const Entry& entry, int64_t max_position) {
  AccessList list(entry, max_position);
  std::visit(list, entry.command);
  return list.take();
}

}  // namespace sluice::cmdq
