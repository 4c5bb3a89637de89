// Everything that the kernels use from Metal's standard library.
//
// Every translation puts the kernels in a namespace of their own, where only these names from
// `metal` are visible. So no other name of Apple's, present or future, can clash with one of ours.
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
