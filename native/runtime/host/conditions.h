// The conditions that a GPU leaves undefined: the order of threads, and the contents of unwritten
// memory. A correct kernel gives the same bits under all conditions.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "host_abi.h"

namespace jaxmps {

struct Conditions {
  unsigned char threadgroup_poison;
  bool reversed;  // run threadgroups and threads in the reverse of the shuffled order
};

// The bytes that fill unwritten memory. In every float type, the first gives NaN and the second a
// finite number. Both are needed, because a maximum ignores NaN and a product with zero hides a
// finite number.
constexpr unsigned char kPoison = 0xff;
constexpr unsigned char kOtherPoison = 0x5a;

template <typename Index>
std::vector<Index> shuffled(Index count, bool reversed) {
  std::vector<Index> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::minstd_rand());
  if (reversed) std::reverse(order.begin(), order.end());
  return order;
}

// Shuffles the threads, but keeps each SIMD group's lanes together. A group passes a SIMD call only
// when its last lane arrives. If lanes were interleaved, two groups could therefore pass it in the
// same order in both trials.
inline std::vector<uint32_t> thread_order(uint32_t threads, bool reversed) {
  std::vector<uint32_t> order;
  for (const uint32_t group : shuffled((threads + kSimdWidth - 1) / kSimdWidth, reversed)) {
    const uint32_t first = group * kSimdWidth;
    for (const uint32_t lane : shuffled(std::min(kSimdWidth, threads - first), reversed)) {
      order.push_back(first + lane);
    }
  }
  return order;
}

}  // namespace jaxmps
