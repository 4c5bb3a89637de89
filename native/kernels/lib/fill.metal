// Sets every element of a buffer to one value, whatever its dtype.
#include "library.h"

struct FillParams {
  ulong bytes;
  ulong pattern;  // the value's bits, repeated to eight bytes
  uint threads;   // in each threadgroup
  uint words;     // how many 8-byte words each thread writes
};

// Each item must be aligned to eight bytes.
kernel void fill(constant FillParams& p [[buffer(0)]], device uchar* buffer [[buffer(1)]],
                 uint3 threadgroup_position [[threadgroup_position_in_grid]],
                 uint thread_index [[thread_index_in_threadgroup]]) {
  buffer += threadgroup_position.y * p.bytes;
  const ulong start = ulong(threadgroup_position.x) * p.threads * p.words;
  const ulong limit = min(start + p.threads * p.words, p.bytes / 8);
  for (ulong word = start + thread_index; word < limit; word += p.threads) {
    ((device ulong*)buffer)[word] = p.pattern;
  }
  // One thread writes the bytes after the last whole word.
  if (threadgroup_position.x != 0 || thread_index != 0) return;
  for (ulong byte = p.bytes / 8 * 8; byte < p.bytes; ++byte) {
    buffer[byte] = uchar(p.pattern >> (byte % 8 * 8));
  }
}
