#pragma once

#include "runtime/library.h"

namespace sluice::cpu {

// float32 products and convolutions through oneDNN, or null in a build without it. Executables
// that share a library and a weight also share its packed copy.
std::shared_ptr<runtime::Library> open_library();

}  // namespace sluice::cpu
