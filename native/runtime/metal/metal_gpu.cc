#include "metal/metal_gpu.h"

#include <unistd.h>

#include <atomic>

#include "core/registry.h"

namespace jaxmps::mtl {
namespace {

constexpr UInt kPlaceholderBytes = 4096;

#ifdef __APPLE__
constexpr bool kHasMetal = true;
#else
constexpr bool kHasMetal = false;
#endif

// The first macOS that has each version of the language. macOS 26 reports itself as 16 to a Python
// that was linked with an older SDK.
constexpr std::pair<long, UInt> kLanguages[] = {
    {27, kLanguage4_1}, {16, kLanguage4_0}, {15, kLanguage3_2}, {14, kLanguage3_1}};

UInt find_newest_language(const Api& api) {
  const Id process = api.process_info(api.runtime.find_class("NSProcessInfo"));
  if (!process) throw Failure("this system does not tell its version");
  for (const auto& [macos, language] : kLanguages) {
    if (api.is_at_least(process, {macos, 0, 0})) return language;
  }
  throw Failure("the kernels need macOS 14 or later");
}

// There are two ways to get a device. Either can fail where the other works, for example over SSH
// or in a virtual machine.
Owned find_device(const Api& api) {
  const Owned all = api.runtime.own(api.copy_all_devices());
  if (all && api.count(all.get()) != 0) return api.retain(api.object_at(all.get(), 0));
  Owned device = api.runtime.own(api.create_default_device());
  if (!device) throw Failure("Metal finds no GPU");
  return device;
}

Owned new_queue(const Api& api, Id device) {
  Owned queue = api.new_queue(device);
  if (!queue) throw Failure("Metal cannot make a command queue");
  return queue;
}

struct Process {
  std::atomic<pid_t> opened_by{0};
  std::mutex mutex;
  std::string substitute;
  const Api* api = nullptr;  // never freed, like the libraries that it points into
  std::shared_ptr<Gpu> gpu;
};

// Never destroyed: XLA's threads can outlive static destructors.
Process& process() {
  static auto* instance = new Process;
  return *instance;
}

}  // namespace

Gpu::Gpu(const Api& api)
    : api(api),
      newest_language(find_newest_language(api)),
      device(find_device(api)),
      queue(new_queue(api, device.get())),
      name(api.from_string(api.name(device.get()))),
      max_buffer_bytes(api.max_buffer_length(device.get())),
      max_threadgroup_bytes(api.max_threadgroup_memory(device.get())),
      // Hazard tracking would make calls on different threads wait for each other.
      placeholder(new_buffer(kPlaceholderBytes, kUntracked, "unused arguments")) {}

Owned Gpu::new_buffer(UInt bytes, UInt options, const std::string& purpose) const {
  Owned buffer = api.new_buffer(device.get(), bytes, kShared | options);
  if (!buffer || !api.contents(buffer.get())) {
    throw Failure("Metal is out of memory: it cannot allocate " + std::to_string(bytes) +
                  " bytes for " + purpose);
  }
  return buffer;
}

const Pipeline& Gpu::pipeline(const Launch& launch) {
  std::unique_lock lock(mutex_);
  Entry& entry = pipelines_[launch.key().append(" ").append(launch.options)];
  lock.unlock();
  const std::lock_guard compiling(entry.compiling);
  if (!entry.pipeline) entry.pipeline = std::make_unique<Pipeline>(compile(launch));
  return *entry.pipeline;
}

Pipeline Gpu::compile(const Launch& launch) const {
  const std::string kernel(launch.kernel);
  const std::string text = program_text("metal", launch);
  const Id allocated = api.alloc(api.runtime.find_class("MTLCompileOptions"));
  const Owned options = allocated ? api.init(allocated) : api.runtime.own(nullptr);
  if (!options) throw Failure("Metal cannot make compile options");
  // Both settings must be explicit: the default version depends on the SDK that Python was linked
  // with, and fast math is on by default. The built-in kernels use one fixed version, and users'
  // kernels get the newest, as in MLX.
  api.set_language(options.get(), launch.definition.empty() ? kLanguage3_1 : newest_language);
  api.set_fast_math(options.get(), launch.fast_math);

  // Warnings set the error too, so only nil means failure.
  Id error = nullptr;
  const Owned library = api.new_library(device.get(), api.to_string(text), options.get(), &error);
  if (!library) throw Failure("Metal cannot compile " + kernel + ": " + api.reason(error));
  const Owned function = api.new_function(library.get(), api.to_string(kernel));
  if (!function) throw Failure("Metal finds no kernel " + kernel + " in its compiled library");
  error = nullptr;
  Owned state = api.new_pipeline(device.get(), function.get(), &error);
  if (!state) {
    throw Failure("Metal cannot make a pipeline of " + kernel + ": " + api.reason(error));
  }
  const UInt max_threads = api.max_threads(state.get());
  const UInt static_memory = api.static_memory(state.get());
  return {std::move(state), max_threads, static_memory,
          text.find("[[threadgroup(0)]]") != std::string::npos};
}

std::shared_ptr<Gpu> open_gpu() {
  Process& shared = process();
  // Check this before taking the lock, which a fork may have copied while it was held.
  if (const pid_t opener = shared.opened_by; opener != 0 && opener != getpid()) {
    throw Failure("Metal does not work in a forked process; use the 'spawn' start method");
  }
  const std::lock_guard lock(shared.mutex);
  if (shared.gpu) return shared.gpu;
  if (!kHasMetal && shared.substitute.empty()) throw Failure("Metal exists only on macOS");
  shared.opened_by = getpid();
  if (!shared.api) shared.api = new Api(shared.substitute);
  const objc::AutoreleasePool pool(shared.api->runtime);
  shared.gpu = std::make_shared<Gpu>(*shared.api);
  return shared.gpu;
}

void substitute_frameworks(const std::string& path) {
  Process& shared = process();
  const std::lock_guard lock(shared.mutex);
  shared.gpu.reset();
  if (path != shared.substitute) shared.api = nullptr;
  shared.substitute = path;
}

}  // namespace jaxmps::mtl
