#pragma once

#include "support/error.h"

namespace sluice::onnx {

// In a handler: throws the InputError again as "CONTEXT: its message". Unsupported stays so.
[[noreturn]] inline void rethrow_within(std::string_view context) {
  try {
    throw;
  } catch (const UnsupportedError& error) {
    fail<UnsupportedError>("{}: {}", context, error.what());
  } catch (const InputError& error) {
    fail("{}: {}", context, error.what());
  }
}

}  // namespace sluice::onnx
