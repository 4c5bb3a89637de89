#include "core/registry.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "core/missing_kernels.h"

namespace jaxmps {
namespace {

struct Registry {
  std::shared_mutex mutex;
  std::unordered_map<std::string, const HostKernel*> host_kernels;
  std::unordered_map<std::string, std::string> sources;
};

// Never destroyed: XLA's threads can outlive static destructors.
Registry& registry() {
  static auto* instance = new Registry;
  return *instance;
}

[[noreturn]] void unknown_kernel(const std::string& backend, const Launch& launch) {
  throw Failure("unknown kernel '" + launch.key() + "' on the " + backend +
                " backend; a program from another version of jaxmps runs only if jax.export "
                "saved it");
}

// A program from a file or from the compilation cache can launch kernels that this process lacks.
template <typename Table>
void load_if_missing(const Table& table, const std::string& key, const std::string& backend,
                     const Launch& launch) {
  {
    const std::shared_lock lock(registry().mutex);
    if (table.count(key) != 0) return;
  }
  load_missing_kernel(backend, launch);
}

}  // namespace

void load_host_kernels(const std::string& backend, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* tables = library ? dlsym(library, "jaxmps_kernel_tables") : nullptr;
  if (!tables) throw Failure(std::string("cannot load kernels: ") + dlerror());
  const std::unique_lock lock(registry().mutex);
  for (auto table = static_cast<HostKernelTables>(tables); *table; ++table) {
    for (const HostKernel* kernel = *table; kernel->key; ++kernel) {
      registry().host_kernels[backend + " " + kernel->key] = kernel;
    }
  }
}

const HostKernel& find_host_kernel(const std::string& backend, const Launch& launch) {
  const std::string key = backend + " " + launch.key();
  load_if_missing(registry().host_kernels, key, backend, launch);
  const std::shared_lock lock(registry().mutex);
  const auto found = registry().host_kernels.find(key);
  if (found == registry().host_kernels.end()) unknown_kernel(backend, launch);
  const HostKernel& kernel = *found->second;
  if (kernel.slots != launch.slots.size() || kernel.params_bytes != launch.params_bytes) {
    throw Failure("the launch of " + std::string(launch.kernel) + " does not match its signature");
  }
  return kernel;
}

void register_source(const std::string& backend, const std::string& source, std::string text) {
  const std::unique_lock lock(registry().mutex);
  registry().sources[backend + " " + source] = std::move(text);
}

std::string program_text(const std::string& backend, const Launch& launch) {
  // Apple's library comes first, so that our macros cannot affect it.
  std::string text = backend == "metal" ? "#include <metal_stdlib>\n" : "";
  text.append("#define KERNEL_").append(launch.kernel).append("\n");
  text.append("#define FIXED_OPTIONS ").append(launch.options).append("\n");
  text.append("#define PARAMS_BYTES ").append(std::to_string(launch.params_bytes)).append("\n");
  if (backend == "cuda") {
    text.append("#define THREADS_BOUND " + std::to_string(launch.threads_bound()) + "\n");
  }
  for (std::string_view rest = launch.variant; !rest.empty();) {
    std::string definition(rest.substr(0, rest.find(';')));
    rest.remove_prefix(std::min(definition.size() + 1, rest.size()));
    std::replace(definition.begin(), definition.end(), '=', ' ');
    text.append("#define ").append(definition).append("\n");
  }
  const std::string key = backend + " " + std::string(launch.source);
  load_if_missing(registry().sources, key, backend, launch);
  const std::shared_lock lock(registry().mutex);
  const auto found = registry().sources.find(key);
  const std::string guard = "#ifdef KERNEL_" + std::string(launch.kernel) + "\n";
  if (found == registry().sources.end() || found->second.find(guard) == std::string::npos) {
    unknown_kernel(backend, launch);
  }
  return text + found->second;
}

}  // namespace jaxmps
