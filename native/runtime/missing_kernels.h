// The runtime's calls into Python.
#pragma once

#include "plan.h"

namespace jaxmps {

// Has Python add the launch's kernel to the registry: a user's from its definition, or another
// release's from its text. It is no error if there is neither.
void load_missing_kernel(const std::string& backend, const Launch& launch);

}  // namespace jaxmps
