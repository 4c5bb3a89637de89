// Runs the threads of one threadgroup as fibers, so that barriers mean what they do on a GPU.
#pragma once

#include <vector>

#include "host_abi.h"

namespace jaxmps {

// Each thread in `order` runs alone as far as its next barrier. `group` gives all but the
// thread's own position. Throws if a barrier is reached by only some of the threads.
void run_threadgroup(const HostKernel& kernel, void* const* arguments, const HostThread& group,
                     const std::vector<uint32_t>& order);

}  // namespace jaxmps
