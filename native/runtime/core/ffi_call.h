// The first and last steps of every FFI handler: checking XLA's buffers, and reporting failures.
#pragma once

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxmps {

namespace ffi = xla::ffi;

// Throws unless every operand and result has the type and size that the plan states.
Call bind_call(std::string_view plan, ffi::RemainingArgs operands, ffi::RemainingRets results);

// Converts an exception into an FFI error, because no exception may propagate into XLA.
template <typename Body>
ffi::Error report_failures(Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error(ffi::ErrorCode::kFailedPrecondition, std::string("jaxmps: ") + error.what());
  }
}

}  // namespace jaxmps
