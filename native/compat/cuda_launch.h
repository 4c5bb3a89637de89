// Overlaps a kernel's launch with the end of the one before it, on Hopper and later.
#pragma once

namespace compat {

// Waits for the kernel before to finish. The result is always true, but the compiler cannot know,
// so it moves no load above the wait.
inline bool await_inputs() {
  uint processors = 1;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; mov.u32 %0, %%nsmid;" : "=r"(processors) : : "memory");
  // Only our own next launch may be set up while this one runs. XLA's fusions read their inputs
  // with non-coherent loads, which may be scheduled above their wait (openxla/xla#43894).
#ifdef NEXT_LAUNCH_IS_OURS
  asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
  return processors != 0;
}

}  // namespace compat
