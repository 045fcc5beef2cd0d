#pragma once

#include <map>
#include <set>
#include <vector>

#include "npu/cost_model.h"
#include "npu/strategy.h"
#include "npu/tile_graph.h"

namespace sluice::npu {

// A view folded into two axes, each of which may run over several of the view's.
struct Matrix {
  Matrix(const Ref& ref, int column_axes);

  TensorId tensor;
  View rows, cols;  // An element's place is the sum of its places in the two.
};

struct Rect {
  Range rows, cols;
  int64_t numel() const { return rows.size() * cols.size(); }
};

// Whether a fetched operand may have stride 0 along its last axis. Otherwise that stride is 1.
enum class Repeats : bool { kNo, kAllowed };

// What the lowering templates write their commands with. It knows where each part of each tensor
// is, so a template asks for the operand that it wants and gets it in place, gathered from other
// tiles, or loaded, whichever it takes.
class TileBuilder {
 public:
  // `through_dram` says, by tensor, which are stored when made and loaded when read.
  TileBuilder(const Ir& ir, const CostModel& costs, const Strategy& strategy,
              std::vector<bool> through_dram, int64_t dram_base);

  void begin_layer(int index);
  // Until `end_staging`, a tensor in DRAM is loaded in strips of rows, each when it is first read,
  // and found in SPM afterwards.
  void stage(TensorId id);
  void end_staging();
  // The graph, without edges, and where each task starts. A task makes one tile of a layer's
  // output.
  std::pair<TileGraph, std::vector<int>> finish() &&;

  const Layer& layer() const { return ir_.layers[layer_]; }
  const IrTensor& tensor(TensorId id) const { return ir_.tensors[id]; }
  const IrTensor& output() const { return tensor(layer().output); }
  const cmdq::Hardware& hardware() const { return costs_.hardware(); }
  double correction(cmdq::Engine engine) const { return costs_.correction(layer().name, engine); }
  const Strategy& strategy() const { return strategy_; }
  LayerTuning tuning() const { return strategy_.tuning(layer_); }
  bool layer_by_layer() const { return strategy_.layer_by_layer; }
  // Any command's operands fit in SPM together if none is larger than this.
  int64_t buffer_limit() const { return buffer_limit_; }
  bool in_dram(TensorId id) const { return through_dram_[id] && !staged_.contains(id); }
  // The tiles in SPM, as they were made, if the matrix is the whole of its tensor. Else none.
  std::vector<Rect> tiles_of(const Matrix& matrix) const;

  cmdq::Operand allocate(Format format, const Ints& shape, TensorId holds = kNoTensor);
  cmdq::Operand allocate_output(const Ints& shape);
  cmdq::Entry& emit(cmdq::Opcode opcode, cmdq::Command command);

  cmdq::Operand fetch(TensorId id, const View& box, Repeats repeats = Repeats::kAllowed);
  cmdq::Operand fetch(const Matrix& matrix, Rect rect, Repeats repeats = Repeats::kAllowed);
  // For what many tiles of a layer read, such as a bias: it is fetched once.
  cmdq::Operand fetch_shared(TensorId id, const View& box);
  cmdq::Operand fetch_shared(const Matrix& matrix, Rect rect);
  // Fills the matrix `into`, which has the tensor's type.
  void copy(const Matrix& matrix, Rect rect, const cmdq::Operand& into);
  // The elements of a tensor in DRAM.
  cmdq::Operand dram_operand(TensorId id, const View& view) const;

  // Lets fused layers run before the rest of the tile at hand.
  void end_task() { in_task_ = false; }
  // Makes a dense buffer that part of the layer's output. Tiles that share a column have the same
  // columns.
  void commit(Rect rect, const cmdq::Operand& buffer);

 private:
  struct Tile {
    Rect rect;
    BufferId buffer;
  };
  struct Resident {
    std::vector<Rect> in_order;
    std::map<int64_t, std::map<int64_t, Tile>> by_column_then_row;
  };
  // The start of a box that lies in one tile: how much of `axis`, or -1 for the whole box.
  struct Overlap {
    BufferId buffer;
    View view;
    int axis = -1;
    int64_t count = 0;
  };

  // A constant that several layers read, such as a recurrence's weights, and its parts in SPM.
  struct Recurring {
    int last_layer;
    int64_t bytes = 0;
    std::map<std::pair<View, Repeats>, cmdq::Operand> parts;
  };

  bool is_small(TensorId id) const { return tensor(id).bytes() <= buffer_limit_ / 16; }
  void find_recurring_constants();
  cmdq::Operand fetch_anew(TensorId id, const View& box, Repeats repeats);
  Overlap overlap(TensorId id, const View& box);
  void copy_box(TensorId id, View from, const cmdq::Operand& buffer, View to);
  bool copy_wrapped_box(TensorId id, const View& from, const cmdq::Operand& buffer, const View& to);
  void load_box(TensorId id, const View& from, const cmdq::Operand& buffer, const View& to);
  void transfer(TensorId id, const cmdq::Operand& source, View from, const cmdq::Operand& target,
                View to);
  cmdq::Operand operand(TensorId id, int32_t bank) const;

  const Ir& ir_;
  const CostModel& costs_;
  const Strategy& strategy_;
  std::vector<bool> through_dram_;
  int64_t buffer_limit_;
  int layer_ = 0;
  TileGraph graph_;
  std::vector<int> task_starts_;
  bool in_task_ = false;
  std::vector<Resident> resident_;
  std::map<std::pair<TensorId, View>, cmdq::Operand> shared_;
  std::set<TensorId> staged_;
  std::map<int64_t, Recurring> recurring_;  // By address.
  int64_t recurring_bytes_ = 0;
};

// The operand seen through `view`, which counts from its first element.
cmdq::Operand viewed(const cmdq::Operand& operand, const View& view);
cmdq::Operand transposed(cmdq::Operand matrix);
Format format_of(const cmdq::Operand& operand);

}  // namespace sluice::npu
