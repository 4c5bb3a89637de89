// The contract between the runtime and a library of kernels compiled for the host.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace jaxmps {

// Where one thread is in its launch.
struct HostThread {
  uint32_t threadgroup_position_in_grid[3];
  uint32_t threadgroups_per_grid[3];
  uint32_t thread_position_in_threadgroup[3];
  uint32_t threads_per_threadgroup[3];
  void* threadgroup_memory;
  // Returns once the whole threadgroup has reached the barrier on that source line.
  void (*barrier)(int line);
};

struct HostKernel {
  const char* key;  // Launch::key(); null ends a table
  void (*run)(void* const* buffers, const HostThread* thread);
  uint32_t slots;
  uint32_t params_bytes;
};

// Each library exports `jaxmps_kernel_tables`: a null-terminated array of tables.
using HostKernelTables = const HostKernel* const*;

}  // namespace jaxmps
