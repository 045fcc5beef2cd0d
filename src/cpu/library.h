#pragma once

#include "runtime/host.h"
#include "runtime/library.h"

namespace sluice::cpu {

// Matmuls and convolutions of float32 or bytes through oneDNN, or null in a build without it.
// Executables that share a library and a weight also share its packed copy.
std::shared_ptr<runtime::Library> open_library();

// For a framework, whose weights may change between calls: runs a matmul or convolution in
// Sluice's own code where that is faster than `other`, and leaves it the rest. `other` must take a
// convolution's weight in either layout, and is offered no epilogues.
std::shared_ptr<runtime::Library> with_direct_matmuls(std::shared_ptr<runtime::Library> other,
                                                      std::shared_ptr<runtime::Host> host);

}  // namespace sluice::cpu
