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

// Takes in one pack of a row. `first` is the class of its first element.
INLINE Top after_pack(Top top, thread const Pack& y, Span span, uint first) {
  if (LAYOUT == SOLO) {
    // A CPU vectorises this test but not the search, and few packs of a long row have a new top.
    uint candidates = 0;
    EACH_ELEMENT (i, span) candidates += uint(!(y.element[i] <= top.logit));
    if (candidates == 0) return top;
  }
  EACH_ELEMENT (i, span)
    top = after_class(top, y.element[i], first + (LAYOUT == STRIDED ? i * span.stride : i));
  return top;
}
