// Overlaps a kernel's launch with the end of the one before it, on Hopper and later.
#pragma once

namespace compat {

// Lets the next kernel be set up while this one runs, and waits for the one before to finish. The
// result is always true, but the compiler cannot know, so it moves no load above the wait.
inline bool await_inputs() {
  uint processors = 1;
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 %0, %%nsmid;"
               : "=r"(processors)
               :
               : "memory");
#endif
  return processors != 0;
}

}  // namespace compat
