// The loads and stores of the SOLO layout, for a CPU's wide packs. Only storage.h includes this
// file.
#pragma once

// The number of float32 elements in a cache line.
#define LINE_ELEMENTS 16

INLINE bool is_real(uint dtype) { return dtype == kReal || (dtype == kFloat && sizeof(real) == 4); }

// Loops over a span. There is a copy of the loop for each dtype and for a stride of 1, so that the
// compiler can vectorise it.
#define EACH_STORED_ELEMENT(dtype, span, statement)                     \
  switch (dtype) {                                                      \
    case kFloat: EACH_STRIDED_ELEMENT(kFloat, span, statement) break;   \
    case kHalf: EACH_STRIDED_ELEMENT(kHalf, span, statement) break;     \
    case kBfloat: EACH_STRIDED_ELEMENT(kBfloat, span, statement) break; \
    case kReal: EACH_STRIDED_ELEMENT(kReal, span, statement) break;     \
    default: EACH_STRIDED_ELEMENT(kBool, span, statement)               \
  }
#define EACH_STRIDED_ELEMENT(dtype, span, statement)                                   \
  if ((span).stride == 1) {                                                            \
    EACH_ELEMENT (i, span) statement(dtype, (span).offset + i);                        \
  } else {                                                                             \
    EACH_ELEMENT (i, span) statement(dtype, (span).offset + ulong(i) * (span).stride); \
  }

// The next two functions contain a loop for every dtype, so all kernels share one copy of them.
#define OUT_OF_LINE inline __attribute__((noinline))

OUT_OF_LINE void load_elements(thread real* __restrict elements, Source from, ulong offset,
                               uint count, uint stride) {
  const bool are_halves = from.dtype == kHalf && stride == 1;
  const uint done = are_halves ? compat::widen_halves(elements, from.data + 2 * offset, count) : 0;
  const Span span = {offset + done, count - done, stride};
  elements += done;
#define LOAD_ELEMENT(dtype, index) elements[i] = read_element(from.data, dtype, index)
  EACH_STORED_ELEMENT(from.dtype, span, LOAD_ELEMENT)
}

OUT_OF_LINE void store_elements(thread const real* __restrict elements, Sink to, ulong offset,
                                uint count, uint stride) {
  const bool are_halves = to.dtype == kHalf && stride == 1;
  const uint done =
      are_halves ? compat::narrow_to_halves(to.data + 2 * offset, elements, count) : 0;
  const Span span = {offset + done, count - done, stride};
  elements += done;
#define STORE_ELEMENT(dtype, index) write_element(to.data, dtype, index, elements[i])
  EACH_STORED_ELEMENT(to.dtype, span, STORE_ELEMENT)
}

INLINE void load(thread Pack& pack, Source from, Span span) {
  if (span.stride == 1) {
    const uint bytes = bytes_of(from.dtype);
    device const uchar* first = from.data + span.offset * bytes;
    if (is_real(from.dtype)) {
      return compat::copy_and_prefetch(pack.element, (device const real*)first, span.count,
                                       span.ahead);
    }
    compat::prefetch(first, span.ahead * bytes, span.count * bytes);
  }
  load_elements(pack.element, from, span.offset, span.count, span.stride);
}

// Returns the elements in place, without a copy, if they are whole cache lines of `real`. Otherwise
// loads them into `spare`.
INLINE thread const Pack& borrow(thread Pack& spare, Source from, Span span) {
  device const uchar* first = from.data + span.offset * sizeof(real);
  const bool is_whole_lines = (ulong(first) % alignof(Pack) | span.count % LINE_ELEMENTS) == 0;
  if (is_real(from.dtype) && span.stride == 1 && is_whole_lines) return *(thread const Pack*)first;
  load(spare, from, span);
  return spare;
}

INLINE void store(Sink to, Span span, thread const Pack& pack) {
  if (span.stride != 1 || !(span.streams || is_real(to.dtype))) {
    return store_elements(pack.element, to, span.offset, span.count, span.stride);
  }
  const uint bytes = bytes_of(to.dtype);
  Wide<uchar, 4 * PACK_SIZE> narrowed;
  if (!is_real(to.dtype))
    store_elements(pack.element, Sink{narrowed.part, to.dtype}, 0, span.count, 1);
  thread const uchar* from = is_real(to.dtype) ? (thread const uchar*)pack.element : narrowed.part;
  compat::write(to.data + span.offset * bytes, from, span.count * bytes, span.streams);
}
