// Runs plans on an Apple GPU.
#pragma once

#include "core/call.h"

namespace jaxmps::mtl {

// Compiles the plan's kernels, and throws unless the GPU can launch them.
void prepare(const Plan& plan);

// Returns once the results are in the call's buffers.
void run(const Call& call);

}  // namespace jaxmps::mtl
