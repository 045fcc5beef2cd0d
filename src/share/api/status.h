#pragma once

#include <exception>
#include <functional>

namespace sluice::share {

// Runs the body of a C function: 0, or -1 with sluice_last_error() set.
int status_of(const std::function<void()>& body) noexcept;

// Throws unless this library's hooks come first in the process.
void require_preloading();

}  // namespace sluice::share
