#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "loop/program.h"
#include "loop/target.h"

namespace sluice::loop {

// Fused loops: one launch. Variable i runs over outer[i], and variable kFirstInnerVar + i over
// inner[i], which is what kReduce and kScan fold. A store runs in the inner loops only if its index
// depends on them.
struct Kernel {
  Shape outer;
  Shape inner;
  // Whether memory runs along the outer loops, so that neighbouring rows are reduced side by side.
  bool by_column = false;
  std::vector<Store> stores;
  std::vector<const ComputedBuffer*> nodes;

  // Every expression, after its inputs.
  std::vector<Expr> expressions() const;
  // The memory that it touches, each once, in the order of first use.
  std::vector<const Buffer*> storages() const;
  // Each variable gives way to its replacement.
  void substitute(std::unordered_map<int, Index> replacements);
  // How many times the inner loops must run, one after another.
  int passes() const;
  bool is_scan() const { return nodes[0]->kind == ComputedBuffer::Kind::kScan; }
  bool is_attention() const { return nodes[0]->kind == ComputedBuffer::Kind::kAttention; }
  // The first of its nodes that is one, or null.
  const ComputedBuffer* contraction() const;
};

using Step = std::variant<Kernel, const ExternCall*>;

// Why a node is not in the kernel of one that it reads.
struct Refusal {
  const Buffer* producer;
  const Buffer* consumer;
  std::string reason;
};

struct Schedule {
  std::shared_ptr<Program> program;
  std::vector<Step> steps;
  std::vector<Refusal> refusals;
  graph::Graph signature;  // The graph's symbols and inputs.
};

struct ScheduleOptions {
  Target target;
  bool fuse = true;
  bool split_reductions = true;
};

// Drops dead operations, fuses the rest into kernels and orders them.
Schedule make_schedule(std::shared_ptr<Program> program, const ScheduleOptions& options);

// The work of one launch, for given symbols.
struct Work {
  int64_t flops = 0;
  int64_t bytes = 0;
};
struct SymbolicWork {
  Size flops, bytes;
  Work evaluate(std::span<const int64_t> symbols) const {
    return {flops.evaluate(symbols), bytes.evaluate(symbols)};
  }
};
SymbolicWork work_of(const Kernel& kernel);
inline Work work_of(const Kernel& kernel, std::span<const int64_t> symbols) {
  return work_of(kernel).evaluate(symbols);
}
// Whether every index and loop counter is safely inside an int32.
bool fits_32_bits(const Kernel& kernel, std::span<const int64_t> symbols);

}  // namespace sluice::loop
