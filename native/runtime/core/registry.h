// The kernels that Python has made known: compiled ones for the host, and text for GPUs.
#pragma once

#include "core/plan.h"
#include "host_abi.h"

namespace jaxmps {

// Adds a library's kernels to a backend, in place of any with the same keys.
void load_host_kernels(const std::string& backend, const std::string& path);

// Throws if the kernel is unknown or the launch does not fit its signature.
const HostKernel& find_host_kernel(const std::string& backend, const Launch& launch);

void register_source(const std::string& backend, const std::string& source, std::string text);

// What a GPU's compiler gets for a launch: macros that select and specialise the kernel, then the
// registered text. Exports hold texts that rely on these macros, so they must stay.
std::string program_text(const std::string& backend, const Launch& launch);

}  // namespace jaxmps
