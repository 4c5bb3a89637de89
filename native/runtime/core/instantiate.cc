// Finds a call's kernels while XLA builds its executable. That may need Python, which can already
// be shutting down when the call itself runs on one of XLA's threads.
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
