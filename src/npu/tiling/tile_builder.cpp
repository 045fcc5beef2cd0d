#include "npu/tiling/tile_builder.h"

#include <algorithm>
#include <numeric>

#include "npu/spm_allocator.h"
#include "support/error.h"

namespace sluice::npu {
namespace {

using cmdq::Opcode;
using cmdq::Operand;

constexpr int64_t kMostOperands = 8;
constexpr size_t kMostTiles = 4'000'000;
constexpr BufferId kNotLoaded = -1;

View join(View outer, const View& inner) {
  outer.offset += inner.offset;
  outer.shape.insert(outer.shape.end(), inner.shape.begin(), inner.shape.end());
  outer.strides.insert(outer.strides.end(), inner.strides.begin(), inner.strides.end());
  return outer;
}

// Drops axes of size 1 from two views of one shape, and merges those that are adjacent in both.
void coalesce_together(View& a, View& b) {
  for (int axis = a.rank() - 1; axis >= 0 && a.rank() > 1; --axis) {
    const auto continues = [&](const View& view) {
      return view.strides[axis] == view.strides[axis + 1] * view.shape[axis + 1];
    };
    if (a.shape[axis] > 1) {
      if (axis + 1 == a.rank() || !continues(a) || !continues(b)) continue;
      a.shape[axis + 1] = b.shape[axis + 1] = a.shape[axis] * a.shape[axis + 1];
    }
    a = a.at(axis, 0);
    b = b.at(axis, 0);
  }
}

// If `strides` reach further than `room` over `shape`: the widest axis, and how much of it fits.
std::optional<std::pair<int, int64_t>> overshoot(const Ints& shape, const Ints& strides,
                                                 int64_t room) {
  int64_t reach = 0;
  int widest = -1;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    reach += (shape[axis] - 1) * strides[axis];
    if (shape[axis] > 1 && (widest < 0 || strides[axis] > strides[widest])) widest = axis;
  }
  if (reach < room) return std::nullopt;
  const int64_t excess = ceil_div(reach - room + 1, strides[widest]);
  return std::pair(widest, std::max<int64_t>(1, shape[widest] - excess));
}

// The rectangle as one strided box of two axes, if it is one.
std::optional<View> as_box(const Matrix& matrix, Rect rect) {
  const std::vector<View> rows = matrix.rows.boxes(rect.rows), cols = matrix.cols.boxes(rect.cols);
  if (rows.size() > 1 || cols.size() > 1 || rows[0].rank() + cols[0].rank() > 2) return {};
  return join(rows[0], cols[0]);
}

std::vector<TensorId> constants_of(const Ir& ir, const Layer& layer) {
  std::vector<TensorId> ids;
  if (layer.kind != Layer::Kind::kGemm && layer.kind != Layer::Kind::kConv) return ids;
  for (const Ref& input : layer.inputs) ids.push_back(input.tensor);
  ids.insert(ids.end(), {layer.scales, layer.zero_points});
  std::erase_if(ids, [&](TensorId id) { return id == kNoTensor || !ir.tensors[id].is_constant(); });
  return ids;
}

cmdq::Role role_of(const IrTensor& tensor) {
  return tensor.is_constant() ? cmdq::Role::kWeight : cmdq::Role::kActivation;
}

}  // namespace

Matrix::Matrix(const Ref& ref, int column_axes)
    : tensor(ref.tensor),
      rows(ref.view.axes(0, ref.view.rank() - column_axes).coalesced()),
      cols(ref.view.axes(ref.view.rank() - column_axes, ref.view.rank()).coalesced()) {
  cols.offset = 0;
}

Operand viewed(const Operand& operand, const View& view) {
  Operand result = operand.advanced(view.offset);
  result.strides = cmdq::Dims(view.strides);
  return result;
}

Operand transposed(Operand matrix) {
  matrix.strides = {matrix.strides[1], matrix.strides[0]};
  return matrix;
}

Format format_of(const Operand& operand) {
  return {operand.type, operand.scale, operand.zero_point};
}

TileBuilder::TileBuilder(const Ir& ir, const CostModel& costs, const Strategy& strategy,
                         std::vector<bool> through_dram, int64_t dram_base)
    : ir_(ir),
      costs_(costs),
      strategy_(strategy),
      through_dram_(std::move(through_dram)),
      resident_(ir.tensors.size()) {
  const auto& spm = hardware().spm;
  const int64_t share = spm.bank_size_bytes / ceil_div(kMostOperands, spm.num_banks);
  buffer_limit_ = share - share % buffer_alignment(hardware());

  graph_.dram_bytes = dram_base;
  for (size_t id = 0; id < ir.tensors.size(); ++id) {
    const IrTensor& tensor = ir.tensors[id];
    graph_.addresses.push_back(tensor.address);
    if (tensor.is_constant() || !(through_dram_[id] || tensor.is_output)) continue;
    graph_.addresses[id] = round_up(graph_.dram_bytes, dram_alignment(hardware()));
    graph_.dram_bytes = graph_.addresses[id] + tensor.bytes();
  }
  if (!strategy.layer_by_layer) find_recurring_constants();
}

void TileBuilder::find_recurring_constants() {
  std::map<int64_t, int> first_layers;
  for (int index = 0; index < std::ssize(ir_.layers); ++index) {
    for (const TensorId id : constants_of(ir_, ir_.layers[index])) {
      if (first_layers.try_emplace(tensor(id).address, index).first->second < index)
        recurring_[tensor(id).address].last_layer = index;
    }
  }
}

void TileBuilder::stage(TensorId id) {
  constexpr int64_t kStripsInSpm = 64;
  const IrTensor& whole = tensor(id);
  const int64_t bytes = std::min(buffer_limit_, hardware().spm_bytes() / kStripsInSpm);
  const int64_t row_bytes = whole.format.bytes(whole.cols);
  if (row_bytes > buffer_limit_ || !staged_.insert(id).second) return;
  for (const Range rows : split({0, whole.rows}, std::max<int64_t>(1, bytes / row_bytes))) {
    const Rect strip{rows, {0, whole.cols}};
    resident_[id].in_order.push_back(strip);
    resident_[id].by_column_then_row[0][rows.begin] = {strip, kNotLoaded};
  }
}

void TileBuilder::end_staging() {
  for (const TensorId id : std::exchange(staged_, {})) resident_[id] = {};
}

void TileBuilder::begin_layer(int index) {
  for (const TensorId id : constants_of(ir_, layer())) {
    const auto done = recurring_.find(tensor(id).address);
    if (done == recurring_.end() || done->second.last_layer >= index) continue;
    recurring_bytes_ -= done->second.bytes;
    recurring_.erase(done);
  }
  layer_ = index;
  in_task_ = false;
  shared_.clear();
}

std::pair<TileGraph, std::vector<int>> TileBuilder::finish() && {
  return {std::move(graph_), std::move(task_starts_)};
}

std::vector<Rect> TileBuilder::tiles_of(const Matrix& matrix) const {
  const IrTensor& whole = tensor(matrix.tensor);
  const bool is_whole = matrix.rows.numel() == whole.rows && matrix.cols.numel() == whole.cols &&
                        join(matrix.rows, matrix.cols).is_dense();
  return is_whole ? resident_[matrix.tensor].in_order : std::vector<Rect>{};
}

Operand TileBuilder::allocate(Format format, const Ints& shape, TensorId holds) {
  graph_.buffers.push_back({format.type, product(shape), holds});
  return {.bank = static_cast<BufferId>(graph_.buffers.size()) - 1,
          .type = format.type,
          .strides = cmdq::Dims(View::dense(shape).strides),
          .scale = format.scale,
          .zero_point = format.zero_point};
}

Operand TileBuilder::allocate_output(const Ints& shape) {
  return allocate(output().format, shape, layer().output);
}

cmdq::Entry& TileBuilder::emit(Opcode opcode, cmdq::Command command) {
  if (graph_.tiles.size() == kMostTiles) {
    fail("layer '{}' takes the queue past {} entries: {} bytes of SPM are too few for this model",
         layer().name, kMostTiles, hardware().spm_bytes());
  }
  if (!std::exchange(in_task_, true)) task_starts_.push_back(static_cast<int>(graph_.tiles.size()));
  return graph_.tiles.emplace_back(
      cmdq::Entry{.opcode = opcode, .layer = layer_, .command = std::move(command)});
}

Operand TileBuilder::operand(TensorId id, int32_t bank) const {
  const Format& format = tensor(id).format;
  return {.bank = bank,
          .offset = bank == cmdq::kDram ? graph_.addresses[id] : 0,
          .type = format.type,
          .scale = format.scale,
          .zero_point = format.zero_point};
}

Operand TileBuilder::dram_operand(TensorId id, const View& view) const {
  return viewed(operand(id, cmdq::kDram), view);
}

TileBuilder::Overlap TileBuilder::overlap(TensorId id, const View& box) {
  const int64_t cols = tensor(id).cols, row = box.offset / cols, col = box.offset % cols;
  auto& strip = std::prev(resident_[id].by_column_then_row.upper_bound(col))->second;
  auto& [rect, buffer] = std::prev(strip.upper_bound(row))->second;
  if (buffer == kNotLoaded) {
    const Operand loaded = allocate(tensor(id).format, {rect.numel()}, id);
    transfer(id, operand(id, cmdq::kDram), {rect.rows.begin * cols, {rect.numel()}, {1}}, loaded,
             View::dense({rect.numel()}));
    buffer = loaded.bank;
  }
  const int64_t width = rect.cols.size();

  Overlap result{buffer, box};
  result.view.offset = (row - rect.rows.begin) * width + col - rect.cols.begin;
  std::optional<std::pair<int, int64_t>> cut;
  if (width == cols) {  // The tile is one run of the tensor, so a box may wrap around its rows.
    cut = overshoot(box.shape, box.strides, rect.rows.end * cols - box.offset);
  } else {
    Ints down, across;
    for (int axis = 0; axis < box.rank(); ++axis) {
      down.push_back(box.strides[axis] / cols);
      across.push_back(box.strides[axis] % cols);
      result.view.strides[axis] = down[axis] * width + across[axis];
    }
    cut = overshoot(box.shape, across, rect.cols.end - col);
    if (!cut) cut = overshoot(box.shape, down, rect.rows.end - row);
  }
  if (cut) std::tie(result.axis, result.count) = *cut;
  return result;
}

void TileBuilder::transfer(TensorId id, const Operand& source, View from, const Operand& target,
                           View to) {
  coalesce_together(from, to);
  if (from.rank() > cmdq::Dims::kMaxRank) {
    for (int64_t i = 0; i < from.shape[0]; ++i) {
      transfer(id, source, from.at(0, i), target, to.at(0, i));
    }
    return;
  }
  const cmdq::Dims shape(from.shape);
  const Operand in = viewed(source, from), out = viewed(target, to);
  const cmdq::Role role = role_of(tensor(id));
  if (in.bank == cmdq::kDram) {
    emit(Opcode::kLoad, cmdq::Transfer{.role = role, .shape = shape, .dram = in, .spm = out});
  } else if (out.bank == cmdq::kDram) {
    emit(Opcode::kStore, cmdq::Transfer{.role = role, .shape = shape, .dram = out, .spm = in});
  } else {
    emit(Opcode::kCopy, cmdq::Move{.shape = shape, .in = in, .out = out});
  }
}

// DRAM charges for whole blocks, so a transposed box is loaded as it lies and then turned in SPM.
void TileBuilder::load_box(TensorId id, const View& from, const Operand& buffer, const View& to) {
  if (from.repeats() && is_small(id))  // DRAM would charge a block for each repetition.
    return transfer(id, fetch_shared(id, View::dense({tensor(id).numel()})), from, buffer, to);
  const Operand dram = operand(id, cmdq::kDram);
  const std::vector<int> order = from.storage_order();
  const View stored = from.permuted(order);
  if (from.coalesced().strides.back() <= 1 || stored.strides.back() != 1) {
    return transfer(id, dram, from, buffer, to);
  }
  const Operand staging = allocate(tensor(id).format, {from.numel()}, id);
  const View staged = View::dense(stored.shape);
  transfer(id, dram, stored, staging, staged);
  transfer(id, staging, staged.permuted(inverse_permutation(order)), buffer, to);
}

// An axis that runs on over the ends of rows would take a copy for each row, if tiles are narrower
// than rows. This copies its whole rows as two axes, and says whether there was such an axis.
bool TileBuilder::copy_wrapped_box(TensorId id, const View& from, const Operand& buffer,
                                   const View& to) {
  const int64_t cols = tensor(id).cols;
  for (int axis = 0; axis < from.rank(); ++axis) {
    const int64_t stride = from.strides[axis], size = from.shape[axis];
    if (stride == 0 || stride >= cols || cols % stride != 0 || size * stride < 3 * cols) continue;
    const int64_t per_row = cols / stride, head = (per_row - from.offset % cols / stride) % per_row;
    const Range rows{head, size - (size - head) % per_row};
    for (const Range part : {Range{0, head}, rows, Range{rows.end, size}}) {
      if (part.size() == 0) continue;
      Ints shape = from.sliced(axis, part).shape;
      if (part.size() >= per_row) {
        shape[axis] /= per_row;
        shape.insert(shape.begin() + axis + 1, per_row);
      }
      copy_box(id, *from.sliced(axis, part).reshaped(shape), buffer,
               *to.sliced(axis, part).reshaped(shape));
    }
    return true;
  }
  return false;
}

void TileBuilder::copy_box(TensorId id, View from, const Operand& buffer, View to) {
  if (in_dram(id)) return load_box(id, from, buffer, to);
  if (resident_[id].by_column_then_row.size() > 1 && copy_wrapped_box(id, from, buffer, to)) return;
  for (;;) {
    const Overlap part = overlap(id, from);
    if (part.axis < 0) return transfer(id, operand(id, part.buffer), part.view, buffer, to);
    const Range head{0, part.count}, tail{part.count, from.shape[part.axis]};
    copy_box(id, from.sliced(part.axis, head), buffer, to.sliced(part.axis, head));
    from = from.sliced(part.axis, tail);
    to = to.sliced(part.axis, tail);
  }
}

void TileBuilder::copy(const Matrix& matrix, Rect rect, const Operand& into) {
  const std::vector<View> col_boxes = matrix.cols.boxes(rect.cols);
  const int64_t width = into.strides[0];
  int64_t row = 0;
  for (const View& rows : matrix.rows.boxes(rect.rows)) {
    int64_t col = 0;
    for (const View& cols : col_boxes) {
      const View from = join(rows, cols);
      const View to{row * width + col, {rows.numel(), cols.numel()}, {width, 1}};
      copy_box(matrix.tensor, from, into, *to.reshaped(from.shape));
      col += cols.numel();
    }
    row += rows.numel();
  }
}

Operand TileBuilder::fetch(TensorId id, const View& box, Repeats repeats) {
  const auto recurs = recurring_.find(tensor(id).address);
  if (recurs == recurring_.end()) return fetch_anew(id, box, repeats);
  auto& [last_layer, held, parts] = recurs->second;
  if (const auto found = parts.find({box, repeats}); found != parts.end()) return found->second;
  const Operand part = fetch_anew(id, box, repeats);
  const int64_t bytes = graph_.buffers[part.bank].bytes();
  if (last_layer > layer_ && recurring_bytes_ + bytes <= hardware().spm_bytes() * 3 / 4) {
    recurring_bytes_ += bytes;
    held += bytes;
    parts[{box, repeats}] = part;
  }
  return part;
}

Operand TileBuilder::fetch_anew(TensorId id, const View& box, Repeats repeats) {
  View distinct = box;
  if (distinct.shape.back() == 1) distinct.strides.back() = 1;
  const bool spreads = distinct.strides.back() == 0 && repeats == Repeats::kNo;
  if (!in_dram(id) && distinct.strides.back() <= 1 && !spreads) {
    const Overlap part = overlap(id, distinct);
    if (part.axis < 0) {
      View view = part.view;
      view.strides.back() = distinct.strides.back();
      return viewed(operand(id, part.buffer), view);
    }
  }
  for (int axis = 0; axis < box.rank() - spreads; ++axis) {
    if (distinct.strides[axis] == 0) distinct.shape[axis] = 1;
  }
  const Operand buffer = allocate(tensor(id).format, distinct.shape, id);
  View view = View::dense(distinct.shape);
  copy_box(id, distinct, buffer, view);
  for (int axis = 0; axis < box.rank(); ++axis) {
    if (distinct.shape[axis] != box.shape[axis]) view.strides[axis] = 0;
  }
  return viewed(buffer, view);
}

Operand TileBuilder::fetch(const Matrix& matrix, Rect rect, Repeats repeats) {
  if (const std::optional<View> box = as_box(matrix, rect)) {
    return fetch(matrix.tensor, *box, repeats);
  }
  const bool repeats_in_rows = repeats == Repeats::kAllowed && matrix.cols.strides == Ints{0};
  if (repeats_in_rows) rect.cols = {0, 1};
  Operand buffer =
      allocate(tensor(matrix.tensor).format, {rect.rows.size(), rect.cols.size()}, matrix.tensor);
  copy(matrix, rect, buffer);
  if (repeats_in_rows) buffer.strides.set(1, 0);
  return buffer;
}

Operand TileBuilder::fetch_shared(TensorId id, const View& box) {
  const auto once = [&](const View& wanted) {
    const auto [place, is_new] = shared_.try_emplace({id, wanted});
    if (is_new) place->second = fetch(id, wanted);
    return place->second;
  };
  // One load of a whole small tensor beats one for each tile.
  const bool in_rows = box.strides.back() <= 1 || box.shape.back() == 1;
  if (!in_dram(id) || !in_rows || !is_small(id)) return once(box);
  View view = box;
  if (view.shape.back() == 1) view.strides.back() = 1;
  return viewed(once(View::dense({tensor(id).numel()})), view);
}

Operand TileBuilder::fetch_shared(const Matrix& matrix, Rect rect) {
  std::optional<View> box = as_box(matrix, rect);
  if (!box) return fetch(matrix, rect);
  if (box->strides[0] == 0) box->shape[0] = 1;  // So that tiles of any height share it.
  Operand shared = fetch_shared(matrix.tensor, *box);
  if (box->strides[0] == 0) shared.strides.set(0, 0);
  return shared;
}

void TileBuilder::commit(Rect rect, const Operand& buffer) {
  const TensorId id = layer().output;
  if (graph_.addresses[id] >= 0) {
    const View to =
        View::dense({output().rows, output().cols}).sliced(0, rect.rows).sliced(1, rect.cols);
    transfer(id, buffer, View::dense(to.shape), operand(id, cmdq::kDram), to);
  }
  if (!through_dram_[id]) {
    resident_[id].in_order.push_back(rect);
    resident_[id].by_column_then_row[rect.cols.begin][rect.rows.begin] = {rect, buffer.bank};
  }
  in_task_ = false;
}

}  // namespace sluice::npu
