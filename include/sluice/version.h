#pragma once

#include "sluice/error.h"

namespace sluice {

// The release, such as "0.1.0".
SLUICE_API const char* version();

}  // namespace sluice
