#pragma once

#include <nanobind/nanobind.h>

namespace sluice::python {

namespace nb = nanobind;

// A submodule of sluice._native. Defining one at namespace scope adds it.
struct Submodule {
  Submodule(const char* name, void (*bind)(nb::module_&));
};

}  // namespace sluice::python
