#include "onnx/stages.h"

#include <algorithm>

#include "graph/builder.h"
#include "graph/transform.h"
#include "onnx/host_ops.h"

namespace sluice::onnx {

using namespace graph;

namespace {

bool is_host_call(Value node) { return node->op == Op::kCall && node->get<Callee>().has_effects; }
bool is_host_result(Value node) {
  return node->op == Op::kResult && is_host_call(node->operands[0]);
}

// A node runs in the first stage that needs it, so nothing runs for a branch that is not taken.
// What a loop's body needs but does not change runs before the loop.
class Stager {
 public:
  explicit Stager(const GeneralGraph& general)
      : general_(general),
        graph_(general.graph),
        earliest_(graph_.nodes().size()),
        is_free_(graph_.nodes().size()),
        stage_of_(graph_.nodes().size(), kNowhere),
        slot_of_(graph_.nodes().size(), kNowhere) {}

  std::pair<Staged, std::vector<Graph>> run() && {
    for (const Value input : graph_.inputs()) slot_of_[input->id] = staged_.slot_count++;
    staged_.symbol_count = std::ssize(graph_.symbols());
    list_calls();
    find_earliest_stages();
    find_images();
    for (const Size& condition : general_.conditions)
      staged_.steps[earliest(condition)].conditions.push_back(condition);

    exports_.resize(staged_.steps.size());
    members_.resize(staged_.steps.size());
    for (int stage = 0; stage < std::ssize(calls_); ++stage) serve_call(stage);
    for (const Output& output : graph_.outputs()) {
      demand(output.value, std::ssize(calls_));
      exports_.back().push_back(output.value);
      staged_.steps.back().outputs.push_back(staged_.slot_count++);
    }
    std::vector<Graph> stages;
    stages.reserve(staged_.steps.size());
    for (int stage = 0; stage < std::ssize(staged_.steps); ++stage)
      stages.push_back(calls_.empty() ? whole_graph() : extract(stage));
    return {std::move(staged_), std::move(stages)};
  }

 private:
  static constexpr int kNowhere = -1;

  void list_calls() {
    std::vector<int> open_loops;
    for (const Value node : graph_.nodes()) {
      if (is_host_result(node)) add_result(node);
      if (!is_host_call(node)) continue;
      const auto& callee = node->get<Callee>();
      calls_.push_back(node);
      HostCall& call = staged_.steps.emplace_back().call;
      call = {.op = callee.name, .node = node->name, .numbers = callee.sizes};
      if (call.op == kLoopBegin) open_loops.push_back(callee.id);
      if (call.op != kLoopEnd) continue;
      call.partner = open_loops.back();
      staged_.steps[call.partner].call.partner = callee.id;
      open_loops.pop_back();
    }
    staged_.steps.emplace_back();
    bound_before_.resize(graph_.symbols().size());
    for (const DataSize& size : general_.data_sizes) {
      staged_.steps[size.call].call.sizes.push_back(size);
      bound_before_[size.symbol] = size.call + 1;
    }
  }

  void add_result(Value result) {
    HostCall& call = staged_.steps[result->operands[0]->get<Callee>().id].call;
    const size_t index = result->get<Placement>().index;
    call.results.resize(std::max(call.results.size(), index + 1), kNowhere);
    call.results[index] = slot_of_[result->id] = staged_.slot_count++;
    if (call.op != kLoopEnd) return;
    call.stacked.resize(call.results.size());
    call.stacked[index] = result.type();
  }

  int earliest(const Size& size) const {
    int stage = 0;
    size.substitute([&](int symbol) {
      stage = std::max(stage, bound_before_[symbol]);
      return Size::symbol(symbol);
    });
    return stage;
  }

  // No size is found inside a loop, so only operands decide whether a node can leave one.
  void find_earliest_stages() {
    for (const Value node : graph_.nodes()) {
      int& stage = earliest_[node->id];
      for (const Value operand : node->operands) stage = std::max(stage, earliest_[operand->id]);
      if (is_host_call(node)) stage = node->get<Callee>().id + 1;
      const bool is_weight = node->op == Op::kDequantize && node->operands[0]->op == Op::kConstant;
      is_free_[node->id] = is_view(node->op) || is_weight ||
                           (info(node->op).form == Form::kSource && node->op != Op::kInput);
    }
  }

  // What convolutions read passes from stage to stage channels-last, as they read and write it.
  void find_images() {
    for (const Value node : graph_.nodes()) {
      if (node->op != Op::kConv || node.rank() != 4) continue;
      const Value x = node->operands[0];
      if (x->op != Op::kInput && !is_host_result(x)) images_.insert(x->id);
    }
    for (const Value call : calls_) {
      for (const Value operand : call->operands) images_.erase(operand->id);
    }
  }

  void serve_call(int stage) {
    HostCall& call = staged_.steps[stage].call;
    for (const Value operand : calls_[stage]->operands) {
      demand(operand, stage);
      call.operands.push_back(is_free_[operand->id] ? add_export(operand, stage) : slot(operand));
    }
    if (call.op != kLoopBegin) return;

    std::set<int> seen;
    std::vector<Value> stack(calls_.begin() + stage + 1, calls_.begin() + call.partner + 1);
    while (!stack.empty()) {
      const Value node = stack.back();
      stack.pop_back();
      if (!seen.insert(node->id).second) continue;
      if (earliest_[node->id] <= stage && !is_free_[node->id]) {
        demand(node, stage);
      } else {
        stack.insert(stack.end(), node->operands.begin(), node->operands.end());
      }
    }
  }

  // Views and constants cost nothing, so each stage that needs one has its own.
  void demand(Value root, int stage) {
    for (std::vector<Value> stack = {root}; !stack.empty();) {
      const Value node = stack.back();
      stack.pop_back();
      if (!members_[stage].insert(node->id).second) continue;
      if (is_given(node, stage)) {
        slot(node);
        continue;
      }
      if (!is_free_[node->id]) stage_of_[node->id] = stage;
      stack.insert(stack.end(), node->operands.begin(), node->operands.end());
    }
  }

  bool is_given(Value node, int stage) const {
    const int home = stage_of_[node->id];
    return node->op == Op::kInput || is_host_result(node) || (home != kNowhere && home < stage);
  }

  int slot(Value node) {
    int& number = slot_of_[node->id];
    if (number == kNowhere) number = add_export(node, stage_of_[node->id]);
    return number;
  }

  int add_export(Value node, int stage) {
    exports_[stage].push_back(node);
    return staged_.steps[stage].outputs.emplace_back(staged_.slot_count++);
  }

  Graph whole_graph() {
    for (const Value input : graph_.inputs()) staged_.steps[0].inputs.push_back(slot(input));
    return eliminate_dead_code(graph_);
  }

  Graph extract(int stage) {
    Graph part;
    for (const auto& [name, hint] : graph_.symbols()) part.add_symbol(name, hint);
    std::map<int, Value> copies;
    for (const int id : members_[stage]) {
      const Value node = graph_.nodes()[id];
      part.set_scope(node->name);
      if (is_given(node, stage)) {
        Type type = node.type();
        if (images_.contains(id))
          std::rotate(type.shape.begin() + 1, type.shape.begin() + 2, type.shape.end());
        copies[id] = part.add_input(node->name, type);
        if (images_.contains(id)) copies[id] = permute(copies[id], {0, 3, 1, 2});
        staged_.steps[stage].inputs.push_back(slot_of_[id]);
        continue;
      }
      std::vector<Value> operands = node->operands;
      for (Value& operand : operands) operand = copies.at(operand->id);
      copies[id] = part.add(node->op, std::move(operands), node->attributes, node.type());
    }
    for (const Value node : exports_[stage]) {
      const Value copy = copies.at(node->id);
      const bool is_passed_on = images_.contains(node->id) && stage < std::ssize(calls_);
      part.add_output(is_passed_on ? permute(copy, {0, 2, 3, 1}) : copy, node->name);
    }
    return part;
  }

  const GeneralGraph& general_;
  const Graph& graph_;
  Staged staged_;
  std::vector<Value> calls_;
  std::vector<int> bound_before_;  // By symbol: the first stage that knows it.
  // By node id.
  std::vector<int> earliest_;
  std::vector<bool> is_free_;
  std::vector<int> stage_of_, slot_of_;
  std::set<int> images_;
  // By stage.
  std::vector<std::set<int>> members_;
  std::vector<std::vector<Value>> exports_;
};

}  // namespace

std::pair<Staged, std::vector<Graph>> split_into_stages(const GeneralGraph& general) {
  return Stager(general).run();
}

}  // namespace sluice::onnx
