#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "support/document.h"

// What the JSON and YAML parsers build. Only they include this.
namespace sluice {

struct Value::Tree {
  // A YAML scalar is kText whatever it looks like: the reader knows what it expects.
  enum class Kind : uint8_t { kNull, kBoolean, kInteger, kReal, kText, kArray, kObject };

  struct Slice {
    size_t start = 0, size = 0;
  };

  // Nodes lie in the file's order, so a node's descendants follow it.
  struct Node {
    Kind kind = Kind::kNull;
    int32_t parent = -1;
    int32_t extent = 1;  // This node and its descendants.
    int64_t position = 0;
    int64_t children = 0;
    Slice key, text;
    int64_t integer = 0;
    double real = 0;
  };

  std::string_view view(Slice slice) const { return {strings.data() + slice.start, slice.size}; }
  Slice store(std::string_view text);

  // Appends to the open array or object; in an object, under `next_key`.
  Node& add(Kind kind);
  void open(Kind kind);
  void close();

  std::string origin;
  std::vector<Node> nodes;
  std::string strings;
  Slice next_key;
  int32_t current = -1;  // The open array or object.
  int depth = 0;
};

}  // namespace sluice
