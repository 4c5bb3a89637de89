// Loads and stores for a CPU's wide packs. Part of storage.h.
#pragma once

INLINE bool is_real(uint type) { return type == kReal || (type == kFloat && sizeof(real) == 4); }

// Runs a loop over lanes with the type, and a stride of 1, known to the compiler.
#define EACH_STORED_LANE(type, span, statement)                      \
  switch (type) {                                                    \
    case kFloat: EACH_STRIDED_LANE(kFloat, span, statement) break;   \
    case kHalf: EACH_STRIDED_LANE(kHalf, span, statement) break;     \
    case kBfloat: EACH_STRIDED_LANE(kBfloat, span, statement) break; \
    case kReal: EACH_STRIDED_LANE(kReal, span, statement) break;     \
    default: EACH_STRIDED_LANE(kBool, span, statement)               \
  }
#define EACH_STRIDED_LANE(type, span, statement)                                   \
  if ((span).stride == 1) {                                                        \
    EACH_LANE (i, span) statement(type, (span).offset + i);                        \
  } else {                                                                         \
    EACH_LANE (i, span) statement(type, (span).offset + ulong(i) * (span).stride); \
  }

// These hold a loop for every type, so the kernels share one copy.
#define SHARED inline __attribute__((noinline))

SHARED void load_lanes(thread real* __restrict lanes, Source from, ulong offset, uint count,
                       uint stride) {
  const Span span = {offset, count, stride};
#define LOAD_LANE(type, index) lanes[i] = read_element(from.data, type, index)
  EACH_STORED_LANE(from.type, span, LOAD_LANE)
}

SHARED void store_lanes(thread const real* __restrict lanes, Sink to, ulong offset, uint count,
                        uint stride) {
  const Span span = {offset, count, stride};
#define STORE_LANE(type, index) write_element(to.data, type, index, lanes[i])
  EACH_STORED_LANE(to.type, span, STORE_LANE)
}

INLINE void load(thread Pack& pack, Source from, Span span) {
  if (span.stride == 1) {
    const uint bytes = bytes_of(from.type);
    device const uchar* first = from.data + span.offset * bytes;
    if (is_real(from.type)) {
      return compat::copy_and_prefetch(pack.lane, (device const real*)first, span.count,
                                       span.ahead);
    }
    compat::prefetch(first, span.ahead * bytes, span.count * bytes);
  }
  load_lanes(pack.lane, from, span.offset, span.count, span.stride);
}

INLINE void store(Sink to, Span span, thread const Pack& pack) {
  if (span.stride != 1 || !(span.streams || is_real(to.type))) {
    return store_lanes(pack.lane, to, span.offset, span.count, span.stride);
  }
  const uint bytes = bytes_of(to.type);
  Wide<uchar, 4 * WIDTH> narrowed;
  if (!is_real(to.type)) store_lanes(pack.lane, Sink{narrowed.part, to.type}, 0, span.count, 1);
  thread const uchar* from = is_real(to.type) ? (thread const uchar*)pack.lane : narrowed.part;
  compat::write(to.data + span.offset * bytes, from, span.count * bytes, span.streams);
}
