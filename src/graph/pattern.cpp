#include "graph/pattern.h"

#include <algorithm>
#include <cmath>

#include "graph/builder.h"
#include "graph/transform.h"

namespace sluice::graph {
namespace {

bool is_commutative(Op op) {
  constexpr Op kOps[] = {Op::kAdd, Op::kMul, Op::kMaximum, Op::kMinimum, Op::kAnd,
                         Op::kOr,  Op::kXor, Op::kEq,      Op::kNe};
  return std::ranges::count(kOps, op) > 0;
}

// A backtracking search. The goals are the pairs that have yet to match.
class Matcher {
 public:
  using Goals = std::vector<std::pair<const Pattern*, Value>>;

  Matcher(const Rule& rule, const std::vector<int>& uses) : rule_(rule), uses_(uses) {}

  // The rule's replacement for the first match that it accepts.
  Value solve(Goals goals, Match match) const {
    if (goals.empty()) return rule_.replace(match);
    const auto [pattern, value] = goals.back();
    goals.pop_back();
    if (!fits(*pattern, value, match)) return {};
    if (pattern->slot >= 0) match.captures.at(pattern->slot) = value;
    if (!pattern->op) return solve(std::move(goals), match);

    for (size_t i = 0; i < pattern->operands.size(); ++i) {
      goals.emplace_back(&pattern->operands[i], value->operands[i]);
    }
    const Value result = solve(goals, match);
    if (result || !is_commutative(value->op)) return result;
    std::swap(goals.back().second, goals[goals.size() - 2].second);
    return solve(std::move(goals), match);
  }

 private:
  bool fits(const Pattern& pattern, Value value, const Match& match) const {
    if (pattern.op &&
        (value->op != pattern.op || value->operands.size() != pattern.operands.size())) {
      return false;
    }
    if (pattern.slot >= 0 && match[pattern.slot] && match[pattern.slot] != value) return false;
    if (pattern.single_use && (value->id >= std::ssize(uses_) || uses_[value->id] != 1))
      return false;
    return !pattern.condition || pattern.condition(value);
  }

  const Rule& rule_;
  const std::vector<int>& uses_;
};

}  // namespace

Pattern capture(int slot) { return capture(slot, {}); }

Pattern capture(int slot, Pattern pattern) {
  pattern.slot = slot;
  return pattern;
}

Pattern node(Op op, std::vector<Pattern> operands) { return {op, std::move(operands)}; }

Pattern only_use(Pattern pattern) {
  pattern.single_use = true;
  return pattern;
}

Pattern such_that(Pattern pattern, std::function<bool(Value)> condition) {
  pattern.condition = [earlier = std::move(pattern.condition), added = std::move(condition)](
                          Value v) { return (!earlier || earlier(v)) && added(v); };
  return pattern;
}

Pattern number(double value, double tolerance) {
  return such_that({}, [=](Value candidate) {
    const auto scalar = uniform_value(candidate);
    if (!scalar || (!scalar->real() && !scalar->integer()->is_constant())) return false;
    const double found =
        scalar->real() ? *scalar->real() : static_cast<double>(scalar->integer()->value());
    return found == value || std::abs(found - value) <= tolerance * std::abs(value);
  });
}

Graph rewrite(const Graph& graph, std::span<const Rule> rules) {
  const std::vector<int> old_uses = count_uses(graph);
  // By id in the new graph. A value inherits the users of each node that it stands for. The count
  // stays 0, for unknown, on inputs and on what a rule builds on the way to its result.
  std::vector<int> uses;
  const auto apply_rules = [&](Value root) {
    for (const Rule& rule : rules) {
      if (rule.pattern.op && rule.pattern.op != root->op) continue;
      if (const Value result = Matcher(rule, uses).solve({{&rule.pattern, root}}, {root}))
        return result;
    }
    return root;
  };
  return eliminate_dead_code(
      rebuild(graph, [&](Graph& into, const Node& old, std::span<const Value> operands) {
        const Value root =
            into.add(old.op, {operands.begin(), operands.end()}, old.attributes, old.type);
        const Value result = apply_rules(root);
        uses.resize(into.nodes().size());
        uses[result->id] += old_uses[old.id];
        return result;
      }));
}

}  // namespace sluice::graph
