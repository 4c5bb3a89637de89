#include "missing_kernels.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

namespace nb = nanobind;

namespace jaxmps {

void load_missing_kernel(const std::string& backend, const Launch& launch) {
  const nb::gil_scoped_acquire lock;
  try {
    if (launch.definition.empty()) {
      const nb::object load = nb::module_::import_("jaxmps._runtime.exports").attr("load_source");
      load(backend, launch.source, launch.variant, launch.text);
    } else {
      const nb::object load = nb::module_::import_("jaxmps._custom.loader").attr("load_encoded");
      load(backend, launch.definition);
    }
  } catch (const nb::python_error& error) {
    throw Failure(nb::str(error.value()).c_str());
  }
}

}  // namespace jaxmps
