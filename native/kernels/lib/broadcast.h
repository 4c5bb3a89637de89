// Reads an operand as if it had been broadcast to the full shape, without making that array.
#pragma once

#include "storage.h"

// How an operand broadcasts to the full shape, ordered from the cheapest to read to the most
// costly.
enum BroadcastKind : uint {
  kFull,       // it has the full shape
  kScalar,     // it has one element
  kInRuns,     // an ALIGNED pack is either adjacent elements of it, or copies of one
  kScattered,  // each element of a pack may come from anywhere
};

// The full shape, with adjacent axes merged into blocks, innermost first. The blocks alternate
// between axes that the operand has and axes along which it is broadcast.
struct Broadcast {
  ulong size;      // the number of elements in the operand
  ulong block[8];  // the number of elements in each block
  uint blocks;
  uint has_first;  // whether the operand has the innermost block, which is called a run
};

// Converts an index in the full shape to an index in the operand.
INLINE ulong operand_index(constant Broadcast& shape, ulong index) {
  ulong result = 0;
  ulong stride = 1;
  // This function is inlined for every element of every pack, so unrolling the loop would add
  // seconds of compile time. The exception is when the sizes are compiled in: they fold to
  // constants only if `block` is indexed with constants, which needs unrolling.
#ifdef FIXED_PARAMS
  UNROLL
#else
  KEEP_ROLLED
#endif
  for (uint b = 0; b < sizeof(shape.block) / sizeof(ulong); ++b) {
    if (b == shape.blocks) break;
    const ulong above = b + 1 < shape.blocks ? quotient(index, shape.block[b]) : 0;
    if (b % 2 != shape.has_first) {
      result += (index - above * shape.block[b]) * stride;
      stride *= shape.block[b];
    }
    index = above;
  }
  return result;
}

#if LAYOUT == SOLO
// Copies or fills a whole run at a time. The operand's index needs divisions, so it is recomputed
// only at the end of the second block.
inline void load_runs(thread Pack& pack, Source from, constant Broadcast& shape, Span span) {
  const ulong run = shape.block[0];
  for (uint done = 0; done < span.count;) {
    const ulong runs_before = quotient(span.offset + done, run);
    ulong within = span.offset + done - runs_before * run;
    ulong first = operand_index(shape, runs_before * run);
    ulong runs = shape.block[1] - runs_before % shape.block[1];
    for (; runs != 0 && done < span.count; --runs, within = 0) {
      const uint count = uint(min(run - within, ulong(span.count - done)));
      if (shape.has_first == 0) {
        const real value = read(from, first++);
        for (uint i = 0; i < count; ++i) (pack.element + done)[i] = value;
      } else if (count < 8) {
        for (uint i = 0; i < count; ++i) pack.element[done + i] = read(from, first + within + i);
      } else {
        load_elements(pack.element + done, from, first + within, count, 1);
      }
      done += count;
    }
  }
}
#endif

// Loads the operand's values for `span`, which refers to the full shape.
INLINE void load(thread Pack& pack, Source from, uint broadcast_kind, constant Broadcast& shape,
                 Span span) {
  if (broadcast_kind == kFull) {
    load(pack, from, span);
  } else if (broadcast_kind == kScalar) {
    fill(pack, span, read(from, 0));
#if LAYOUT == SOLO
  } else if (span.stride == 1) {
    load_runs(pack, from, shape, span);
#endif
  } else if (LAYOUT == ALIGNED && broadcast_kind == kInRuns) {
    const ulong first = operand_index(shape, span.offset);
    if (shape.has_first != 0) {
      load(pack, from, Span{first, span.count, 1});
    } else {
      fill(pack, span, read(from, first));
    }
  } else {
    EACH_ELEMENT (i, span) {
      pack.element[i] = read(from, operand_index(shape, span.offset + ulong(i) * span.stride));
    }
  }
}
