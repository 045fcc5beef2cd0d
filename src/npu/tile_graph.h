#pragma once

#include <deque>
#include <vector>

#include "cmdq/format/entry.h"
#include "npu/ir.h"

namespace sluice::npu {

using BufferId = int32_t;

// A piece of SPM that has no address yet.
struct Buffer {
  cmdq::Type type;
  int64_t elements;
  TensorId tensor;  // What it holds a part of, if anything.

  int64_t bytes() const { return cmdq::bytes_of(type, elements); }
};

// Every command of a model, in an order that computes it, for an SPM without limits. The `bank` of
// an SPM operand is a BufferId and its offset counts from that buffer. `deps` are the graph's
// edges.
struct TileGraph {
  std::deque<cmdq::Entry> tiles;
  std::vector<Buffer> buffers;
  std::vector<int64_t> addresses;  // By tensor: where it lies in DRAM, or -1.
  int64_t dram_bytes = 0;
};

// Calls `visit(operand, writes)` for each SPM operand that a (const) entry has.
template <class Entry, class Visit>
void for_each_spm_operand(Entry& entry, Visit visit) {
  const auto each = [&](bool writes, auto&... operands) {
    ((operands ? visit(operands, writes) : void()), ...);
  };
  if (auto* transfer = std::get_if<cmdq::Transfer>(&entry.command)) {
    each(false, transfer->index);
    each(entry.opcode != cmdq::Opcode::kStore, transfer->spm);
  } else if (auto* cache = std::get_if<cmdq::CacheTransfer>(&entry.command)) {
    each(entry.opcode == cmdq::Opcode::kKvLoad, cache->spm);
  } else if (auto* te = std::get_if<cmdq::Product>(&entry.command)) {
    each(false, te->ifm, te->wgt, te->partial, te->bias, te->scales, te->zero_points,
         te->row_scales);
    each(true, te->ofm);
  } else if (auto* ve = std::get_if<cmdq::Vector>(&entry.command)) {
    each(false, ve->in, ve->in2, ve->in3, ve->scales);
    each(true, ve->out, ve->state);
  } else if (auto* move = std::get_if<cmdq::Move>(&entry.command)) {
    each(false, move->in);
    each(true, move->out);
  }
}

}  // namespace sluice::npu
