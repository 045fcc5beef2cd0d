#include "onnx/check.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <queue>
#include <set>
#include <unordered_map>

#include "onnx/op_table.h"
#include "support/error.h"

namespace sluice::onnx {
namespace {

using NameSet = std::set<std::string>;
using Producers = std::vector<std::vector<int>>;  // By node: the nodes that it reads.

std::vector<Body*> subgraphs(const AttributeMap& attributes) {
  std::vector<Body*> bodies;
  for (const auto& [name, attribute] : attributes) {
    if (const auto* body = std::get_if<std::shared_ptr<Body>>(&attribute))
      bodies.push_back(body->get());
  }
  return bodies;
}

std::string first_few(std::span<const std::string> items, std::string_view separator) {
  constexpr size_t kShown = 5;
  if (items.size() <= kShown) return fmt::to_string(fmt::join(items, separator));
  return fmt::format("{} and {} more", fmt::join(items.first(kShown), separator),
                     items.size() - kShown);
}

// `waiting` counts each node's unmet producers. Following those must come back to a node.
[[noreturn]] void fail_on_cycle(const Body& body, const Producers& producers,
                                const std::vector<int>& waiting) {
  const auto unmet = [&](int node) {
    return *std::ranges::find_if(producers[node], [&](int other) { return waiting[other] > 0; });
  };
  int start = std::ranges::max_element(waiting) - waiting.begin();
  for (std::vector<bool> seen(waiting.size()); !seen[start]; start = unmet(start))
    seen[start] = true;
  std::vector<std::string> names;
  for (int node = start; names.empty() || node != start; node = unmet(node))
    names.push_back(fmt::format("'{}'", body.nodes[node].name));
  fail("its graph has a cycle through the nodes {}", first_few(names, ", "));
}

// Keeps the file's order wherever that is valid.
void sort_nodes(Body& body, const Producers& producers) {
  std::vector<int> waiting(producers.size());
  Producers users(producers.size());
  std::priority_queue<int, std::vector<int>, std::greater<>> ready;
  for (int node = 0; node < std::ssize(producers); ++node) {
    waiting[node] = producers[node].size();
    for (const int producer : producers[node]) users[producer].push_back(node);
    if (waiting[node] == 0) ready.push(node);
  }
  std::vector<NodeDef> sorted;
  while (!ready.empty()) {
    const int node = ready.top();
    ready.pop();
    sorted.push_back(std::move(body.nodes[node]));
    for (const int user : users[node]) {
      if (--waiting[user] == 0) ready.push(user);
    }
  }
  if (sorted.size() < producers.size()) fail_on_cycle(body, producers, waiting);
  body.nodes = std::move(sorted);
}

// Sorts `body` and its subgraphs, and gives the names that it takes from outside.
NameSet order_body(Body& body) {
  constexpr int kGiven = -1;
  std::unordered_map<std::string, int> writer;
  for (const std::string& name : body.inputs) {
    if (!writer.emplace(name, kGiven).second) fail("it has two inputs named '{}'", name);
  }
  for (const auto& [name, weight] : body.initializers) writer[name] = kGiven;
  for (int node = 0; node < std::ssize(body.nodes); ++node) {
    for (const std::string& name : body.nodes[node].outputs) {
      if (!name.empty() && !writer.emplace(name, node).second)
        fail("the tensor '{}' is defined twice", name);
    }
  }

  NameSet free;
  Producers producers;
  for (const NodeDef& node : body.nodes) {
    NameSet reads(node.inputs.begin(), node.inputs.end());
    reads.erase("");
    for (Body* subgraph : subgraphs(node.attributes)) reads.merge(order_body(*subgraph));
    producers.emplace_back();
    for (const std::string& name : reads) {
      const auto found = writer.find(name);
      if (found == writer.end()) {
        free.insert(name);
      } else if (found->second != kGiven) {
        producers.back().push_back(found->second);
      }
    }
  }
  for (const std::string& name : body.outputs) {
    if (!writer.contains(name)) free.insert(name);
  }
  sort_nodes(body, producers);
  return free;
}

void order_closed_body(Body& body) {
  const NameSet free = order_body(body);
  if (!free.empty()) fail("nothing defines the tensor '{}'", *free.begin());
}

// Walks all that the main graph can reach, each function once.
class Survey {
 public:
  explicit Survey(const Model& model) : model_(model) { inlined_size(model.body, 0); }

  std::map<std::string, std::vector<std::string>> nodes_by_unsupported_op;

 private:
  int64_t inlined_size(const Body& body, int depth) {
    if (depth > kMaxNesting) fail("its functions and subgraphs nest over {} deep", kMaxNesting);
    int64_t size = 0;
    for (const NodeDef& node : body.nodes) {
      size += 1 + callee_size(node, depth);
      for (const Body* subgraph : subgraphs(node.attributes))
        size += inlined_size(*subgraph, depth + 1);
      if (size > kMaxNodes) fail("it has over {} nodes once its functions are inlined", kMaxNodes);
    }
    return size;
  }

  int64_t callee_size(const NodeDef& node, int depth) {
    if (find_op(model_, node.op)) return 0;
    const auto function = model_.functions.find(node.op);
    if (function == model_.functions.end()) {
      nodes_by_unsupported_op[node.op].push_back(fmt::format("'{}'", node.name));
      return 0;
    }
    const auto [size, is_new] = function_sizes_.try_emplace(node.op);
    if (is_new) size->second = inlined_size(function->second.body, depth + 1);
    if (!size->second) fail("the function {} calls itself, in a cycle", node.op);
    return *size->second;
  }

  const Model& model_;
  std::map<std::string, std::optional<int64_t>> function_sizes_;  // Empty while it is walked.
};

}  // namespace

void check_and_order(Model& model, const std::vector<std::string>& other_unsupported) {
  std::vector<std::string> faults;
  bool has_blocked_layout = false;
  for (const auto& [op, nodes] : Survey(model).nodes_by_unsupported_op) {
    faults.push_back(fmt::format("{} at {}", op, first_few(nodes, ", ")));
    has_blocked_layout |= op.starts_with("com.microsoft.nchwc.");
  }
  if (!faults.empty()) faults.front().insert(0, "unsupported ops: ");
  if (has_blocked_layout) {
    faults.emplace_back(
        "onnxruntime laid these weights out for one processor, which the file does not name: "
        "save it at the level ORT_ENABLE_EXTENDED");
  }
  if (!other_unsupported.empty()) faults.push_back(first_few(other_unsupported, "; "));
  if (!faults.empty()) fail<UnsupportedError>("{}", fmt::join(faults, "; "));

  if (model.body.outputs.empty()) fail("its graph has no outputs");
  order_closed_body(model.body);
  for (auto& [name, function] : model.functions) order_closed_body(function.body);
}

}  // namespace sluice::onnx
