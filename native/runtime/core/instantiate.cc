// Looks up a call's kernels while XLA builds its executable. The lookup may need Python, so it
// cannot wait for the call itself, which may run on one of XLA's threads while Python is shutting
// down.
#include "core/ffi_call.h"
#include "core/handlers.h"
#include "core/registry.h"

namespace jaxmps {
namespace {

auto instantiate(std::string backend) {
  return [backend](std::string_view plan) {
    return report_failures([&] {
      const Plan parsed = parse_plan(plan);
      for (const Launch& launch : parsed.launches) {
        if (backend == "metal") {
          program_text(backend, launch);
        } else {
          find_host_kernel(backend, launch);
        }
      }
    });
  };
}

auto binding() { return ffi::Ffi::BindInstantiate().Attr<std::string_view>("plan"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmps_cpu_instantiate, instantiate("cpu"), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmps_simulator_instantiate, instantiate("simulator"), binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmps_metal_instantiate, instantiate("metal"), binding());

}  // namespace jaxmps
