#pragma once

#include <functional>
#include <vector>

#include "cmdq/format/entry.h"

// Which memory an entry reads and writes. The checker, the executor and the scheduler share this.
namespace sluice::cmdq {

struct Access {
  const char* name;  // The operand's, as in the JSON form: "ifm", "out"...
  Operand operand;   // With its strides spelled out.
  Dims shape;
  bool writes = false;

  // One past the last byte.
  int64_t end() const;
};

// Calls visit(begin, end) on byte ranges that together are what the access touches.
void for_each_byte_range(const Access& access, const std::function<void(int64_t, int64_t)>& visit);

struct VectorShapes {
  Dims in, in2, in3, out, state;
};
VectorShapes shapes_of(const Vector& vector, Opcode opcode);

// An entry that follows the position counts with all that it touches at any position up to
// `max_position`, and a gather with its whole table.
std::vector<Access> accesses_of(const Entry& entry, int64_t max_position = 0);

}  // namespace sluice::cmdq
