#if defined(__APPLE__)
// macOS has ucontext, but declares it only on request and marks it deprecated.
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
#endif

#include "threadgroup.h"

#include <ucontext.h>

#include <memory>

#include "plan.h"

namespace jaxmps {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr int kFinished = -1;

struct Fiber {
  ucontext_t context;
  HostThread thread;
  int barrier_line;  // where it waits, or kFinished
  alignas(64) char stack[kStackBytes];
};

struct Scheduler {
  ucontext_t context;
  std::vector<std::unique_ptr<Fiber>> fibers;  // kept, so that stacks are allocated once
  Fiber* running;
  const HostKernel* kernel;
  void* const* arguments;
};

thread_local Scheduler scheduler;

void wait_at_barrier(int line) {
  scheduler.running->barrier_line = line;
  swapcontext(&scheduler.running->context, &scheduler.context);
}

void fiber_main() {
  scheduler.kernel->run(scheduler.arguments, &scheduler.running->thread);
  scheduler.running->barrier_line = kFinished;
}

void start(Fiber& fiber, const HostThread& group, uint32_t index) {
  fiber.thread = group;
  fiber.thread.thread_position_in_threadgroup[0] = index;
  fiber.thread.barrier = wait_at_barrier;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack;
  fiber.context.uc_stack.ss_size = kStackBytes;
  fiber.context.uc_link = &scheduler.context;
  makecontext(&fiber.context, fiber_main, 0);
}

std::string describe(size_t index) {
  const int line = scheduler.fibers[index]->barrier_line;
  return "thread " + std::to_string(index) +
         (line == kFinished ? " has finished" : " waits at line " + std::to_string(line));
}

}  // namespace

void run_threadgroup(const HostKernel& kernel, void* const* arguments, const HostThread& group,
                     const std::vector<uint32_t>& order) {
  scheduler.kernel = &kernel;
  scheduler.arguments = arguments;
  auto& fibers = scheduler.fibers;
  while (fibers.size() < order.size()) fibers.emplace_back(new Fiber);
  for (const uint32_t index : order) start(*fibers[index], group, index);
  do {
    for (const uint32_t index : order) {
      scheduler.running = fibers[index].get();
      swapcontext(&scheduler.context, &scheduler.running->context);
    }
    for (size_t index = 1; index < order.size(); ++index) {
      if (fibers[index]->barrier_line != fibers[0]->barrier_line) {
        throw Failure("only some threads reach a barrier: " + describe(0) + " while " +
                      describe(index));
      }
    }
  } while (fibers[0]->barrier_line != kFinished);
}

}  // namespace jaxmps
