#pragma once

#include <memory>

#include "module.h"
#include "runtime/host.h"
#include "runtime/library.h"

// PyTorch as an executable's host and library, with no link to libtorch. `glue` is a _Glue of
// sluice/executable.py. The runtime calls both with the GIL or without it.
namespace sluice::python {

// The memory of a tensor, which stays alive with it.
runtime::Memory memory_of(nb::object tensor);
// The tensor that an allocation or a result is.
nb::object tensor_of(const runtime::Memory& memory);

std::shared_ptr<runtime::Host> make_torch_host(nb::object glue, bool is_gpu);
std::shared_ptr<runtime::Library> make_torch_library(nb::object glue, bool is_gpu);

}  // namespace sluice::python
