#include "share/slicing/matmul.h"

namespace sluice::share {
namespace {

void shift(Operand& operand, int64_t bytes) {
  if (operand.data) operand.data = static_cast<const std::byte*>(operand.data) + bytes;
}

}  // namespace

int64_t Matmul::extent(Axis axis) const {
  return axis == Axis::kRows ? m : axis == Axis::kColumns ? n : batch;
}

Matmul Matmul::part(Axis axis, int64_t first, int64_t count) const {
  Matmul part = *this;
  switch (axis) {
    case Axis::kRows:
      part.m = count;
      for (Operand* moved : {&part.a, &part.c, &part.d}) shift(*moved, first * moved->row_step);
      break;
    case Axis::kColumns:
      part.n = count;
      for (Operand* moved : {&part.b, &part.c, &part.d}) shift(*moved, first * moved->column_step);
      break;
    case Axis::kBatch:
      part.batch = count;
      for (Operand* moved : {&part.a, &part.b, &part.c, &part.d}) {
        shift(*moved, first * moved->batch_step);
      }
      break;
  }
  return part;
}

Cost Matmul::cost() const {
  const double rows = m, columns = n, depth = k, matrices = batch;
  const double bytes = rows * depth * a.element_size + depth * columns * b.element_size +
                       rows * columns * d.element_size;
  return {.flops = 2 * rows * columns * depth * matrices, .bytes = bytes * matrices};
}

}  // namespace sluice::share
