// The interface between the runtime and a library of kernels compiled for the host. Exported
// programs hold kernels that rely on it, so it may only be added to.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace jaxmps {

constexpr uint32_t kSimdWidth = 32;

// The values that the lanes of a SIMD group passed to one call.
struct SimdValues {
  uint32_t active;  // a bit per lane
  uint32_t lane;    // the lane of the thread that has just returned from the call
  alignas(32) unsigned char lanes[kSimdWidth][32];
};

// The runtime's functions that a user's kernel can call.
struct ThreadgroupServices {
  void (*barrier)(const char* file, int line);
  // Exchanges values between lanes. It returns once every lane on this path has called it. The
  // result is valid until the thread's next call to a service.
  const SimdValues* (*exchange)(const void* value, size_t bytes, const char* file, int line);
  // Blocks this lane until no other lane of its SIMD group is at an earlier position in the kernel.
  void (*join)(uint32_t position);
  // Returns the memory of a threadgroup variable. `name` is a literal whose address identifies it.
  void* (*variable)(const char* name, size_t bytes);
  // Declares that this thread is outside a partial threadgroup, so that no barrier waits for it.
  void (*leave)();
  // Ends the launch with an error. The message is the kernel's name followed by `what`. `file` may
  // be null.
  void (*fail)(const char* what, const char* file, int line);
};

// Where one thread is in its launch.
struct HostThread {
  uint32_t threadgroup_position_in_grid[3];
  uint32_t threadgroups_per_grid[3];
  uint32_t thread_position_in_threadgroup[3];
  uint32_t threads_per_threadgroup[3];
  void* threadgroup_memory;
  // Returns once the whole threadgroup has reached the barrier on that source line.
  void (*barrier)(int line);
  // Null if the kernel should run all the threads of its threadgroup in a plain loop.
  const ThreadgroupServices* services = nullptr;
};

struct HostKernel {
  const char* key;  // Launch::key(); null ends a table
  void (*run)(void* const* buffers, const HostThread* thread);
  uint32_t slots;
  uint32_t params_bytes;
  bool needs_services = false;
};

// Each library exports `jaxmps_kernel_tables`: a null-terminated array of tables.
using HostKernelTables = const HostKernel* const*;

}  // namespace jaxmps
