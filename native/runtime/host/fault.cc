// The fortified longjmp refuses to jump from one stack to another.
#undef _FORTIFY_SOURCE

#include "host/fault.h"

#include <setjmp.h>
#include <signal.h>

#include <memory>
#include <mutex>

#include "host/fiber.h"

namespace jaxmps {
namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};

std::mutex handlers_mutex;
int handlers_users = 0;
struct sigaction previous_actions[NSIG];

struct Trap {
  sigjmp_buf* target;
  int signal;
  const void* address;
};

thread_local Trap trap;

void on_signal(int signal, siginfo_t* info, void* context) {
  if (trap.target) {
    trap.signal = signal;
    trap.address = info->si_addr;
    siglongjmp(*trap.target, 1);
  }
  const struct sigaction& previous = previous_actions[signal];
  if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(signal, info, context);
  sigaction(signal, &previous, nullptr);
  raise(signal);
}

// An alternate stack, so that the handler can run after a stack overflow.
class SignalStack {
 public:
  SignalStack() {
    stack_t stack{};
    if (sigaltstack(nullptr, &stack) != 0 || !(stack.ss_flags & SS_DISABLE)) return;
    memory_.reset(new char[kBytes]);
    install(0);
  }
  ~SignalStack() {
    if (memory_) install(SS_DISABLE);
  }

 private:
  void install(int flags) {
    stack_t stack{};
    stack.ss_sp = memory_.get();
    stack.ss_size = kBytes;
    stack.ss_flags = flags;
    sigaltstack(&stack, nullptr);
  }

  static constexpr size_t kBytes = 128 << 10;
  std::unique_ptr<char[]> memory_;
};

const char* describe(int signal) {
  switch (signal) {
    case SIGFPE: return " divides an integer by zero";
    case SIGILL:  // a compiler's trap on x86-64; on arm64 it arrives as SIGTRAP
    case SIGTRAP: return " runs into undefined behaviour";
    default:
      return " accesses memory that is not its own, uses a misaligned vector or overflows its "
             "stack";
  }
}

}  // namespace

FaultHandlers::FaultHandlers() {
  const std::lock_guard lock(handlers_mutex);
  if (handlers_users++ != 0) return;
  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (const int signal : kSignals) sigaction(signal, &action, &previous_actions[signal]);
}

FaultHandlers::~FaultHandlers() {
  const std::lock_guard lock(handlers_mutex);
  if (--handlers_users != 0) return;
  for (const int signal : kSignals) sigaction(signal, &previous_actions[signal], nullptr);
}

void trap_faults(const FaultHandlers&, std::string_view kernel, const std::function<void()>& body) {
  thread_local const SignalStack signal_stack;
  struct Disarm {
    ~Disarm() { trap.target = nullptr; }
  } disarm;
  sigjmp_buf target;
  // Only a jump that restores the signal mask tells macOS that it has left the handler's stack.
  if (sigsetjmp(target, 1) != 0) {
    Fiber::note_escape();
    const bool is_access = trap.signal == SIGSEGV || trap.signal == SIGBUS;
    throw Fault(std::string(kernel) + describe(trap.signal), is_access,
                is_access ? trap.address : nullptr);
  }
  trap.target = &target;
  body();
}

}  // namespace jaxmps
