#include "core/missing_kernels.h"

namespace jaxmps {
namespace {

// Set once, at import. Never destroyed: XLA's threads can outlive static destructors.
SourceLoader& source_loader = *new SourceLoader;
DefinitionLoader& definition_loader = *new DefinitionLoader;

}  // namespace

void set_source_loader(SourceLoader loader) { source_loader = std::move(loader); }

void set_definition_loader(DefinitionLoader loader) { definition_loader = std::move(loader); }

void load_missing_kernel(const std::string& backend, const Launch& launch) {
  if (launch.definition.empty()) {
    source_loader(backend, launch.source, launch.variant, launch.text);
  } else {
    definition_loader(backend, launch.definition);
  }
}

}  // namespace jaxmps
