#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace sluice::loop {

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh };

// What a library does to a matmul or convolution before it stores it:
// activation(result + residual).
struct Epilogue {
  bool has_residual = false;  // Then it is the last operand, and lies in memory as the result does.
  Activation activation = Activation::kNone;
};

// Which nodes a library runs, and how much of the work around them.
class LibraryOffer {
 public:
  virtual ~LibraryOffer() = default;

  // Whether to leave this MatMul, Conv, ConvTranspose or Attention whole. Else it becomes loops.
  virtual bool takes(const graph::Node& node) const = 0;
  virtual bool fuses(const graph::Node& /*node*/, Epilogue /*epilogue*/) const { return false; }
  // Whether a large x times a transposed weight is quick whatever the length of the result's rows.
  virtual bool writes_unaligned_rows() const { return false; }
  // If not, a generated kernel adds the bias.
  virtual bool adds_bias(const graph::Node& /*node*/) const { return true; }
  // Whether this convolution is quick only when it is channels-last.
  virtual bool needs_channels_last(const graph::Node& /*node*/) const { return false; }
  // If so, a row-major weight is not copied for a channels-last convolution.
  virtual bool reads_row_major_weights() const { return false; }
};

}  // namespace sluice::loop
