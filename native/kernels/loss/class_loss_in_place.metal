// The forward and backward passes of softmax cross entropy in one launch, for class indices and for
// logits that nothing else needs, as in the fused output layer. A team reads its row to compute the
// loss. It then reads the row again from the cache, and overwrites it with the gradient.
#include "gradients.h"
#include "terms.h"

kernel void loss_rows_in_place(
    constant LossParams& p [[buffer(0)]], device const uchar* y [[buffer(1)]],
    device const uchar* labels [[buffer(2)]], device const uchar* class_weights [[buffer(3)]],
    device const uchar* weights [[buffer(4)]], device const real* cotangent [[buffer(5)]],
    device const real* logsumexp_cotangent [[buffer(6)]], device real* terms [[buffer(7)]],
    device real* maxima [[buffer(8)]], device real* other_exps [[buffer(9)]],
    device uchar* dy [[buffer(10)]], device const real* square_cotangent [[buffer(11)]],
    device int* tops [[buffer(12)]], device real* top_logits [[buffer(13)]],
    threadgroup real* memory [[threadgroup(0)]],
    uint3 threadgroup_position [[threadgroup_position_in_grid]],
    uint3 threadgroups [[threadgroups_per_grid]],
    uint thread_index [[thread_index_in_threadgroup]]) {
  LossOptions o = OPTIONS(p);
  // These options are always off. Saying so here removes their code from the CPU's kernel too.
  o.cosine = o.label_gradient = o.class_weight_gradient = 0;
  o.label_dtype = kAbsent;
  Place at = place_of(p.walk, true, threadgroup_position, threadgroups, thread_index);
  const LossInputs in = inputs_of(p, o, at.item, y, labels, class_weights, weights);
  const uint row = at.plane;
  const int label = at.steps != 0 ? index_at(in, o, row) : 0;

  // First read: reduce the row, and write its term.
  Top top = no_top();
  const Running r = measure_row(top, at, label, p, o, in, Slices{nullptr, nullptr}, memory);
  if (at.steps == 0) return;

  const real weight = weight_at(p, o, in, row);
  const PositionResult result = finish_row(r, label, weight, p, o);
  if (at.x == 0) {
    const ulong position = at.item * p.positions + row;
    terms[position] = result.term;
    maxima[position] = r.maximum;
    other_exps[position] = result.other_exps;
    if (o.finds_tops != 0) {
      tops[position] = int(top.index);
      top_logits[position] = top.logit;
    }
  }
  if (o.y_gradient == 0) return;

  // Second read: write the gradient.
  SavedRow known = {cotangent[ITEM_IN(p, cotangent, at.item) * p.positions + row],
                    0,
                    weight,
                    r.maximum,
                    result.other_exps,
                    saves_masses(o) ? result.mass : real(1)};
  if (o.has_logsumexp_cotangent != 0) {
    known.logsumexp_cotangent =
        logsumexp_cotangent[ITEM_IN(p, logsumexp_cotangent, at.item) * p.positions + row];
  }
  if (o.has_square_cotangent != 0) {
    known.logsumexp_cotangent +=
        times(square_cotangent[ITEM_IN(p, square_cotangent, at.item) * p.positions + row],
              2 * (r.maximum + log_one_plus(result.other_exps)));
  }
  Saved saved;
  fill_saved(saved, at.span, known, label, p, o);
  start_second_pass(p.walk, at);
  Sink to = sink(dy, o.y_dtype, at.item * p.positions * p.classes);
  to.evict_first = true;
  differentiate_row(at, label, saved, to, TargetGradients{to, to}, p, o, in);
}
