// Memory in which an out-of-bounds access is detected and cannot corrupt anything else.
#pragma once

#include <string>

#include "core/plan.h"

namespace jaxmps {

// The data lies between two fences, which are wide ranges of addresses that fault. The gap after
// the data is at most 15 bytes, and the gap before it is at most a page. Both are poisoned.
class GuardedMemory {
 public:
  // `name` appears in error messages.
  GuardedMemory(std::string name, size_t bytes, size_t element_bytes = 1);
  ~GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;

  char* data() const { return data_; }
  size_t size() const { return bytes_; }

  void fill(unsigned char poison);
  // Throws if a gap has been written since `fill`.
  void check_gaps(std::string_view kernel) const;
  // Throws a specific error if a faulting address is in this memory's fences.
  void claim_fault(std::string_view kernel, const void* address) const;

 private:
  [[noreturn]] void report(std::string_view kernel, const char* verb, const char* address) const;

  std::string name_;
  size_t bytes_;
  size_t element_bytes_;
  size_t fence_bytes_;
  char* begin_;  // of the accessible pages
  char* data_;
  char* end_;
  char gap_poison_ = 0;
};

}  // namespace jaxmps
