"""Kernels as users write them, each with its inputs and with the results that NumPy gives."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import jaxmps

CASES = {}


@dataclasses.dataclass
class Case:
    source: str
    inputs: dict
    expected: dict  # each array also gives its output's shape and dtype
    grid: tuple
    threadgroup: tuple
    header: str = ""
    template: list | None = None
    init_value: float | None = None
    atomic_outputs: bool = False
    name: str = "case"
    math_mode: str = "safe"
    # Why the MSL check, which knows less than Apple's compiler, cannot read it.
    beyond_check: str | None = None

    @property
    def lacking_in_plugin(self):
        needs = {
            "atomic outputs": self.atomic_outputs,
            "templates": self.template and "if constexpr" in self.header + self.source,
            "init_value": self.init_value is not None,
        }
        return next((name for name, is_needed in needs.items() if is_needed), None)

    def launch(self, inputs, backend):
        names = list(self.inputs), list(self.expected)
        options = {
            "atomic_outputs": self.atomic_outputs,
            "compile_options": {"math_mode": self.math_mode},
        }
        kernel = jaxmps.metal_kernel(self.name, *names, self.source, self.header, **options)
        return kernel(
            inputs=inputs,
            output_shapes=[array.shape for array in self.expected.values()],
            output_dtypes=[array.dtype for array in self.expected.values()],
            grid=(*self.grid, 1, 1)[:3],
            threadgroup=(*self.threadgroup, 1, 1)[:3],
            template=self.template,
            init_value=self.init_value,
            backend=backend,
        )


def case(build):
    CASES[build.__name__] = dataclasses.replace(
        build(np.random.default_rng(1)), name=build.__name__
    )


def f32(array):
    return np.asarray(array, np.float32)


def i32(array):
    return np.asarray(array, np.int32)


@case
def elementwise_half(rng):
    x = rng.normal(size=(7, 43)).astype(np.float16)
    source = """
        uint elem = thread_position_in_grid.x;
        T value = inp[elem];
        T positive = value > 0 ? value : 0;
        rectified[elem] = NEGATE ? -positive : positive;
        wide[elem] = (value < 0.5h ? value : 0.5f) + metal::precise::exp(value) * scale + shift;
    """
    wide = np.minimum(x, 0.5) + np.exp(x.astype(np.float64)) * 1.5 + 3
    expected = {"rectified": -np.maximum(x, 0), "wide": f32(wide)}
    inputs = {"inp": x, "scale": 1.5, "shift": 3}
    template = [("T", jnp.float16), ("NEGATE", True)]
    return Case(source, inputs, expected, (x.size,), (64,), template=template)


@case
def broadcast_by_strides(rng):
    a, b = f32(rng.normal(size=(3, 1, 5))), f32(rng.normal(size=(1, 4, 5)))
    source = """
        int left = thread_position_in_grid.x;
        int64_t at_a = 0, at_b = 0;
        for (int axis = a_ndim - 1; axis >= 0; --axis) {
          int size = max(a_shape[axis], b_shape[axis]);
          at_a += left % size % a_shape[axis] * a_strides[axis];
          at_b += left % size % b_shape[axis] * b_strides[axis];
          left /= size;
        }
        out[thread_position_in_grid.x] = a[elem_to_loc(at_a, a_shape, a_strides, a_ndim)] - b[at_b];
    """
    return Case(source, {"a": a, "b": b}, {"out": a - b}, (60,), (32,))


@case
def tree_reduction(rng):
    x = f32(rng.normal(size=(3, 1000)))
    source = """
        threadgroup float best[WIDTH], sums[WIDTH];
        threadgroup int where[WIDTH];
        const uint i = thread_position_in_threadgroup.x, row = threadgroup_position_in_grid.y;
        best[i] = Limits<float>::min;
        sums[i] = 0.0;
        for (int j = i; j < x_shape[1]; j += WIDTH) {
          const float value = x[row * x_shape[1] + j];
          sums[i] += value;
          if (value > best[i]) { best[i] = value; where[i] = j; }
        }
        for (uint gap = WIDTH / 2; gap > 0; gap >>= 1) {
          threadgroup_barrier(mem_flags::mem_threadgroup);
          if (i < gap) {
            add_into(sums + i, sums[i + gap]);
            if (best[i + gap] > best[i]) { best[i] = best[i + gap]; where[i] = where[i + gap]; }
          }
        }
        if (i == 0) { total[row] = sums[0]; argmax[row] = where[0]; }
    """
    header = "inline void add_into(threadgroup float* sum, float value) { *sum += value; }"
    expected = {"total": f32(x.sum(1, np.float64)), "argmax": i32(x.argmax(1))}
    return Case(source, {"x": x}, expected, (128, 3), (128,), header, [("WIDTH", 128)])


@case
def simd_scan(rng):
    """The last group has 77 threads, and so a partial SIMD group."""
    x = i32(rng.integers(-99, 99, 333))
    source = """
        threadgroup int totals[32];
        const uint i = thread_position_in_grid.x, lane = thread_index_in_simdgroup;
        const uint group = simdgroup_index_in_threadgroup;
        const int within = simd_prefix_inclusive_sum(x[i]), total = simd_sum(x[i]);
        if (simd_is_first()) totals[group] = total;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        if (thread_index_in_threadgroup < simdgroups_per_threadgroup)
          totals[lane] = simd_prefix_exclusive_sum(totals[lane]);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        out[i] = totals[group] + within;
    """
    expected = np.concatenate([np.cumsum(part) for part in np.split(x, [128, 256])])
    return Case(source, {"x": x}, {"out": i32(expected)}, (333,), (128,))


@case
def softmax_in_1024_threads(rng):
    x = f32(rng.normal(size=(2, 1500)) * 4)
    source = """
        threadgroup float shared[32];
        const uint lane = thread_index_in_simdgroup, group = simdgroup_index_in_threadgroup;
        const uint n = x_shape[1], first = thread_position_in_threadgroup.x;
        const device float* row = x + threadgroup_position_in_grid.x * n;
        float high = -INFINITY, sum = 0;
        for (uint i = first; i < n; i += threads_per_threadgroup.x) high = fmax(high, row[i]);
        high = simd_max(high);
        if (lane == 0) shared[group] = high;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        high = simd_max(shared[lane]);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        for (uint i = first; i < n; i += 1024) sum += fast::exp(row[i] - high);
        for (ushort gap = 16; gap > 0; gap /= 2) sum += simd_shuffle_down(sum, gap);
        if (lane == 0) shared[group] = sum;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        sum = simd_sum(shared[lane]);
        for (uint i = first; i < n; i += 1024) out[row - x + i] = exp(row[i] - high) / sum;
    """
    e = np.exp(x.astype(np.float64))
    return Case(source, {"x": x}, {"out": f32(e / e.sum(1, keepdims=True))}, (2048,), (1024,))


@case
def tiled_matmul(rng):
    a, b = f32(rng.normal(size=(19, 37))), f32(rng.normal(size=(37, 21)))
    source = """
        threadgroup float left[TILE][TILE];
        threadgroup float right[TILE][TILE + 1];
        const uint2 at = thread_position_in_grid.xy, own = thread_position_in_threadgroup.xy;
        const uint m = a_shape[0], k = a_shape[1], n = b_shape[1];
        float sum = 0;
        for (uint tile = 0; tile < ceildiv(k, TILE); ++tile) {
          const uint2 inner = own + tile * TILE;
          left[own.y][own.x] = at.y < m && inner.x < k ? a[at.y * k + inner.x] : 0.0;
          right[own.y][own.x] = inner.y < k && at.x < n ? b[inner.y * n + at.x] : 0.0;
          threadgroup_barrier(mem_flags::mem_threadgroup);
          #pragma unroll
          for (int i = 0; i < TILE; ++i) sum = fma(left[own.y][i], right[i][own.x], sum);
          threadgroup_barrier(mem_flags::mem_threadgroup);
        }
        if (at.y < m && at.x < n) c[at.y * n + at.x] = sum;
    """
    expected = {"c": f32(a.astype(np.float64) @ b)}
    return Case(source, {"a": a, "b": b}, expected, (24, 24), (8, 8), template=[("TILE", 8)])


@case
def atomic_histogram(rng):
    x = rng.integers(0, 256, 5001).astype(np.uint8)
    source = """
        threadgroup atomic_uint own[16];
        const uint i = thread_index_in_threadgroup, step = threads_per_threadgroup.x;
        for (uint bin = i; bin < 16; bin += step) atomic_store_explicit(&own[bin], 0, RELAXED);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        atomic_fetch_add_explicit(&own[x[thread_position_in_grid.x] >> 4], 1, RELAXED);
        atomic_fetch_max_explicit(largest, x[thread_position_in_grid.x] % 200, RELAXED);
        threadgroup_barrier(mem_flags::mem_threadgroup | mem_flags::mem_device);
        for (uint bin = i; bin < 16; bin += step)
          atomic_fetch_add_explicit(counts + bin, atomic_load_explicit(own + bin, RELAXED),
                                    RELAXED);
    """
    expected = {"counts": np.uint32(np.bincount(x >> 4) + 2), "largest": i32([(x % 200).max()])}
    header = "#define RELAXED memory_order_relaxed"
    return Case(source, {"x": x}, expected, (5001,), (256,), header, None, 2, atomic_outputs=True)


@case
def float_scatter_add(rng):
    values, rows = f32(rng.normal(size=(300, 5))), i32(rng.integers(0, 9, 300))
    source = """
        const uint3 at = thread_position_in_grid;
        atomic_fetch_add_explicit(
            &out[rows[at.y] * 5 + at.x], values[at.y * 5 + at.x], memory_order_relaxed);
    """
    expected = np.full((9, 5), 0.5)
    np.add.at(expected, rows, values)
    inputs, outputs = {"values": values, "rows": rows}, {"out": f32(expected)}
    return Case(source, inputs, outputs, (5, 300), (8, 32), init_value=0.5, atomic_outputs=True)


@case
def other_atomics(rng):
    x = i32(rng.integers(1, 2**20, 90))
    source = """
        const uint i = thread_position_in_grid.x;
        const int v = x[i];
        atomic_fetch_sub_explicit(out, v, memory_order_relaxed);
        atomic_fetch_min_explicit(out + 1, -v, memory_order_relaxed);
        atomic_fetch_and_explicit(out + 2, v | 0x505, memory_order_relaxed);
        atomic_fetch_xor_explicit(out + 3, v, memory_order_relaxed);
        atomic_fetch_or_explicit(out + 4, v & 0x70, memory_order_relaxed);
        int seen = atomic_load_explicit(out + 5, memory_order_relaxed);
        while (!atomic_compare_exchange_weak_explicit(
            out + 5, &seen, seen + hadd(v, 3), memory_order_relaxed, memory_order_relaxed)) {}
        if (atomic_exchange_explicit(out + 6, 1, memory_order_relaxed) == 7)
          atomic_fetch_add_explicit(out + 7, 1, memory_order_relaxed);
    """
    bitwise = [5, 7 ^ np.bitwise_xor.reduce(x), 0x77]
    expected = i32([7 - x.sum(), -x.max(), *bitwise, 7 + ((x + 3) >> 1).sum(), 1, 8])
    return Case(source, {"x": x}, {"out": expected}, (90,), (32,), "", None, 7, atomic_outputs=True)


@case
def bilinear_sampling(rng):
    image, points = f32(rng.normal(size=(6, 9, 4))), f32(rng.uniform(-1, 9, (50, 2)))
    header = """
        constant int2 kCorners[4] = {int2(0, 0), int2(1, 0), int2(0, 1), int2(1, 1)};
        inline float4 pixel(const device float* image, int2 size, int2 at) {
          at = clamp(at, int2(0), size - 1);
          return ((const device float4*)image)[at.y * size.x + at.x];
        }
    """
    source = """
        const uint i = thread_position_in_grid.x;
        const float2 point = reinterpret_cast<const device float2*>(points)[i];
        const float2 t = fract(point);
        const int2 size = int2(image_shape[0], image_shape[1]).yx;
        float4 near[4];
        for (int c = 0; c < 4; ++c) near[c] = pixel(image, size, int2(floor(point)) + kCorners[c]);
        const float4 colour = mix(mix(near[0], near[1], t.x), mix(near[2], near[3], t.x), t.y);
        ((device float4*)out)[i] = colour.zyxw;
    """
    corner, t = np.floor(points).astype(int), points.astype(np.float64) % 1
    expected = sum(
        image[np.clip(corner[:, 1] + dy, 0, 5), np.clip(corner[:, 0] + dx, 0, 8)]
        * (abs(1 - dx - t[:, :1]) * abs(1 - dy - t[:, 1:]))
        for dx in (0, 1)
        for dy in (0, 1)
    )
    outputs = {"out": f32(expected[:, [2, 1, 0, 3]])}
    return Case(source, {"image": image, "points": points}, outputs, (50,), (32,), header)


@case
def attributes_in_partial_groups(rng):
    grid, group = np.array([11, 7, 5]), np.array([5, 4, 3])
    source = """
        const uint3 at = thread_position_in_grid, grid = threads_per_grid;
        device uint* row = out + ((at.z * grid.y + at.y) * grid.x + at.x) * 22;
        const uint3 vectors[5] = {thread_position_in_threadgroup, threadgroup_position_in_grid,
            threads_per_threadgroup, threadgroups_per_grid, dispatch_threads_per_threadgroup};
        for (int i = 0; i < 15; ++i) row[i] = vectors[i / 3][i % 3];
        row[15] = thread_index_in_threadgroup;
        row[16] = thread_index_in_simdgroup;
        row[17] = simdgroup_index_in_threadgroup;
        row[18] = simdgroups_per_threadgroup;
        row[19] = dispatch_simdgroups_per_threadgroup;
        row[20] = threads_per_simdgroup;
        row[21] = thread_index_in_quadgroup;
    """
    rows = []
    for at in np.ndindex(*grid[::-1]):
        position, own = np.divmod(at[::-1], group)
        size = np.minimum(group, grid - position * group)
        i = np.ravel_multi_index(own[::-1], size[::-1])
        scalars = [i, i % 32, i // 32, -(-size.prod() // 32), 2, 32, i % 4]
        rows.append([*own, *position, *size, 3, 2, 2, *group, *scalars])
    return Case(source, {}, {"out": np.uint32(rows)}, tuple(grid), tuple(group))


@case
def simd_functions(rng):
    """Two whole SIMD groups and one of 12 lanes."""
    x = i32(rng.integers(1, 1000, 76))
    source = """
        const uint i = thread_position_in_grid.x, lane = thread_index_in_simdgroup;
        const int v = x[i];
        const int results[] = {
            simd_min(v), simd_and(v | 9), simd_or(v & 70), simd_xor(v), simd_product(1 + (v < 200)),
            simd_broadcast(v, 3), simd_broadcast_first(v), simd_shuffle(v, lane / 2),
            simd_shuffle_xor(v, 2), simd_shuffle_up(v, 5), simd_any(v < 30), simd_all(v > 30),
            simd_prefix_exclusive_product(1 + (v < 200)), quad_sum(v), quad_broadcast(v, 1),
            int(simd_vote::vote_t(simd_ballot(v % 2 == 1))), simd_sum(int2(v, 1)).y,
            int(simd_max(half(v)))};
        for (int j = 0; j < 18; ++j) out[i * 18 + j] = results[j];
    """
    rows = []
    for v in np.split(x, [32, 64]):
        lane, doubles = np.arange(len(v)), 1 + (v < 200)
        columns = [
            *(v.min(), np.bitwise_and.reduce(v | 9), np.bitwise_or.reduce(v & 70)),
            *(np.bitwise_xor.reduce(v), doubles.prod(), v[3], v[0], v[lane // 2], v[lane ^ 2]),
            *(v[np.where(lane < 5, lane, lane - 5)], (v < 30).any(), (v > 30).all()),
            *(
                doubles.cumprod() // doubles,
                v.reshape(-1, 4).sum(1).repeat(4),
                v[lane // 4 * 4 + 1],
            ),
            *((v % 2 << lane).sum(), len(v), v.max()),
        ]
        rows.append(np.stack(np.broadcast_arrays(*columns), 1))
    return Case(source, {"x": x}, {"out": np.concatenate(rows).astype(np.int32)}, (76,), (128,))


@case
def divergent_simd_calls(rng):
    """Each call must see just the lanes that took its path, in the same round of each loop."""
    x = i32(rng.integers(0, 50, 64))
    header = """
        #define COUNT(into, condition) if (condition) { into += simd_sum(1); }
        inline int later(int v);
        inline int unless_small(int v) {
          if (v < 10) return -1;
          return later(v);
        }
        inline int later(int v) { if (v % 2) v = simd_max(v); return simd_sum(v); }
    """
    source = """
        const int i = thread_position_in_grid.x, v = x[i];
        device int* row = out + i * 8;
        if (v == x[5]) return;
        if (v % 3 == 0) row[0] = later(v); else if (v % 3 == 1) row[0] = later(v + 1);
        int total = 0;
        for (int round = 0; round < v % 5; ++round) {
          total += simd_sum(1);
          if (v & 8) continue;
          if (v + round > 45) break;
          total += 100 * simd_sum(1);
        }
        row[1] = total;
        row[2] = unless_small(v) + simd_sum(1);
        row[3] = v > 20 ? simd_sum(v) : simd_min(v);
        switch (v % 4) {
          case 0: row[4] = simd_sum(1); break;
          case 1: row[4] = -simd_sum(1); break;
          default: break;
        }
        int left = v % 4;
        while (left-- > 0) row[5] += simd_sum(1);
        do row[6] += simd_sum(1); while (++left < v % 3);
        COUNT(row[7], v > 30)
        COUNT(row[7], v > 10)
    """

    def later(v):
        return np.where(v % 2 == 1, v[v % 2 == 1].max(initial=0), v).sum()

    def count(lanes):
        return lanes * lanes.sum()

    expected = np.zeros((2, 32, 8), np.int32)
    for lanes, out in zip(x.reshape(2, 32), expected, strict=True):
        v = lanes[lanes != x[5]]
        total, looping = 0, np.ones(len(v), bool)
        for step in range(4):
            looping &= step < v % 5
            total += count(looping)
            looping &= (v & 8 != 0) | (v + step <= 45)
            total += 100 * count(looping & (v & 8 == 0))
        columns = [
            np.select([v % 3 == 0, v % 3 == 1], [later(v[v % 3 == 0]), later(v[v % 3 == 1] + 1)]),
            total,
            np.where(v < 10, -1, later(v[v >= 10])) + len(v),
            np.where(v > 20, v[v > 20].sum(), v.min()),
            count(v % 4 == 0) - count(v % 4 == 1),
            sum(count(v % 4 > step) for step in range(3)),
            sum(count(v % 3 >= step) for step in range(3)),
            count(v > 30) + count(v > 10),
        ]
        out[lanes != x[5]] = np.stack(columns, 1)
    return Case(source, {"x": x}, {"out": expected}, (64,), (64,), header, init_value=0)


@case
def integers_and_bools(rng):
    x = rng.integers(0, 2**32, 41).astype(np.uint32)
    keep, small = rng.random(41) < 0.5, rng.integers(-128, 128, 5).astype(np.int8)
    source = """
        const uint i = thread_position_in_grid.x, v = x[i];
        const constant int8_t* table = small;
        const uint results[] = {popcount(v), clz(v >> i % 32), ctz(v << i % 32), reverse_bits(v),
            rotate(v, i), mulhi(v, v), extract_bits(v, 3, 7), insert_bits(v, i, 4, 5),
            as_type<uint>(as_type<uchar4>(v).wzyx), uint(abs(int(table[i % 5])))};
        for (int j = 0; j < 10; ++j) bits[i * 10 + j] = results[j];
        chosen[i] = keep[i] && flag;
        narrow[i] = select(short(-7), short(table[i % 5] * 3), keep[i]);
    """
    rows = []
    for i, v in enumerate(map(int, x)):
        text, shift = f"{v:032b}", i % 32
        shifted = f"{v << shift & 0xFFFFFFFF:032b}"
        counts = [v.bit_count(), 32 - (v >> shift).bit_length(), 32 - len(shifted.rstrip("0"))]
        moved = [int(text[::-1], 2), int(text[shift:] + text[:shift], 2), v * v >> 32, v >> 3 & 127]
        rest = [v & ~0x1F0 | shift << 4, x[i].byteswap(), abs(int(small[i % 5]))]
        rows.append(counts + moved + rest)
    narrow = np.int16(np.where(keep, np.resize(small, 41).astype(int) * 3, -7))
    inputs = {"x": x, "keep": keep, "small": small, "flag": True}
    return Case(
        source, inputs, {"bits": np.uint32(rows), "chosen": keep, "narrow": narrow}, (41,), (8,)
    )


_MATHS = {
    **{name: getattr(np, name) for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh", "exp2"]},
    **{name: getattr(np, name) for name in ["floor", "ceil", "trunc", "rint", "sign", "log1p"]},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ["sin", "cos", "tan", "sinh", "tanh"]},
    "acosh(2 + v)": lambda v: np.arccosh(2 + v),
    "atan2(v, -0.5)": lambda v: np.arctan2(v, -0.5),
    "fast::log(1 + v) + precise::log2(2 + v)": lambda v: np.log(1 + v) + np.log2(2 + v),
    "log10(1 + v) + exp10(v)": lambda v: np.log10(1 + v) + 10**v,
    "sqrt(fabs(v)) + rsqrt(2 - v)": lambda v: np.sqrt(abs(v)) + (2 - v) ** -0.5,
    "pow(v, 3.0) + powr(1 + v, 0.3)": lambda v: v**3 + (1 + v) ** 0.3,
    "sinpi(4 * v) + cospi(8 * v)": lambda v: np.sin(4 * np.pi * v) + np.cos(8 * np.pi * v),
    "fmod(4 * v, 0.75) + round(2.5 * sign(v))": lambda v: np.fmod(4 * v, 0.75) + 3 * np.sign(v),
    "saturate(2 * v) + step(0.25, v)": lambda v: np.clip(2 * v, 0, 1) + (v >= 0.25),
    "smoothstep(-1.0, 1.0, v)": lambda v: (v + 1) ** 2 * (2 - v) / 4,
    "copysign(M_PI_F, v) + ldexp(v, 2)": lambda v: np.copysign(np.pi, v) + 4 * v,
    "tanpi(v / 4) + fdim(v, 0.1)": lambda v: np.tan(np.pi * v / 4) + np.maximum(v - 0.1, 0),
    "frexp(v, exponent) + sincos(v, cosine)": lambda v: np.frexp(v)[0] + np.sin(v),
    "(exponent + cosine + signbit(v))": lambda v: np.frexp(v)[1] + np.cos(v) + (v < 0),
    "distance(float2(v, 0), float2(0, 1))": lambda v: np.hypot(v, 1),
    "median3(v, 0.1, -0.2)": lambda v: np.clip(v, -0.2, 0.1),
    "fmax(NAN, v) + fmax(v, NAN) + fmin(NAN, v) + min(v, NAN)": lambda v: 4 * v,
    "float(isnan(log(v)) + 2 * isinf(exp(200 * v)))": lambda v: (v < 0) + 2.0 * (200 * v > 88.7228),
    "float(sizeof(1.0) + sizeof(v * 1e-3))": lambda v: 8 + 0 * v,
    "length(cross(float3(v, 0, 0), float3(0, 2, 0)))": lambda v: 2 * abs(v),
    "dot(normalize(float3(3, 0, 4)), float3(v))": lambda v: 1.4 * v,
}


@case
def maths_functions(rng):
    x = f32(rng.uniform(-0.9, 0.9, 37))
    lines = ["const uint i = thread_position_in_grid.x;", "const float v = x[i];"]
    lines.append("int exponent; float cosine;")
    for row, formula in enumerate(_MATHS):
        lines.append(f"out[{row * 37} + i] = {formula}{'' if '(' in formula else '(v)'};")
    expected = f32([function(x.astype(np.float64)) for function in _MATHS.values()])
    return Case("\n".join(lines), {"x": x}, {"out": expected}, (37,), (16,))


@case
def bfloat_vectors(rng):
    x, y = (rng.normal(size=(30, 4)).astype(jnp.bfloat16) for _ in range(2))
    source = """
        using T4 = vec<T, 4>;
        const uint i = thread_position_in_grid.x;
        T4 v = ((const device T4*)x)[i] * ((const device T4*)y)[i];
        v.xz = v.zx;
        v.yw += T(1);
        v.x -= x[4 * i];
        ((device T4*)out)[i] = v;
    """
    expected = (x * y)[:, [2, 1, 0, 3]]
    expected[:, 1::2] += jnp.bfloat16(1)
    expected[:, 0] -= x[:, 0]
    template = [("T", jnp.bfloat16)]
    return Case(source, {"x": x, "y": y}, {"out": expected}, (30,), (32,), template=template)


@case
def bfloat_maths(rng):
    """Results of bfloat functions go into bfloat variables uncast, as MLX's kernels assume."""
    x = (rng.integers(1, 9, 32) / 4).astype(jnp.bfloat16)
    source = """
        const uint i = thread_position_in_grid.x;
        const T v = x[i], root = sqrt(v * v), largest = simd_max(v);
        const T results[] = {metal::exp2(floor(v)), fma(root, v, largest), max(v, T(1)),
                             simd_shuffle_xor(v, 1), simd_prefix_inclusive_sum(v)};
        for (int j = 0; j < 5; ++j) out[j * 32 + i] = results[j];
    """
    v = x.astype(np.float64)
    rows = [2 ** np.floor(v), v * v + v.max(), np.maximum(v, 1), v[np.arange(32) ^ 1], v.cumsum()]
    expected = {"out": np.stack(rows).astype(jnp.bfloat16)}
    return Case(source, {"x": x}, expected, (32,), (32,), template=[("T", jnp.bfloat16)])


@case
def wide_shuffles(rng):
    x = i32(rng.integers(-99, 99, 32))
    source = """
        const uint i = thread_position_in_grid.x;
        out[i] = int(simd_shuffle(long(x[i]) << 40, 31 - i) >> 40);
        out[32 + i] = simd_shuffle_up(x[i] > 0, 1);
        out[64 + i] = int(simd_shuffle(complex64_t(0, x[i]), 3).imag);
    """
    expected = i32([x[::-1], np.append(x[0], x[:-1]) > 0, np.full(32, x[3])])
    return Case(source, {"x": x}, {"out": expected}, (32,), (32,))


@case
def plain_char_is_signed(rng):
    x = rng.integers(0, 256, (16, 4)).astype(np.uint8)
    source = """
        const uint i = thread_position_in_grid.x;
        const char first = ((const device char*)x)[4 * i];
        const char4 all = ((const device char4*)x)[i];
        const unsigned char last = x[4 * i + 3];
        out[i] = first + all.y + char(x[4 * i + 2]) + last;
    """
    expected = i32(x.view(np.int8)[:, :3].sum(1) + x[:, 3])
    return Case(source, {"x": x}, {"out": expected}, (16,), (16,))


@case
def templates_structs_and_complex(rng):
    z = (rng.normal(size=21) + 1j * rng.normal(size=21)).astype(np.complex64)
    points = f32(rng.normal(size=(21, 3)))
    header = """
        #include <metal_math>
        static constant constexpr const half kQuarter = 0.25h;
        struct Colour { float3 rgb; bool4 signs; };  // `rgb` is no swizzle: threadgroup float x[2];
        template <typename T, int N>
        METAL_FUNC T power(T base) {
          if constexpr (N == 1) return base; else return base * power<T, N - 1>(base);
        }
    """
    source = """
        const uint i = thread_position_in_grid.x;
        if constexpr (is_same_v<T, complex64_t>) cubes[i] = power<T, 3>(z[i]) / T(2, 1) - z[i].real;
        else cubes[i] = T::no_such_member;
        const device packed_float3* in = (const device packed_float3*)points;
        Colour colour = {in[i] * 2 + float(kQuarter), float4(in[i], 1) > 0};
        if (all(colour.signs)) colour.rgb.xy = -colour.rgb.yx;
        ((device packed_float3*)moved)[i] = colour.rgb;
    """
    moved = points * 2 + 0.25
    moved = np.where((points > 0).all(1, keepdims=True), moved[:, [1, 0, 2]] * [-1, -1, 1], moved)
    cubes = np.complex64(z.astype(complex) ** 3 / (2 + 1j) - z.real)
    inputs, expected = {"z": z, "points": points}, {"cubes": cubes, "moved": f32(moved)}
    arguments = (source, inputs, expected, (21,), (8,), header, [("T", jnp.complex64)])
    return Case(*arguments, beyond_check="the kernel is a template")


@case
def simd_matrix_product(rng):
    """Four SIMD groups make each 32 by 32 block. No size is a multiple of 8."""
    header = """
        #include <metal_simdgroup_matrix>
        template <typename T>
        void product(const device T* a, const device T* b, device float* c, int3 size, int2 corner,
                     threadgroup float* memory, int own, int group) {
          const int m = size.x, n = size.y, k = size.z, row = group / 2 * 16, col = group % 2 * 16;
          threadgroup T* left = (threadgroup T*)memory;
          threadgroup T* right = left + 32 * 16;
          simdgroup_float8x8 sums[4];
          for (int i = 0; i < 4; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8>(0.f);
          for (int start = 0; start < k; start += 16) {
            for (int i = own; i < 32 * 16; i += 128) {
              const int y = corner.y + i / 16, x = corner.x + i / 16, inner = start + i % 16;
              left[i] = y < m && inner < k ? a[y * k + inner] : T(0);
              right[i] = x < n && inner < k ? b[inner * n + x] : T(0);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
            for (int inner = 0; inner < 16; inner += 8) {
              simdgroup_matrix<T, 8, 8> rows[2], cols[2];
              for (int i = 0; i < 2; ++i) {
                simdgroup_load(rows[i], left + (row + 8 * i) * 16 + inner, 16);
                simdgroup_load(cols[i], right, 16, ulong2(inner, col + 8 * i), true);
              }
              #pragma unroll
              for (int i = 0; i < 4; ++i)
                simdgroup_multiply_accumulate(sums[i], rows[i / 2], cols[i % 2], sums[i]);
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
          }
          for (int i = 0; i < 4; ++i)
            simdgroup_store(sums[i], memory, 32, ulong2(col + i % 2 * 8, row + i / 2 * 8));
          threadgroup_barrier(mem_flags::mem_threadgroup);
          for (int i = own; i < 32 * 32; i += 128) {
            const int y = corner.y + i / 32, x = corner.x + i % 32;
            if (y < m && x < n) c[y * n + x] = memory[i];
          }
          threadgroup_barrier(mem_flags::mem_threadgroup);
        }
    """
    source = """
        threadgroup float memory[32 * 32];
        const int3 size = int3(a0_shape[0], b0_shape[1], a0_shape[1]);
        const int2 corner = int2(threadgroup_position_in_grid.xy) * 32;
        const int own = thread_index_in_threadgroup, group = simdgroup_index_in_threadgroup;
        product<float>(a0, b0, c0, size, corner, memory, own, group);
        product<half>(a1, b1, c1, size, corner, memory, own, group);
        product<bfloat>(a2, b2, c2, size, corner, memory, own, group);
    """
    inputs, expected = {}, {}
    for i, dtype in enumerate([np.float32, np.float16, jnp.bfloat16]):
        a, b = (rng.normal(size=shape).astype(dtype) for shape in [(45, 53), (53, 70)])
        inputs |= {f"a{i}": a, f"b{i}": b}
        expected[f"c{i}"] = f32(a.astype(np.float64) @ b.astype(np.float64))
    return Case(source, inputs, expected, (3 * 128, 2), (128,), header)


@case
def simd_matrix_functions(rng):
    """The second SIMD group has 8 lanes, which stay out."""
    x = f32(rng.normal(size=(12, 13)))
    # Sums of their products are exact in float, so each result has one right rounding.
    h = (rng.integers(-255, 256, (8, 8)) / 64).astype(np.float16)
    b = (rng.integers(-127, 128, (8, 8)) / 32).astype(jnp.bfloat16)
    source = """
        threadgroup float tile[64];
        const uint lane = thread_index_in_simdgroup, quad = lane / 4;
        if (simdgroup_index_in_threadgroup == 0) {
          simdgroup_float8x8 p, q, r(2.5f);
          simdgroup_load(p, x, 13, ulong2(4, 1));
          simdgroup_load(q, x, 13, ulong2(2, 3), true);
          simdgroup_store(p, moved, 11, ulong2(3, 1), true);
          simdgroup_multiply_accumulate(r, p, q, r);
          simdgroup_store(r, out);
          simdgroup_multiply(q, p, q);
          metal::simdgroup_multiply(q, q, make_filled_simdgroup_matrix<float, 8, 8>(0.5f));
          simdgroup_store(q, out + 64);

          // The layout that MLX's kernels assume.
          const uint at = ((quad & 4) + lane / 2 % 4) * 8 + (quad & 2) * 2 + lane % 2 * 2;
          for (int i = 0; i < 2; ++i) out[128 + at + i] = p.thread_elements()[i];
          reinterpret_cast<thread float2&>(r.thread_elements()) = float2(at, at + 1) / 64;
          if (lane % 3 == 0) r.thread_elements() *= simd_sum(1.0f);
          simdgroup_store(r * simdgroup_float8x8(-1), out + 192);

          // Lanes read what others wrote, as they can when they run in step.
          for (int i = 0; i < 2; ++i) tile[63 - 2 * lane - i] = x[2 * lane + i];
          simdgroup_load(p, tile);
          simdgroup_store(p, tile, 8, 0, true);
          for (int i = 0; i < 2; ++i) out[256 + 32 * i + lane] = tile[32 * i + lane];

          simdgroup_half8x8 halves;
          simdgroup_bfloat8x8 bfloats;
          simdgroup_load(halves, h);
          simdgroup_load(bfloats, b);
          simdgroup_multiply(p, p, halves);
          simdgroup_store(p, out + 320);
          simdgroup_multiply_accumulate(halves, halves, halves, halves);
          simdgroup_multiply_accumulate(bfloats, bfloats, bfloats, simdgroup_bfloat8x8(bfloat(3)));
          simdgroup_store(halves, h_out);
          simdgroup_store(bfloats, b_out);
        }
    """
    wide, h64, b64 = (array.astype(np.float64) for array in (x, h, b))
    p, q, turned = wide[1:9, 4:12], wide[3:11, 2:10].T, wide.ravel()[63::-1].reshape(8, 8)
    lane_of_pair = np.arange(32).reshape(2, 2, 4, 2).transpose(0, 2, 1, 3).reshape(8, 4)
    numbered = np.arange(64).reshape(8, 8) * np.where(lane_of_pair % 3 == 0, 11, 1).repeat(2, 1)
    out = [p @ q + 2.5 * np.eye(8), p @ q @ np.full((8, 8), 0.5), p, -numbered / 64, turned.T]
    expected = {
        "out": f32([*out, turned @ h64]),
        "moved": f32(np.pad(p.T, [(1, 1), (3, 0)])),
        "h_out": (h64 @ h64 + h64).astype(np.float16),
        "b_out": (b64 @ b64 + 3 * np.eye(8)).astype(jnp.bfloat16),
    }
    return Case(source, {"x": x, "h": h, "b": b}, expected, (40,), (40,), init_value=0)


@case
def small_matrices(rng):
    x = f32(rng.normal(size=(3, 4, 4)))
    header = """
        #ifdef __FAST_MATH__
        #error this kernel did not ask for fast maths
        #endif
        template <int C, int R>
        void put(device float* out, matrix<float, C, R> m) {
          for (int i = 0; i < C * R; ++i) out[i / R * 4 + i % R] = m[i / R][i % R];
        }
        template <int C, int R>
        void use(const device float* x, device float* out, matrix<float, C, R> diagonal) {
          matrix<float, C, R> a;
          vec<float, C> v;
          vec<float, R> w;
          for (int i = 0; i < C * R; ++i) a[i / R][i % R] = x[i / R * 4 + i % R];
          for (int i = 0; i < C; ++i) v[i] = x[16 + i];
          for (int i = 0; i < R; ++i) w[i] = x[20 + i];
          put(out, 0.5f * a + diagonal - a * 3.0f);
          put(out + 16, transpose(a) * (a + diagonal));
          for (int i = 0; i < R; ++i) out[32 + i] = (a * v)[i];
          for (int i = 0; i < C; ++i) out[36 + i] = (w * a)[i];
        }
    """
    lines, used = [], np.zeros((9, 3, 4, 4))
    wide = x.astype(np.float64)
    for i, (c, r) in enumerate(np.ndindex(3, 3)):
        c, r = c + 2, r + 2
        lines.append(f"use<{c}, {r}>(x, used + {48 * i}, float{c}x{r}(2));")
        for name, column in [("float", 8 if r == 2 else 16), ("half", 4 if r == 2 else 8)]:
            layout = f"sizeof({name}{c}x{r}) == {c * column} && alignof({name}{c}x{r}) == {column}"
            lines.append(f'static_assert({layout}, "layout");')
        a, diagonal = wide[0, :c, :r].T, 2 * np.eye(r, c)
        used[i, 0, :c, :r] = (diagonal - 2.5 * a).T
        used[i, 1, :c, :c] = (a.T @ (a + diagonal)).T
        used[i, 2, 0, :r], used[i, 2, 1, :c] = a @ wide[1, 0, :c], wide[1, 1, :r] @ a
    source = """
        threadgroup float3x3 shared[2];
        const float4x4 four = ((const device float4x4*)x)[2];
        const float3x3 three = ((const device float3x3*)x)[1];
        float2x2 two(x[0], x[1], x[2], x[3]);
        determinants[0] = determinant(two);
        determinants[1] = determinant(three);
        determinants[2] = metal::determinant(four);
        shared[1] = float3x3(four[1].xyz, three[0], float3(1, 2, 3));
        const float3x3 copy = shared[1];
        put(out, copy);
        two *= two;
        two += float2x2(float2(1, 2), float2(3, 4));
        two *= 0.5f;
        two -= float2x2(1);
        put(out + 16, two);
        put(out + 32, float3x2(x[0], x[1], x[2], x[3], x[4], x[5]) * float2x3(three[0], three[1]));
        ((device half4x4*)narrow)[0] = transpose(half4x4(four));
    """
    two, three, four = wide[0, 0].reshape(2, 2).T, wide.reshape(4, 3, 4)[1, :, :3].T, wide[2].T
    out = np.zeros((3, 4, 4))
    out[0, :3, :3] = [four[:3, 1], three[:, 0], [1, 2, 3]]
    out[1, :2, :2] = ((two @ two + [[1, 3], [2, 4]]) / 2 - np.eye(2)).T
    out[2, :2, :2] = (wide.ravel()[:6].reshape(3, 2).T @ three[:, :2]).T
    expected = {
        "used": f32(used),
        "out": f32(out),
        "determinants": f32([np.linalg.det(m) for m in (two, three, four)]),
        "narrow": four.astype(np.float16),
    }
    return Case("\n".join([source, *lines]), {"x": x}, expected, (1,), (1,), header, init_value=0)
