#pragma once

#include <functional>
#include <span>
#include <vector>

#include "graph/graph.h"
#include "loop/library_offer.h"
#include "runtime/memory.h"

namespace sluice::loop {
struct ExternCall;
}

namespace sluice::runtime {

// A graph node that is not compiled to loops, with every size known.
//
// MatMul: each matrix has a unit stride along one of its last two axes and does not overlap itself;
//   batch strides may be anything, zero included. The bias is dense and the result row-major.
// Conv, ConvTranspose: x and the result are both row-major or both channels-last. The weight is
//   dense: as x is, or row-major if it is a constant or the library reads_row_major_weights().
// Attention: the last axis of q, k and v has a unit stride. The result's axes are ordered as q's.
struct Call {
  graph::Op op;
  graph::Attributes attributes;
  loop::Epilogue epilogue;
  std::vector<TensorSpec> operands;
  std::vector<bool> is_constant;  // By operand: its address and elements are the same in each run.
  std::vector<TensorSpec> results;
  std::vector<bool> is_used;  // By result of a Call node. An unused one is left alone.
  Ints sizes;                 // The values of Callee::sizes.
  double slice_seconds = 0;  // Unless zero, no kernel should take much longer, and bits may change.
};

// Does a call, or enqueues it on `stream`. Several threads may run one routine at once.
using Routine =
    std::function<void(std::span<const Memory> operands, std::span<Memory> results, Stream stream)>;

// Runs the nodes that are better left to vendor code, and Call nodes if it is a framework's.
class Library : public loop::LibraryOffer {
 public:
  // If so, routines fill in `results` with memory of their own. Else they store into it.
  virtual bool allocates_results(const loop::ExternCall& /*call*/) const { return false; }
  // Whether a routine that has run once may then be captured into a CUDA graph.
  virtual bool is_capturable(const Call& /*call*/) const { return true; }

  // Called once for each set of sizes. Never for a library op whose result is empty.
  virtual Routine prepare(const Call& call) = 0;
};

}  // namespace sluice::runtime
