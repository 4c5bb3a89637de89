// Runs the threads of a threadgroup as fibers, so that barriers and SIMD calls mean what they do on
// a GPU.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "host/fault.h"
#include "host/guarded_memory.h"
#include "host_abi.h"

namespace jaxmps {

// Runs the threadgroups of one launch, one after another, on the thread that constructed it.
class ThreadgroupRunner {
 public:
  // Each thread in `order` runs alone until it must wait for others. If there is a `poison`,
  // threadgroup memory starts filled with it. If `is_strict`, inactive lanes hold the poison too,
  // and it is an error for a thread to finish while others wait at a barrier, which GPUs tolerate.
  ThreadgroupRunner(const HostKernel& kernel, const Launch& launch, void* const* arguments,
                    uint32_t items, std::vector<uint32_t> order,
                    std::optional<unsigned char> poison = {}, bool is_strict = false);

  // `index` numbers the threadgroups across all items. Throws if the kernel faults or misuses a
  // barrier.
  void run(const FaultHandlers& handlers, uint64_t index);

 private:
  enum class State { kReady, kAtExchange, kAtJoin, kAtBarrier, kFinished, kAbsent };

  struct Thread {
    State state;
    uint32_t position;  // of its join
    const char* file;   // of its barrier or exchange
    int line;
    const void* value;  // what it passes to its exchange
    size_t value_bytes;

    bool is_with(const Thread& other) const { return file == other.file && line == other.line; }
  };

  struct Variable {
    Variable(const char* id, size_t bytes);
    const char* id;
    GuardedMemory memory;
  };

  static const ThreadgroupServices kServices;
  static void thread_main();
  static void wait(const Thread& how);

  void schedule();
  void resume(uint32_t thread);
  bool release_lanes(uint32_t begin, uint32_t end);
  bool release_barrier();
  void* variable(const char* name, size_t bytes);
  std::string describe(size_t thread) const;

  const HostKernel& kernel_;
  const Launch& launch_;
  void* const* arguments_;
  const std::vector<uint32_t> order_;
  std::vector<uint32_t> order_by_simd_group_;
  const std::optional<unsigned char> poison_;
  const bool is_strict_;
  HostThread group_;
  std::vector<Thread> threads_;
  std::vector<SimdValues> exchanged_;  // per SIMD group
  std::deque<Variable> variables_;
  size_t variable_bytes_ = 0;
  uint32_t running_ = 0;
  std::string failure_;  // an error from a fiber, since no exception can leave its stack
};

}  // namespace jaxmps
