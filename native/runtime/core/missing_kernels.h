// Loads kernels that a saved program launches but that this process does not have yet.
#pragma once

#include <functional>

#include "core/plan.h"

namespace jaxmps {

// Python supplies these callbacks. Each adds the kernel to the registry if it has it, and throws a
// Failure if loading it fails.
using SourceLoader = std::function<void(const std::string& backend, std::string_view source,
                                        std::string_view variant, std::string_view text)>;
using DefinitionLoader =
    std::function<void(const std::string& backend, std::string_view definition)>;

void set_source_loader(SourceLoader loader);
void set_definition_loader(DefinitionLoader loader);

// Loads a user's kernel from its definition, or another release's kernel from its text. It does
// nothing if there is neither.
void load_missing_kernel(const std::string& backend, const Launch& launch);

}  // namespace jaxmps
