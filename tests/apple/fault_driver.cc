// Exercises the fibers and the fault handlers on arm64, for test_neon.py, which runs it under
// qemu. Prints a line for each outcome.
#include <dlfcn.h>
#include <ucontext.h>

#include <cstring>
#include <iostream>

#include "host/fault.h"
#include "host/fiber.h"

using namespace jaxmps;

namespace {

size_t zeroed_bytes = 0;
volatile int zero = 0, result;

int recurse(int depth) {
  volatile char frame[1024];
  frame[0] = zero;
  return depth == 0 ? 0 : recurse(depth - 1) + frame[0] + 1;
}

void run(const char* name, void (*function)()) {
  const FaultHandlers handlers;
  Fiber fiber(function);
  try {
    trap_faults(handlers, name, [&] { fiber.resume(); });
    std::cout << name << " gives " << result << "\n";
  } catch (const Fault& fault) {
    std::cout << fault.what() << "\n";
  }
}

}  // namespace

// Like Apple's, it zeroes the stack that it is given.
extern "C" void makecontext(ucontext_t* context, void (*function)(), int, ...) noexcept {
  std::memset(context->uc_stack.ss_sp, 0, context->uc_stack.ss_size);
  zeroed_bytes = context->uc_stack.ss_size;
  reinterpret_cast<decltype(&makecontext)>(dlsym(RTLD_NEXT, "makecontext"))(context, function, 0);
}

int main() {
  run("trap", [] { __builtin_trap(); });
  run("division", [] { result = (zero + 7) / zero; });
  for (int i = 0; i < 2; ++i) run("overflow", [] { result = recurse(1 << 20); });
  run("recursion", [] { result = recurse(200); });
  std::cout << zeroed_bytes << " bytes zeroed\n";
}
