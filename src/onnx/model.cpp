#include "onnx/model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "support/error.h"

namespace sluice::onnx {

ElementType element_type(int64_t code) {
  using enum DType;
  static const std::map<int64_t, ElementType> kKnown = {
      {1, {kFloat32}},   {2, {kUInt8}},   {3, {kInt8}},      {4, {kUInt16}},    {5, {kInt16}},
      {6, {kInt32}},     {7, {kInt64}},   {9, {kBool}},      {10, {kFloat16}},  {11, {kFloat64}},
      {12, {kUInt32}},   {13, {kUInt64}}, {16, {kBFloat16}}, {21, {kUInt8, 4}}, {22, {kInt8, 4}},
      {25, {kUInt8, 2}}, {26, {kInt8, 2}}};
  static const std::map<int64_t, std::string_view> kRefused = {
      {8, "string"},          {14, "complex64"},  {15, "complex128"},     {17, "float8e4m3fn"},
      {18, "float8e4m3fnuz"}, {19, "float8e5m2"}, {20, "float8e5m2fnuz"}, {23, "float4e2m1"},
      {24, "float8e8m0"},     {27, "float6e2m3"}, {28, "float6e3m2"}};
  if (const auto known = kKnown.find(code); known != kKnown.end()) return known->second;
  if (const auto refused = kRefused.find(code); refused != kRefused.end())
    fail<UnsupportedError>("the type {} is not supported", refused->second);
  fail<UnsupportedError>("the type with number {} is unknown", code);
}

std::string format_as(const Port& port) {
  if (!port.shape) return std::string(name_of(port.dtype));
  std::vector<std::string> dims;
  for (const Dim& dim : *port.shape)
    dims.push_back(dim.value ? std::to_string(*dim.value) : dim.name.empty() ? "?" : dim.name);
  return fmt::format("{}[{}]", port.dtype, fmt::join(dims, ", "));
}

void check_shape(const Port& port, const graph::Ints& shape) {
  const auto fits = [](const Dim& dim, int64_t size) { return dim.value.value_or(size) == size; };
  if (shape.size() > kMaxRank || (port.shape && !std::ranges::equal(*port.shape, shape, fits)))
    fail("input '{}' has shape {}, but the model wants {}", port.name, shape, port);
}

const Port& Model::input(const std::string& name) const {
  for (const auto* ports : {&inputs, &optional_inputs}) {
    for (const Port& port : *ports) {
      if (port.name == name) return port;
    }
  }
  std::vector<std::string> known;
  known.reserve(inputs.size());
  for (const Port& port : inputs) known.push_back(fmt::format("'{}' {}", port.name, port));
  fail("the model has no input '{}'; its inputs are: {}", name, fmt::join(known, ", "));
}

}  // namespace sluice::onnx
