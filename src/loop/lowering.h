#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>

#include "loop/library_offer.h"
#include "loop/target.h"
#include "loop/tensor_box.h"

namespace sluice::loop {

class GraphLowering;

// Gives a node's value from its operands'.
using Lowering =
    std::function<TensorBox(GraphLowering&, const graph::Node&, std::span<const TensorBox>)>;

struct LoweringOptions {
  Target target;
  const LibraryOffer* library = nullptr;
  Lowering custom;  // For Custom nodes.
  // Whether convolutions may run channels-last when their inputs are not.
  bool channels_last = true;
};

// What a Scatter does to its first operand. Variable i runs over axis i of `values`.
struct Patch {
  TensorBox values;
  Indices place;
  std::optional<graph::Reducer> combine;
  // `place` with no bounds checks, if it is that of a strided view.
  std::optional<Indices> strided_place;
};

// The registry: the lowering of a primitive, or null for an op that has none.
const Lowering* find_lowering(Op op);
// Whether GraphLowering wants this composite whole, rather than its decomposition.
bool lowers_whole(const graph::Node& node, const LibraryOffer* library);

// Walks a graph with an environment from node to TensorBox, and decides which values to realize.
class GraphLowering {
 public:
  GraphLowering(const graph::Graph& graph, LoweringOptions options);

  // Call it once.
  std::shared_ptr<Program> run();

  // The node's first operand with the patch applied: in place, where that is safe.
  TensorBox write(const graph::Node& node, Patch patch);

  // Whether only attention's masks and weights need the node. Then it is never stored.
  bool is_score(const graph::Node& node) const { return is_score_[node.id]; }
  // How the node's users would have it lie, if they care.
  std::optional<Shape> wanted_strides(const graph::Node& node) const;

  const Target& target() const { return options_.target; }
  Program& program() { return *program_; }
  const std::shared_ptr<Program>& shared_program() const { return program_; }

 private:
  // What a node's users want of it, seen through any views.
  struct Demand {
    int uses = 0;
    bool in_memory = false;    // It is an output, or an operand of a call.
    bool repeated = false;     // Its elements are read several times each.
    bool windowed = false;     // That is because of an Unfold.
    bool by_few_rows = false;  // It is the left factor of such contractions, which are one use.
    bool tiled = false;        // It is a factor, of which each of many blocks loads a tile.
    std::optional<Shape> strides;
  };
  // A library node whose call waits for the last op of its epilogue.
  struct PendingCall {
    const graph::Node* head = nullptr;
    Epilogue epilogue;
    graph::Value residual;
  };

  void find_demands();
  bool is_tiled(const graph::Node& node, size_t operand) const;
  std::set<std::string> inlined_indexing(graph::Value value);
  void lower(const graph::Node& node);
  bool should_realize(const graph::Node& node) const;
  void add_outputs();

  // In calls.cpp.
  bool prefers_channels_last() const;
  bool must_be_channels_last(const graph::Node& node) const;
  void plan_epilogues();
  void declare_host_calls();
  TensorBox lower_library_call(const PendingCall& pending);
  BufferView as_matrices(TensorBox& x, bool fold_batch);
  Shape add_convolution_operands(const graph::Node& node, ExternCall& call);
  Shape add_attention_operands(const graph::Node& node, ExternCall& call);

  // In writes.cpp.
  void plan_writes();
  bool is_input(const Buffer& buffer) const;
  bool is_whole_temporary(const BufferView& view) const;
  // Whether the node may overwrite this operand. If so, what is yet to be read of it is saved.
  bool claim(const graph::Node& node, int operand, const BufferView& view);
  // A patch that only puts back a patched view of its target is the inner patch, moved.
  Patch narrowed(const graph::Node& node, Patch patch);
  void lower_host_call(const graph::Node& node);

  TensorBox& box(graph::Value value) { return environment_[value->id]; }

  const graph::Graph& graph_;
  LoweringOptions options_;
  std::shared_ptr<Program> program_ = std::make_shared<Program>();
  bool channels_last_ = false;
  // By node id.
  std::vector<TensorBox> environment_;
  std::vector<std::set<std::string>> indexing_nodes_;  // As in Buffer.
  std::vector<Demand> demands_;
  std::vector<bool> is_score_;
  std::vector<PendingCall> pending_calls_;
  std::vector<bool> absorbed_;  // Into a later node's pending call.
  std::vector<ExternCall*> host_calls_;
  std::vector<int> last_uses_;  // The id of the last node that loads the value.
  // The nodes, and their operands, by which an input becomes the output that overwrites it.
  std::set<std::pair<int, int>> input_writes_;
  // Scatters that made a copy, and of what, since memory was last overwritten.
  std::map<int, std::pair<TensorBox, Patch>> patched_copies_;
};

// A kernel that writes `values` into a buffer of `layout`.
ComputedBuffer& add_scatter(Program& program, const FixedLayout& layout, const Buffer* overwrites,
                            const TensorBox& values, const Index& address);
bool is_library_op(Op op);
AxisOrder channels_last_order(int rank);

}  // namespace sluice::loop
