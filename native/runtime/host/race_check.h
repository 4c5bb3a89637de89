// The cpu backend runs a threadgroup's threads in one fixed order, so a missing barrier would
// silently give wrong numbers. This check runs a sample of a user's kernel in two orders before its
// first launch.
#pragma once

#include "core/call.h"
#include "host_abi.h"

namespace jaxmps {

// Throws if the kernel races. It changes none of the call's buffers, and does nothing for a kernel
// that has passed before with this size of threadgroup.
void check_for_races(const Call& call, const Launch& launch, const HostKernel& kernel);

}  // namespace jaxmps
