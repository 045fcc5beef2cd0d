#include "support/document.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "support/document_tree.h"
#include "support/error.h"
#include "support/text.h"

namespace sluice {
namespace {

using NodeKind = Value::Tree::Kind;

// Without the plus sign and the underscores that YAML allows.
std::string bare_digits(std::string_view text) {
  std::string digits(text.substr(text.starts_with('+')));
  std::erase(digits, '_');
  return digits;
}

std::optional<double> parse_finite(std::string_view text) {
  const auto value = parse_number<double>(bare_digits(text));
  return value && std::isfinite(*value) ? value : std::nullopt;
}

std::string shortened(std::string_view text) {
  constexpr size_t kLongest = 200;
  return text.size() <= kLongest ? std::string(text)
                                 : fmt::format("{}...", text.substr(0, kLongest));
}

std::string describe_node(const Value::Tree& tree, const Value::Tree::Node& node) {
  switch (node.kind) {
    case NodeKind::kNull: return "nothing";
    case NodeKind::kBoolean: return node.integer ? "true" : "false";
    case NodeKind::kInteger: return fmt::to_string(node.integer);
    case NodeKind::kReal: return fmt::to_string(node.real);
    case NodeKind::kText: return fmt::format("'{}'", shortened(tree.view(node.text)));
    case NodeKind::kArray: return "a list";
    case NodeKind::kObject: return "keys and values";
  }
  return {};
}

std::string path_to_node(const Value::Tree& tree, int32_t index) {
  const auto& node = tree.nodes[index];
  if (node.parent < 0) return {};
  const std::string outer = path_to_node(tree, node.parent);
  if (tree.nodes[node.parent].kind == NodeKind::kArray)
    return fmt::format("{}[{}]", outer, node.position);
  return outer + (outer.empty() ? "" : ".") + shortened(tree.view(node.key));
}

}  // namespace

Value::Tree::Slice Value::Tree::store(std::string_view text) {
  strings += text;
  return {strings.size() - text.size(), text.size()};
}

Value::Tree::Node& Value::Tree::add(Kind kind) {
  if (nodes.size() >= Document::kMaxValues)
    fail("{}: it is over the limit of {} values", origin, Document::kMaxValues);
  const int64_t position = current < 0 ? 0 : nodes[current].children++;
  return nodes.emplace_back(Node{
      .kind = kind, .parent = current, .position = position, .key = std::exchange(next_key, {})});
}

void Value::Tree::open(Kind kind) {
  if (++depth > Document::kMaxDepth)
    fail("{}: it is nested over the limit of {} levels", origin, Document::kMaxDepth);
  add(kind);
  current = nodes.size() - 1;
}

void Value::Tree::close() {
  Node& node = nodes[current];
  node.extent = nodes.size() - current;
  if (node.kind == Kind::kObject) {
    // Hashes first: in a long file, comparing the keys themselves would cost as much as parsing.
    static thread_local std::vector<std::pair<size_t, std::string_view>> keys;
    keys.clear();
    for (int32_t i = current + 1; i < current + node.extent; i += nodes[i].extent)
      keys.emplace_back(std::hash<std::string_view>()(view(nodes[i].key)), view(nodes[i].key));
    std::ranges::sort(keys);
    if (const auto twice = std::ranges::adjacent_find(keys); twice != keys.end())
      Value(this, current).refuse(fmt::format("'{}' is given twice", shortened(twice->second)));
  }
  current = node.parent;
  --depth;
}

Value::operator bool() const { return !absent_ && tree_->nodes[index_].kind != NodeKind::kNull; }
bool Value::is_object() const { return *this && tree_->nodes[index_].kind == NodeKind::kObject; }
bool Value::is_array() const { return *this && tree_->nodes[index_].kind == NodeKind::kArray; }
bool Value::is_text() const { return *this && tree_->nodes[index_].kind == NodeKind::kText; }

bool Value::is_number() const {
  const auto& node = tree_->nodes[index_];
  return *this && (node.kind == NodeKind::kInteger || node.kind == NodeKind::kReal ||
                   (is_text() && parse_finite(text())));
}

void Value::refuse(std::string_view problem) const {
  std::string path = path_to_node(*tree_, index_);
  if (absent_) path += (path.empty() ? "" : ".") + std::string(missing_);
  fail("{}: {}{}{}", tree_->origin, path, path.empty() ? "" : ": ", problem);
}

void Value::expected(std::string_view what) const {
  if (absent_) refuse(fmt::format("missing; expected {}", what));
  refuse(fmt::format("expected {}, not {}", what, describe_node(*tree_, tree_->nodes[index_])));
}

Value Value::operator[](std::string_view key) const {
  if (absent_) return *this;
  if (*this && !is_object()) expected("keys and values");
  const auto& nodes = tree_->nodes;
  for (int32_t i = index_ + 1; i < index_ + nodes[index_].extent; i += nodes[i].extent)
    if (tree_->view(nodes[i].key) == key) return {tree_, i};
  Value none = *this;
  none.absent_ = true;
  none.missing_ = key;
  return none;
}

std::vector<Value> Value::children() const {
  std::vector<Value> values;
  if (!*this) return values;
  const auto& nodes = tree_->nodes;
  for (int32_t i = index_ + 1; i < index_ + nodes[index_].extent; i += nodes[i].extent)
    values.emplace_back(tree_, i);
  return values;
}

std::vector<Value> Value::members() const {
  if (*this && !is_object()) expected("keys and values");
  return children();
}

std::vector<Value> Value::items() const {
  if (*this && !is_array()) expected("a list");
  return children();
}

std::string_view Value::key() const {
  return absent_ ? missing_ : tree_->view(tree_->nodes[index_].key);
}

void Value::allow_keys(std::span<const std::string_view> known) const {
  for (const Value& member : members()) {
    if (std::ranges::find(known, member.key()) != known.end()) continue;
    std::string hint = suggestion(member.key(), known);
    if (hint.empty()) hint = fmt::format("; the keys here are {}", fmt::join(known, ", "));
    refuse(fmt::format("unknown key '{}'{}", shortened(member.key()), hint));
  }
}

int64_t Value::integer(int64_t low, int64_t high) const {
  if (!*this) expected("a whole number");
  const auto& node = tree_->nodes[index_];
  std::optional<int64_t> value;
  if (node.kind == NodeKind::kInteger) {
    value = node.integer;
  } else if (node.kind == NodeKind::kText) {
    const std::string digits = bare_digits(text());
    value = digits.starts_with("0x") ? parse_number<int64_t>(digits.substr(2), 16)
                                     : parse_number<int64_t>(digits);
  }
  if (!value && is_number() && number() == std::trunc(number())) {
    if (std::abs(number()) >= 0x1p63) expected(fmt::format("a number from {} to {}", low, high));
    value = int64_t(number());
  }
  if (!value) expected("a whole number");
  if (*value < low || *value > high) expected(fmt::format("a number from {} to {}", low, high));
  return *value;
}

double Value::number() const {
  if (!*this) expected("a number");
  const auto& node = tree_->nodes[index_];
  if (node.kind == NodeKind::kInteger) return node.integer;
  if (node.kind == NodeKind::kReal) return node.real;
  const auto value = parse_finite(tree_->view(node.text));
  if (!value) expected("a number");
  return *value;
}

bool Value::boolean() const {
  if (*this) {
    const auto& node = tree_->nodes[index_];
    if (node.kind == NodeKind::kBoolean) return node.integer;
    const std::string word = lowercase(tree_->view(node.text));
    if (word == "true" || word == "yes" || word == "on") return true;
    if (word == "false" || word == "no" || word == "off") return false;
  }
  expected("true or false");
}

std::string_view Value::text() const {
  if (!*this || tree_->nodes[index_].kind != NodeKind::kText) expected("text");
  return tree_->view(tree_->nodes[index_].text);
}

void Value::refuse_newer_than(int newest) const {
  if (*this && number() >= newest + 1)
    refuse(fmt::format("{} is newer than this Sluice reads ({})", number(), newest));
}

size_t Value::choice(std::span<const std::string_view> names) const {
  const auto found = std::ranges::find(names, lowercase(tree_->view(tree_->nodes[index_].text)));
  if (!*this || found == names.end()) expected(fmt::format("one of {}", fmt::join(names, ", ")));
  return found - names.begin();
}

}  // namespace sluice
