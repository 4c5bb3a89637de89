// Finds a position's top class, as jnp.argmax does: the first of its largest logits, or its first
// NaN. The logits are taken before any soft cap, whose rounding would make large ones equal.
#pragma once

#include "../lib/pack.h"

struct Top {
  real logit;
  uint index;
};

// If every logit is -inf, this stays, and class 0 is the right answer.
INLINE Top no_top() { return Top{real(-INFINITY), 0}; }

// Returns whether a later class's logit replaces the best so far.
INLINE bool beats(real logit, real best) { return !(logit <= best) & (best == best); }

// `index` must be later than any that `top` has seen.
INLINE Top after_class(Top top, real logit, uint index) {
  const bool wins = beats(logit, top.logit);
  return Top{wins ? logit : top.logit, wins ? index : top.index};
}

INLINE Top combine(Top a, Top b) {
  const Top earlier = a.index <= b.index ? a : b, later = a.index <= b.index ? b : a;
  return after_class(earlier, later.logit, later.index);
}

#if LAYOUT == SOLO
// Searches adjacent logits, the first of which has the class `first`. A CPU cannot vectorise a loop
// of `after_class`, but it can these reductions.
INLINE Top top_among(thread const real* logits, uint count, uint first) {
  const real largest = compat::max_elements(logits, count, real(-INFINITY));
  const uint none = ~0u;
  uint first_nan = none, first_largest = none;
  for (uint i = 0; i < count; ++i) {
    // GCC would turn a select into a branch.
    first_nan = min(first_nan, i | none * uint(logits[i] == logits[i]));
    first_largest = min(first_largest, i | none * uint(logits[i] != largest));
  }
  const uint best = first_nan != none ? first_nan : first_largest;
  return Top{logits[best], first + best};
}
#endif

// Takes in one pack of a row. `first` is the class of its first element.
INLINE Top after_pack(Top top, thread const Pack& y, Span span, uint first) {
#if LAYOUT == SOLO
  // Few packs of a long row have a new top, and this test is cheaper than the search.
  uint candidates = 0;
  EACH_ELEMENT (i, span) candidates += uint(beats(y.element[i], top.logit));
  return candidates == 0 ? top : top_among(y.element, span.count, first);
#else
  EACH_ELEMENT (i, span)
    top = after_class(top, y.element[i], first + (LAYOUT == STRIDED ? i * span.stride : i));
  return top;
#endif
}
