// The runtime's one call into Python.
#pragma once

#include "plan.h"

namespace jaxmps {

// Has Python translate the user's kernel that the launch carries, and add it to the registry.
void load_definition(const std::string& backend, const Launch& launch);

}  // namespace jaxmps
