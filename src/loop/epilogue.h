#pragma once

#include <cstdint>

namespace sluice::loop {

enum class Activation : uint8_t { kNone, kRelu, kGelu, kGeluTanh };

// What a library does to a product or convolution before it stores it:
// activation(result + residual).
struct Epilogue {
  bool has_residual = false;  // Then it is the last operand, and lies in memory as the result does.
  Activation activation = Activation::kNone;
};

}  // namespace sluice::loop
