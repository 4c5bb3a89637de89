// The kernels that Python has registered: compiled libraries for the host, and source text for
// GPUs.
#pragma once

#include "core/plan.h"
#include "host_abi.h"

namespace jaxmps {

// Adds a library's kernels to a backend, replacing any with the same keys.
void load_host_kernels(const std::string& backend, const std::string& path);

// Throws if the kernel is unknown or the launch does not fit its signature.
const HostKernel& find_host_kernel(const std::string& backend, const Launch& launch);

void register_source(const std::string& backend, const std::string& source, std::string text);

// Returns the text to compile for a launch: macros that select and specialise the kernel, followed
// by the registered source. Exported programs hold sources that rely on these macros, so none may
// be removed.
std::string program_text(const std::string& backend, const Launch& launch);

}  // namespace jaxmps
