// A stack of its own on which a function runs, and can pause.
#pragma once

#include <memory>

namespace jaxmps {

class Fiber {
 public:
  explicit Fiber(void (*function)());
  ~Fiber();

  // Runs the function until it pauses or returns. After a return, the next call starts it again.
  void resume();
  // Called by the function: makes `resume` return.
  void pause();
  // Call this after a jump that may have left a running fiber. That fiber cannot be resumed.
  static void note_escape();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace jaxmps
