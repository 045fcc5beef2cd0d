#pragma once

#include "loop/schedule.h"

namespace sluice::loop {

// Has element-wise kernels store a large temporary over one that they are the last to read.
void reuse_buffers(Schedule& schedule);

}  // namespace sluice::loop
