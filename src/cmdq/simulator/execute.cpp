#include "cmdq/simulator/execute.h"

#include "cmdq/format/runs.h"
#include "support/error.h"

namespace sluice::cmdq {
namespace {

void gather_rows(const Transfer& transfer, Memory& memory) {
  const Operand table = with_strides(transfer.dram, transfer.shape);
  const Operand rows = with_strides(transfer.spm, transfer.shape);
  const Operand index = with_strides(transfer.index, {transfer.shape[0]});
  Dims one_row = transfer.shape;
  one_row.set(0, 1);
  for (int64_t i = 0; i < transfer.shape[0]; ++i) {
    const int64_t given = load_integer(memory.of(index) + index.offset, Type::kInt32,
                                       index.skip + i * index.strides[0]);
    const int64_t row = given < 0 ? given + transfer.table_rows : given;
    if (row < 0 || row >= transfer.table_rows)
      fail("index {} is outside a table of {} rows", given, transfer.table_rows);
    memory.copy(table.advanced(row * table.strides[0]), rows.advanced(i * rows.strides[0]),
                one_row);
  }
}

void execute_transfer(const Transfer& transfer, bool stores, Memory& memory) {
  if (transfer.index) return gather_rows(transfer, memory);
  stores ? memory.copy(transfer.spm, transfer.dram, transfer.shape)
         : memory.copy(transfer.dram, transfer.spm, transfer.shape);
}

// One element that repeats over any shape.
class Filler {
 public:
  Filler(float value, const Operand& like) : element_(like) {
    element_.offset = element_.skip = 0;
    element_.strides = {};
    write_reals(bytes_.data(), element_, {1}, &value);
  }

  void fill(const Operand& view, const Dims& shape, Memory& memory) const {
    Operand repeated = element_;
    for (int axis = 0; axis < shape.size(); ++axis) repeated.strides.push_back(0);
    copy_elements(bytes_.data(), repeated, memory.of(view), view, shape);
  }

 private:
  Operand element_;
  std::array<std::byte, 4> bytes_{};
};

void im2col(const Move& move, Memory& memory) {
  const Window& window = move.window;
  const int64_t height = move.shape[0], width = move.shape[1], channels = move.shape[2];
  const Dims from = strides_of(move.in, {window.in_h, window.in_w, channels});
  const Dims to = strides_of(move.out, {height, width, window.kernel_h, window.kernel_w, channels});
  Operand source = move.in, target = move.out;
  source.strides = {width > 1 ? from[1] * window.stride_w : 0, from[2]};
  target.strides = {to[1], to[4]};
  const Filler padding(move.value, move.out);

  // One tap of a row of outputs is a strided copy, with padding on either side.
  for (int64_t y = 0; y < height; ++y) {
    for (int64_t i = 0; i < window.kernel_h; ++i) {
      for (int64_t j = 0; j < window.kernel_w; ++j) {
        const auto is_inside = [&](int64_t x) {
          return window.holds(window.row(y, i), window.column(x, j));
        };
        int64_t begin = 0, end = width;
        while (begin < end && !is_inside(begin)) ++begin;
        while (begin < end && !is_inside(end - 1)) --end;
        const Operand taps = target.advanced(y * to[0] + i * to[2] + j * to[3]);
        padding.fill(taps, {begin, channels}, memory);
        padding.fill(taps.advanced(end * to[1]), {width - end, channels}, memory);
        if (begin == end) continue;
        memory.copy(source.advanced(window.row(y, i) * from[0] + window.column(begin, j) * from[1]),
                    taps.advanced(begin * to[1]), {end - begin, channels});
      }
    }
  }
}

void execute_move(const Move& move, Opcode opcode, Memory& memory) {
  if (opcode == Opcode::kIm2col) return im2col(move, memory);
  if (opcode == Opcode::kFill)
    return Filler(move.value, move.out).fill(move.out, move.shape, memory);
  memory.copy(move.in, move.out, move.shape);
}

}  // namespace

void execute(const Entry& entry, Memory& memory) {
  const Opcode opcode = entry.opcode;
  switch (info(opcode).form) {
    case Form::kControl: return;
    case Form::kTransfer:
      return execute_transfer(entry.as<Transfer>(), opcode == Opcode::kStore, memory);
    case Form::kCache:
      return execute_transfer(as_transfer(entry), opcode == Opcode::kKvStore, memory);
    case Form::kMove: return execute_move(entry.as<Move>(), opcode, memory);
    case Form::kProduct: return execute_product(entry.as<Product>(), opcode, memory);
    case Form::kHost: return execute_host_call(entry.as<HostCall>(), memory);
    default: return execute_vector(entry.as<Vector>(), opcode, memory);
  }
}

}  // namespace sluice::cmdq
