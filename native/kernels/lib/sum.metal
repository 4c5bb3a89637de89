// The second launch of a sum. It adds up the partial results that another kernel wrote, for one or
// two arrays, and stores the totals in their final dtypes.
#include "partials.h"
#include "storage.h"

struct SumOptions {
  uint first_dtype;
  uint second_dtype;  // kAbsent if there is only one sum
};

struct SumParams {
  SumOptions options;
  Partials partials;
};

kernel void sum_partials(constant SumParams& p [[buffer(0)]],
                         device const real* first_partials [[buffer(1)]],
                         device const real* second_partials [[buffer(2)]],
                         device uchar* first [[buffer(3)]], device uchar* second [[buffer(4)]],
                         threadgroup real* memory [[threadgroup(0)]],
                         uint3 threadgroup_position [[threadgroup_position_in_grid]],
                         uint thread_index [[thread_index_in_threadgroup]]) {
  const SumOptions o = OPTIONS(p);
  const Gather gather = gather_of(p.partials, threadgroup_position, thread_index);
  const bool both = o.second_dtype != kAbsent;
  OutputSums sums;
  sum_both(sums, first_partials, both ? second_partials : first_partials, p.partials, gather,
           memory);
  if (gather.count == 0 || gather.team.member != 0) return;
  const ulong output =
      ulong(threadgroup_position.y) * p.partials.blocks * p.partials.outputs + gather.output;
  const Span outputs = {output, gather.outputs, 1};
  store(Sink{first, o.first_dtype}, outputs, sums.first);
  if (both) store(Sink{second, o.second_dtype}, outputs, sums.second);
}
