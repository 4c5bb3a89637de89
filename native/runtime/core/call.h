// A call is a plan together with the buffers that XLA passed, which have been checked against it.
#pragma once

#include <array>

#include "core/plan.h"

namespace jaxmps {

struct Buffer {
  char* data;
  uint64_t bytes;
  uint64_t item_stride;  // in bytes; 0 if shared
  uint32_t element_bytes;
};

using Arguments = std::array<void*, kMaxSlots>;

struct Call {
  Plan plan;
  std::vector<Buffer> buffers;  // in the order of plan.buffers
  uint64_t items;

  // Returns the kernel's arguments for a launch whose grid starts at `first_item`.
  Arguments arguments(const Launch& launch, uint64_t first_item) const {
    static char never_accessed;
    Arguments pointers{};
    for (size_t i = 0; i < launch.slots.size(); ++i) {
      const int slot = launch.slots[i];
      if (slot == kParamsSlot) {
        pointers[i] = const_cast<uint64_t*>(launch.params.data());
      } else if (slot == kUnusedSlot) {
        pointers[i] = &never_accessed;
      } else {
        pointers[i] = buffers[slot].data + first_item * buffers[slot].item_stride;
      }
    }
    return pointers;
  }
};

}  // namespace jaxmps
