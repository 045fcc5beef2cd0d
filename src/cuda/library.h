#pragma once

#include "runtime/library.h"

namespace sluice::cuda {

// Matmuls through cuBLASLt and convolutions through cuDNN, each loaded when it is first needed.
// float32 is computed in full, not as TF32. The routines share handles and a workspace, so the
// executables of one library must take turns.
std::shared_ptr<runtime::Library> open_library();

}  // namespace sluice::cuda
