// The FFI handlers, and what Python asks of each backend.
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

// The instruction sets that this processor runs, best first.
std::vector<std::string> instruction_sets();

// Compiles a plan's kernels ahead of its first run, which reports any failure.
void precompile_cuda(const std::string& plan, int architecture);

}  // namespace jaxmps
