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

// A message may quote a user's file, and nanobind's own translator needs valid UTF-8.
template <class Exception>
nb::object add_exception(nb::module_& module, const char* name, nb::handle base) {
  const nb::exception<Exception> type(module, name, base);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Exception& error) {
          PyErr_Format(static_cast<PyObject*>(python_type), "%s", error.what());
        }
      },
      type.ptr());
  return nb::borrow(type);
}

}  // namespace

Submodule::Submodule(const char* name, void (*bind)(nb::module_&)) { submodules()[name] = bind; }

NB_MODULE(_native, module) {
  module.attr("__version__") = version();
  nb::set_leak_warnings(false);  // PyTorch keeps compiled functions until the process ends.

  const nb::object error = add_exception<Error>(module, "Error", PyExc_RuntimeError);
  const nb::object input_error = add_exception<InputError>(module, "InputError", error);
  add_exception<UnsupportedError>(module, "UnsupportedError", input_error);

  for (const auto& [name, bind] : submodules()) {
    nb::module_ submodule = module.def_submodule(name.c_str());
    bind(submodule);
  }
}

}  // namespace sluice::python
