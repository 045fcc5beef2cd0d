#include "module.h"

#include <map>
#include <string>

#include "sluice/error.h"
#include "sluice/version.h"

namespace sluice::python {
namespace {

auto& submodules() {
  static std::map<std::string, void (*)(nb::module_&)> binders;
  return binders;
}

}  // namespace

Submodule::Submodule(const char* name, void (*bind)(nb::module_&)) { submodules()[name] = bind; }

NB_MODULE(_native, module) {
  module.attr("__version__") = version();
  nb::set_leak_warnings(false);  // PyTorch keeps compiled functions until the process ends.

  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<InputError> input_error(module, "InputError", error);
  const nb::exception<UnsupportedError> unsupported(module, "UnsupportedError", input_error);

  for (const auto& [name, bind] : submodules()) {
    nb::module_ submodule = module.def_submodule(name.c_str());
    bind(submodule);
  }
}

}  // namespace sluice::python
