// Max and average pooling of channels-last images.
#include "pool.h"

#if LAYOUT == SOLO
#include "pool_cpu.h"
#else
#include "pool_gpu.h"
#endif

struct PoolShared {
  uint x;
  uint dy;
  uint winners;
};

struct PoolParams {
  PoolOptions options;
  Cover cover;
  PoolShared shared;
};

kernel void pool_forward(constant PoolParams& p [[buffer(0)]], device const uchar* x [[buffer(1)]],
                         device uchar* y [[buffer(2)]], device uchar* winners [[buffer(3)]],
                         uint3 threadgroup_position [[threadgroup_position_in_grid]],
                         uint thread_index [[thread_index_in_threadgroup]]) {
  const PoolOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  PoolArrays arrays = {};
  arrays.source = source(x, o.dtype, ITEM_IN(p, x, item) * source_size(p.cover));
  arrays.results = sink(y, o.dtype, item * target_size(p.cover));
  arrays.new_winners = winners;
  arrays.first_winner = long(item * target_size(p.cover));
  pool<false>(p.cover, o, arrays, share_of(p.cover, threadgroup_position, thread_index));
}

kernel void pool_backward(constant PoolParams& p [[buffer(0)]],
                          device const uchar* dy [[buffer(1)]],
                          device const uchar* winners [[buffer(2)]], device uchar* dx [[buffer(3)]],
                          uint3 threadgroup_position [[threadgroup_position_in_grid]],
                          uint thread_index [[thread_index_in_threadgroup]]) {
  const PoolOptions o = OPTIONS(p);
  const uint item = threadgroup_position.y;
  PoolArrays arrays = {};
  arrays.source = source(dy, o.dtype, ITEM_IN(p, dy, item) * source_size(p.cover));
  arrays.results = sink(dx, o.dtype, item * target_size(p.cover));
  arrays.saved_winners = winners;
  arrays.first_winner = long(ITEM_IN(p, winners, item) * source_size(p.cover));
  pool<true>(p.cover, o, arrays, share_of(p.cover, threadgroup_position, thread_index));
}
