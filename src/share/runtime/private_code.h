#pragma once

#include <cstddef>

namespace sluice::share {

// Gives this process its own copy of each page of code that it has used and still shares with other
// processes. On some CPUs, two programs that run the same physical pages slow each other by a
// third. Gives the bytes copied. Throws if the system forbids it.
size_t make_code_private();

}  // namespace sluice::share
