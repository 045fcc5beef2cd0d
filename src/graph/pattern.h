#pragma once

#include <array>
#include <functional>

#include "graph/graph.h"

// Rewrites as short declared rules:
//
//   const Pattern a = capture(0), b = capture(1), c = capture(2);
//   const Rule rule{only_use(a * b) + c, [](const Match& m) { return ...m[0]...; }};
//
// Commutative ops match in either order, and a capture that repeats must match the same value.
namespace sluice::graph {

struct Pattern {
  std::optional<Op> op;  // Any value matches if there is none.
  std::vector<Pattern> operands;
  int slot = -1;            // Where the Match keeps the value.
  bool single_use = false;  // Nothing but the pattern's parent uses the value.
  std::function<bool(Value)> condition;
};

struct Match {
  Value root;
  std::array<Value, 8> captures;
  Value operator[](int slot) const { return captures.at(slot); }
};

Pattern capture(int slot);
Pattern capture(int slot, Pattern pattern);
Pattern node(Op op, std::vector<Pattern> operands);
Pattern only_use(Pattern pattern);
Pattern such_that(Pattern pattern, std::function<bool(Value)> condition);
// A uniform value within a relative `tolerance` of `value`.
Pattern number(double value, double tolerance = 0);

inline Pattern operator+(Pattern a, Pattern b) {
  return node(Op::kAdd, {std::move(a), std::move(b)});
}
inline Pattern operator-(Pattern a, Pattern b) {
  return node(Op::kSub, {std::move(a), std::move(b)});
}
inline Pattern operator*(Pattern a, Pattern b) {
  return node(Op::kMul, {std::move(a), std::move(b)});
}
inline Pattern operator/(Pattern a, Pattern b) {
  return node(Op::kDiv, {std::move(a), std::move(b)});
}

struct Rule {
  Pattern pattern;
  // A value of the root's type, built with builder.h, or null to decline.
  std::function<Value(const Match&)> replace;
};

// Turn the usual spellings of Gelu or GeluTanh, applied to `operand`, into that op.
std::vector<Rule> gelu_rules(Op op, Pattern operand = {});

// One sweep from inputs to outputs. At each node the first rule that applies wins, and it sees
// operands as earlier rules left them. Dead code is removed.
Graph rewrite(const Graph& graph, std::span<const Rule> rules);

}  // namespace sluice::graph
