// The FFI handlers, and the backends' functions that Python calls.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

extern "C" {
XLA_FFI_Error* jaxmps_cpu_instantiate(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_cpu_execute(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_simulator_instantiate(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_simulator_execute(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_metal_instantiate(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_metal_execute(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_cuda_initialize(XLA_FFI_CallFrame*);
XLA_FFI_Error* jaxmps_cuda_execute(XLA_FFI_CallFrame*);
}

namespace jaxmps {

// Returns the instruction sets that this processor supports, best first.
std::vector<std::string> instruction_sets();

// Compiles a plan's kernels ahead of time. Any failure is reported later, by the plan's first run.
void precompile_cuda(const std::string& plan, int architecture);

}  // namespace jaxmps
