// A fiber runs a function on a stack of its own, so that the function can pause and resume.
#pragma once

#include <memory>

namespace jaxmps {

class Fiber {
 public:
  explicit Fiber(void (*function)());
  ~Fiber();

  // Runs the function until it pauses or returns. After a return, the next call starts it again.
  void resume();
  // The running function calls this to make `resume` return.
  void pause();
  // Call this after a jump that may have left a running fiber. That fiber cannot be resumed.
  static void note_escape();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace jaxmps
