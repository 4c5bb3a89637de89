// Runs a launch with a GPU's geometry on the host, thread by thread.
#pragma once

#include "core/plan.h"
#include "host/conditions.h"
#include "host_abi.h"

namespace jaxmps {

void simulate_launch(const HostKernel& kernel, const Launch& launch, void* const* arguments,
                     uint32_t items, Conditions conditions);

}  // namespace jaxmps
