// The cuda backend: kernels compiled by NVRTC and enqueued on XLA's stream.
#include <algorithm>
#include <deque>
#include <future>
#include <mutex>
#include <unordered_map>

#include "core/ffi_call.h"
#include "core/handlers.h"
#include "core/registry.h"
#include "core/shared_library.h"
#include "cuda/nvrtc.h"

namespace jaxmps {
namespace {

using Stream = struct OpaqueStream*;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;

constexpr int kComputeCapabilityMajor = 75;
constexpr int kComputeCapabilityMinor = 76;
// A kernel must opt in to use more threadgroup memory than this.
constexpr uint32_t kUsualThreadgroupBytes = 48 << 10;
constexpr int kDeviceMaxThreadgroupBytes = 97;
constexpr int kFunctionMaxThreadgroupBytes = 8;
constexpr uint64_t kMaxGridY = 65535;
constexpr uintptr_t kWideLoadBytes = 16;

// These let a kernel start before the previous one has finished; see compat/cuda_launch.h. Older
// drivers cannot capture such a launch in a CUDA graph.
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kEarlyStartArchitecture = 90;
constexpr int kEarlyStartDriver = 12030;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned groups[3];
  unsigned threads[3];
  unsigned threadgroup_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver : SharedLibrary {
  Driver() : SharedLibrary("libcuda.so.1") {}

#define JAXMPS_IMPORT(name, ...) \
  int (*const name)(__VA_ARGS__) = function<int(__VA_ARGS__)>("cu" #name)
  JAXMPS_IMPORT(GetErrorString, int, const char**);
  JAXMPS_IMPORT(StreamGetCtx, Stream, Context*);
  JAXMPS_IMPORT(CtxPushCurrent_v2, Context);
  JAXMPS_IMPORT(CtxPopCurrent_v2, Context*);
  JAXMPS_IMPORT(CtxGetDevice, int*);
  JAXMPS_IMPORT(DeviceGetAttribute, int*, int, int);
  JAXMPS_IMPORT(ModuleLoadData, Module*, const void*);
  JAXMPS_IMPORT(ModuleGetFunction, Function*, Module, const char*);
  JAXMPS_IMPORT(FuncSetAttribute, Function, int, int);
  JAXMPS_IMPORT(DriverGetVersion, int*);
  JAXMPS_IMPORT(LaunchKernelEx, const LaunchConfig*, Function, void**, void**);
#undef JAXMPS_IMPORT
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

void check(int status, std::string_view doing) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().GetErrorString(status, &text);
  throw Failure("CUDA failed at " + std::string(doing) + ": " + (text ? text : "unknown error"));
}

// Makes a stream's context current for a scope.
struct CurrentContext {
  explicit CurrentContext(Stream stream) {
    check(driver().StreamGetCtx(stream, &context), "finding the stream's context");
    check(driver().CtxPushCurrent_v2(context), "entering the stream's context");
  }
  ~CurrentContext() { driver().CtxPopCurrent_v2(&context); }
  CurrentContext(const CurrentContext&) = delete;

  Context context = nullptr;
};

int device_attribute(int attribute) {
  int device = 0, value = 0;
  check(driver().CtxGetDevice(&device), "finding the device");
  check(driver().DeviceGetAttribute(&value, attribute, device), "reading the device");
  return value;
}

int current_architecture() {
  return 10 * device_attribute(kComputeCapabilityMajor) + device_attribute(kComputeCapabilityMinor);
}

// Opts in to the device's maximum, because other launches of the function may need more than this
// one.
void allow_threadgroup_memory(Function function, const Launch& launch) {
  if (launch.threadgroup_bytes <= kUsualThreadgroupBytes) return;
  check(driver().FuncSetAttribute(function, kFunctionMaxThreadgroupBytes,
                                  device_attribute(kDeviceMaxThreadgroupBytes)),
        "asking for threadgroup memory");
}

bool supports_early_start() {
  int version = 0;
  check(driver().DriverGetVersion(&version), "reading the driver's version");
  return version >= kEarlyStartDriver && current_architecture() >= kEarlyStartArchitecture;
}

struct LoadedPlan {
  std::vector<Function> functions;  // one for each launch
  bool early_start;
};

// A thread-safe map that never holds its lock while it makes a value. Holding it could deadlock: a
// call into the driver can wait for a GPU that is in a collective, and that collective can be
// waiting for another GPU whose thread needs this map. Two threads may therefore make the same
// value, and the first one is kept.
template <typename Scope, typename Value>
class SharedCache {
 public:
  template <typename Make>
  const Value& find_or_make(Scope scope, std::string_view key, Make make) {
    {
      const std::lock_guard lock(mutex_);
      const auto& known = values_[scope];
      if (const auto found = known.find(key); found != known.end()) return found->second;
    }
    Value made = make();
    const std::lock_guard lock(mutex_);
    return values_[scope].try_emplace(keys_.emplace_back(key), std::move(made)).first->second;
  }

 private:
  std::mutex mutex_;
  std::deque<std::string> keys_;  // owns the strings that the maps' keys point into
  std::unordered_map<Scope, std::unordered_map<std::string_view, Value>> values_;
};

// Compiles each kernel once per architecture, and loads it once per context.
class KernelCache {
 public:
  const LoadedPlan& find_or_load(std::string_view text, Context context) {
    return plans_.find_or_make(context, text, [&] {
      const Plan plan = parse_plan(text);
      const int architecture = current_architecture();
      precompile(plan, architecture);
      LoadedPlan loaded{{}, supports_early_start()};
      for (const Launch& launch : plan.launches) {
        loaded.functions.push_back(functions_.find_or_make(context, key(launch), [&] {
          return load(cubin(launch, architecture).get(), std::string(launch.kernel));
        }));
        allow_threadgroup_memory(loaded.functions.back(), launch);
      }
      return loaded;
    });
  }

  // Compiles the plan's kernels in parallel.
  void precompile(const Plan& plan, int architecture) {
    std::vector<std::future<void>> pending;
    for (const Launch& launch : plan.launches) {
      pending.push_back(
          std::async(std::launch::async, [code = cubin(launch, architecture)] { code.wait(); }));
    }
    for (const auto& compiling : pending) compiling.wait();
  }

 private:
  static std::string key(const Launch& launch) {
    return launch.key()
        .append(" ")
        .append(launch.options)
        .append(" ")
        .append(std::to_string(launch.threads_bound()));
  }

  // The future is deferred: the first thread that waits for it compiles the kernel. A duplicate
  // that the cache discards therefore costs nothing.
  std::shared_future<std::string> cubin(const Launch& launch, int architecture) {
    return cubins_.find_or_make(architecture, key(launch), [&] {
      return std::async(std::launch::deferred, compile_cubin, program_text("cuda", launch),
                        architecture, launch.fast_math)
          .share();
    });
  }

  static Function load(const std::string& cubin, const std::string& name) {
    Module module = nullptr;
    Function function = nullptr;
    check(driver().ModuleLoadData(&module, cubin.data()), "loading " + name);
    check(driver().ModuleGetFunction(&function, module, name.c_str()), "finding " + name);
    return function;
  }

  SharedCache<int, std::shared_future<std::string>> cubins_;
  SharedCache<Context, Function> functions_;
  SharedCache<Context, LoadedPlan> plans_;
};

KernelCache& kernel_cache() {
  static auto* instance = new KernelCache;
  return *instance;
}

void enqueue(const Call& call, const LoadedPlan& loaded, size_t index, uint64_t first_item,
             unsigned items, Stream stream) {
  const Launch& launch = call.plan.launches[index];
  // CUDA takes the address of each argument, and the parameter struct is passed by value.
  Arguments pointers = call.arguments(launch, first_item);
  Arguments addresses{};
  for (size_t i = 0; i < launch.slots.size(); ++i) {
    addresses[i] = launch.slots[i] == kParamsSlot ? pointers[i] : &pointers[i];
  }
  // A user's kernel does not call `await_inputs`, so it must not start early.
  const bool starts_early = loaded.early_start && !launch.grid;
  const LaunchAttribute early_start{kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{{launch.threadgroups, items, 1},
                            {launch.threads, 1, 1},
                            launch.threadgroup_bytes,
                            stream,
                            &early_start,
                            starts_early ? 1u : 0u};
  check(driver().LaunchKernelEx(&config, loaded.functions[index], addresses.data(), nullptr),
        launch.kernel);
}

void run(const Call& call, std::string_view plan, Stream stream) {
  for (const Buffer& buffer : call.buffers) {
    if (reinterpret_cast<uintptr_t>(buffer.data) % kWideLoadBytes != 0) {
      throw Failure("a buffer is not aligned to 16 bytes");
    }
  }
  const CurrentContext current(stream);
  const LoadedPlan& loaded = kernel_cache().find_or_load(plan, current.context);
  // CUDA limits a grid's y axis, so many items take several grids. The limit is a multiple of 16,
  // which keeps each grid's first item aligned for wide loads.
  const uint64_t limit = kMaxGridY / kWideLoadBytes * kWideLoadBytes;
  for (uint64_t first = 0; first < call.items; first += limit) {
    const auto items = static_cast<unsigned>(std::min(limit, call.items - first));
    for (size_t i = 0; i < loaded.functions.size(); ++i) {
      enqueue(call, loaded, i, first, items, stream);
    }
  }
}

// Loading happens here so that the execute stage only enqueues, and can be captured in a graph.
ffi::Error initialize(Stream stream, ffi::RemainingArgs, ffi::RemainingRets,
                      std::string_view plan) {
  return report_failures([&] {
    const CurrentContext current(stream);
    kernel_cache().find_or_load(plan, current.context);
  });
}

ffi::Error execute(Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   std::string_view plan) {
  return report_failures([&] { run(bind_call(plan, operands, results), plan, stream); });
}

template <ffi::ExecutionStage stage>
auto binding() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::PlatformStream<Stream>>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("plan");
}

}  // namespace

void precompile_cuda(const std::string& plan, int architecture) {
  kernel_cache().precompile(parse_plan(plan), architecture);
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmps_cuda_initialize, initialize,
                              binding<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxmps_cuda_execute, execute,
                              binding<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jaxmps
