// The fortified longjmp refuses to jump from one stack to another.
#undef _FORTIFY_SOURCE

#if defined(__APPLE__)
// macOS has ucontext, but declares it only on request and marks it deprecated.
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
#endif

#include "host/fiber.h"

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <utility>

#include "core/plan.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define JAXMPS_ASAN
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(JAXMPS_ASAN)
#include <sanitizer/asan_interface.h>
#define JAXMPS_TELL_ASAN(call) call
#else
#define JAXMPS_TELL_ASAN(call)
#endif

namespace jaxmps {

// setcontext makes a system call, so it is used only to enter the stack for the first time.
// _longjmp does every later switch.
struct Fiber::State {
  static constexpr size_t kStackBytes = 384 << 10;
  static constexpr size_t kGuardBytes = 256 << 10;
  // Apple's makecontext zeroes the whole stack that it is given, which would make 384 MiB resident
  // for one large threadgroup. So it is given only the top part, and the stack grows on below that.
  static constexpr size_t kDeclaredBytes = 16 << 10;
  static inline thread_local State* running;

  void (*function)();
  char* mapping;
  bool entered;
  ucontext_t context;
  jmp_buf inside, outside;
  const void* outer_stack;
  size_t outer_stack_bytes;

  char* stack() const { return mapping + kGuardBytes; }

  void enter() {
    entered = true;
    getcontext(&context);
    context.uc_stack.ss_sp = stack() + kStackBytes - kDeclaredBytes;
    context.uc_stack.ss_size = kDeclaredBytes;
    context.uc_link = nullptr;
    makecontext(&context, main, 0);
    setcontext(&context);
  }

  static void main() {
    State& self = *running;
    JAXMPS_TELL_ASAN(
        __sanitizer_finish_switch_fiber(nullptr, &self.outer_stack, &self.outer_stack_bytes));
    while (true) {
      self.function();
      self.pause();
    }
  }

  void pause() {
    [[maybe_unused]] void* frames = nullptr;
    if (_setjmp(inside) == 0) {
      JAXMPS_TELL_ASAN(__sanitizer_start_switch_fiber(&frames, outer_stack, outer_stack_bytes));
      _longjmp(outside, 1);
    }
    JAXMPS_TELL_ASAN(__sanitizer_finish_switch_fiber(frames, &outer_stack, &outer_stack_bytes));
  }
};

Fiber::Fiber(void (*function)()) : state_(new State{}) {
  void* mapping = mmap(nullptr, State::kGuardBytes + State::kStackBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw Failure("out of memory for the stacks of a threadgroup");
  mprotect(mapping, State::kGuardBytes, PROT_NONE);
  state_->mapping = static_cast<char*>(mapping);
  state_->function = function;
}

Fiber::~Fiber() {
  JAXMPS_TELL_ASAN(__asan_unpoison_memory_region(state_->stack(), State::kStackBytes));
  munmap(state_->mapping, State::kGuardBytes + State::kStackBytes);
}

void Fiber::resume() {
  [[maybe_unused]] void* frames = nullptr;
  State::running = state_.get();
  if (_setjmp(state_->outside) == 0) {
    JAXMPS_TELL_ASAN(__sanitizer_start_switch_fiber(&frames, state_->stack(), State::kStackBytes));
    if (state_->entered) _longjmp(state_->inside, 1);
    state_->enter();
  }
  JAXMPS_TELL_ASAN(__sanitizer_finish_switch_fiber(frames, nullptr, nullptr));
  State::running = nullptr;
}

void Fiber::note_escape() {
  [[maybe_unused]] const State* left = std::exchange(State::running, nullptr);
  JAXMPS_TELL_ASAN(if (left) {
    __sanitizer_start_switch_fiber(nullptr, left->outer_stack, left->outer_stack_bytes);
    __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
    __asan_unpoison_memory_region(left->outer_stack, left->outer_stack_bytes);
  });
}

void Fiber::pause() { state_->pause(); }

}  // namespace jaxmps
