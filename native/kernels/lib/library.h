// All that the kernels take from Metal's library.
//
// Each translator puts the kernels in a namespace of their own, and nothing else of `metal` is
// visible there. So no name that Apple has, or adds, can clash with one of ours.
#pragma once

#include <metal_stdlib>

using metal::exp;
using metal::fabs;
using metal::fma;
using metal::fmax;
using metal::isfinite;
using metal::log;
using metal::max;
using metal::mem_flags;
using metal::min;
using metal::rsqrt;
using metal::threadgroup_barrier;
using metal::uint;
using metal::uint3;

namespace fast = metal::fast;
