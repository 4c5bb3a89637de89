// The Apple GPU of this process: its queue, its limits and the kernels compiled for it.
#pragma once

#include <mutex>
#include <unordered_map>

#include "metal/metal_api.h"

namespace jaxmps::mtl {

struct Pipeline {
  Owned state;
  UInt max_threads;  // Metal skips a larger threadgroup without an error
  UInt static_memory;
  bool takes_memory;  // whether the kernel has a [[threadgroup(0)]] argument
};

// This class is thread-safe. Its methods need an autorelease pool.
class Gpu {
 public:
  explicit Gpu(const Api& api);

  // Compiles the kernel on first use. Failures are not cached.
  const Pipeline& pipeline(const Launch& launch);

  // Allocates a buffer that the CPU shares. `purpose` appears in the error message.
  Owned new_buffer(UInt bytes, UInt options, const std::string& purpose) const;

  const Api& api;
  const UInt newest_language;
  const Owned device;
  const Owned queue;
  const std::string name;
  const UInt max_buffer_bytes;
  const UInt max_threadgroup_bytes;
  const Owned placeholder;  // for slots that a launch never accesses, which must still be bound

 private:
  struct Entry {
    std::mutex compiling;
    std::unique_ptr<Pipeline> pipeline;
  };

  Pipeline compile(const Launch& launch) const;

  std::mutex mutex_;
  std::unordered_map<std::string, Entry> pipelines_;
};

// Opens the GPU on first use. That must not happen at import, because Metal does not survive a
// fork.
std::shared_ptr<Gpu> open_gpu();

// For tests: closes the GPU, and from now on loads this library in place of Apple's.
void substitute_frameworks(const std::string& path);

}  // namespace jaxmps::mtl
