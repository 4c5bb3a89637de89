// Turns a kernel's bad memory access or trap into an exception. On x86-64 an integer division by
// zero traps too; on arm64 it gives 0.
#pragma once

#include <functional>

#include "core/plan.h"

namespace jaxmps {

struct Fault : Failure {
  Fault(const std::string& message, bool is_access, const void* address)
      : Failure(message), is_access(is_access), address(address) {}
  bool is_access;
  const void* address;  // null if it is not known
};

// Installs handlers for those signals for as long as any instance exists. A fault outside
// `trap_faults` is passed on to the previous handler.
class FaultHandlers {
 public:
  FaultHandlers();
  ~FaultHandlers();
  FaultHandlers(const FaultHandlers&) = delete;
};

// Throws a Fault if `body` faults. No destructors run for its stack frames, so they must own
// nothing.
void trap_faults(const FaultHandlers&, std::string_view kernel, const std::function<void()>& body);

}  // namespace jaxmps
