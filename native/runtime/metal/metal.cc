// The metal backend's handler. To XLA it is CPU code that returns when the GPU has finished.
#include "core/ffi_call.h"
#include "core/handlers.h"
#include "metal/metal_launch.h"

namespace jaxmps {
namespace {

ffi::Error execute(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view plan) {
  return report_failures([&] { mtl::run(bind_call(plan, operands, results)); });
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxmps_metal_execute, execute,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("plan"));

}  // namespace jaxmps
