// Runs a launch with a GPU's geometry on the host, thread by thread.
#pragma once

#include "core/plan.h"
#include "host_abi.h"

namespace jaxmps {

// What a GPU leaves undefined. A correct kernel gives the same bits under all conditions.
struct Conditions {
  unsigned char threadgroup_poison;
  bool reversed;  // take groups and threads in the opposite of the shuffled order
};

void simulate_launch(const HostKernel& kernel, const Launch& launch, void* const* arguments,
                     uint32_t items, Conditions conditions);

}  // namespace jaxmps
