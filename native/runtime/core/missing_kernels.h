// Kernels that a saved program launches and this process does not have yet.
#pragma once

#include <functional>

#include "core/plan.h"

namespace jaxmps {

// Python supplies these. Each adds kernels to the registry, if it can, or throws a Failure.
using SourceLoader = std::function<void(const std::string& backend, std::string_view source,
                                        std::string_view variant, std::string_view text)>;
using DefinitionLoader =
    std::function<void(const std::string& backend, std::string_view definition)>;

void set_source_loader(SourceLoader loader);
void set_definition_loader(DefinitionLoader loader);

// Loads a user's kernel from its definition, or another release's from its text. It is no error if
// there is neither.
void load_missing_kernel(const std::string& backend, const Launch& launch);

}  // namespace jaxmps
