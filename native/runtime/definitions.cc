#include "definitions.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

namespace nb = nanobind;

namespace jaxmps {

void load_definition(const std::string& backend, const Launch& launch) {
  const nb::gil_scoped_acquire lock;
  try {
    nb::module_::import_("jaxmps._custom.loader").attr("load_encoded")(backend, launch.definition);
  } catch (const nb::python_error& error) {
    throw Failure(nb::str(error.value()).c_str());
  }
}

}  // namespace jaxmps
