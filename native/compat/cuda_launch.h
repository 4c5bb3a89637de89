// Programmatic dependent launch: on Hopper and later, a kernel's launch overlaps the end of the
// previous kernel.
#pragma once

namespace compat {

// Waits for the previous kernel to finish. The result is always true, but the compiler cannot know
// that, so it cannot move a load above the wait.
inline bool await_inputs() {
  uint processors = 1;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%nsmid;" : "=r"(processors) : : "memory");
  // The next kernel may start early only if it is one of ours. XLA's fusions read their inputs with
  // non-coherent loads, which may be scheduled above their wait (openxla/xla#43894).
#ifdef NEXT_LAUNCH_IS_OURS
  asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
  return processors != 0;
}

}  // namespace compat
