// Makes the buffers of one call visible to an Apple GPU. They are wrapped in place where Metal
// allows it, and copied otherwise.
#pragma once

#include "core/call.h"
#include "metal/metal_gpu.h"

namespace jaxmps::mtl {

struct Binding {
  Id buffer;
  UInt offset;
};

// Nothing is kept between calls, since XLA frees and reuses addresses.
class CallMemory {
 public:
  CallMemory(const Gpu& gpu, const Call& call);

  // `slot` is an index into the call's buffers, or kUnusedSlot.
  Binding binding(int slot) const;

  // Copies back the results that could not be wrapped. Call this after the GPU has finished.
  void read_back() const;

 private:
  // Whole pages, and the buffers that lie in them.
  struct Pages {
    uintptr_t begin;
    uintptr_t end;
    std::vector<size_t> buffers;
  };

  uint64_t bytes(size_t index) const { return call_.buffers[index].bytes; }
  std::vector<Pages> merged_pages() const;
  bool wrap(const Pages& pages);
  void stage(size_t index);

  const Gpu& gpu_;
  const Call& call_;
  std::vector<Owned> owned_;
  std::vector<Binding> bindings_;
  std::vector<size_t> staged_;
};

}  // namespace jaxmps::mtl
