// The cpu backend runs a group's threads in one fixed order, in which a missing barrier gives wrong
// numbers without any sign. This samples a user's kernel for such races before its first launch.
#pragma once

#include "core/call.h"
#include "host_abi.h"

namespace jaxmps {

// Throws if the kernel races. It changes none of the call's buffers, and does nothing for a kernel
// that has passed before with this size of threadgroup.
void check_for_races(const Call& call, const Launch& launch, const HostKernel& kernel);

}  // namespace jaxmps
