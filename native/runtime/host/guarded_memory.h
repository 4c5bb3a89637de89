// Memory in which an access out of bounds is noticed and harms nothing else.
#pragma once

#include <string>

#include "core/plan.h"

namespace jaxmps {

// The data ends at most 15 bytes before a wide range of addresses that fault, and starts at most a
// page after another. The gaps are poisoned.
class GuardedMemory {
 public:
  // `name` is how errors speak of it.
  GuardedMemory(std::string name, size_t bytes, size_t element_bytes = 1);
  ~GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;

  char* data() const { return data_; }
  size_t size() const { return bytes_; }

  void fill(unsigned char poison);
  // Throws if a gap has been written since `fill`.
  void check_gaps(std::string_view kernel) const;
  // Throws if the address of a fault belongs to this memory's surroundings.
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
