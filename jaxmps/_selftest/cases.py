"""The calls that the self-check makes, and the measuring of their errors and times.

They are the catalogue's, and some that reach the other kernels. Beside them are the formulas of
flax and optax, to be timed where those may not be installed.
"""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._ops.arithmetic import multiply
from .._ops.catalog import CATALOG, Entry, Sizes
from .._ops.depthwise import depthwise_conv
from .._ops.loss.api import cross_entropy, loss
from .._ops.loss.spec import SOFTMAX
from .._ops.norm.channel_api import batch_norm, instance_norm, shifted_group_norm
from .._ops.norm.row_norms import add_rms_norm, rms_norm

UsualFormula = Callable[..., jax.Array]

_EPSILON = 1e-5


def _norm(
    axes: Sequence[int] | None,
    x: jax.Array,
    gamma: jax.Array,
    beta: jax.Array | None = None,
    mean: jax.Array | None = None,
    variance: jax.Array | None = None,
    channel_axis: int = -1,
    num_groups: int = 0,
    activation: str = "identity",
) -> jax.Array:
    """Statistics are over `axes`, or with None over each plane. Without beta, it is RMS norm."""
    others = [axis for axis in range(x.ndim) if axis != channel_axis % x.ndim]

    def along_channels(vector: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector, others).astype("float32")

    def average(values: jax.Array) -> jax.Array:
        means = values.mean(axes or others[1:], keepdims=True)
        if not num_groups:
            return means
        of_groups = means.reshape(*means.shape[:-1], num_groups, -1).mean(-1)
        return jnp.repeat(of_groups, x.shape[-1] // num_groups, -1)

    wide = x.astype("float32")
    if beta is None:
        return wide * (jax.lax.rsqrt(average(wide * wide) + _EPSILON) * along_channels(gamma))
    mean = average(wide) if mean is None else along_channels(mean)
    if variance is None:
        variance = jnp.maximum(0, average(wide * wide) - mean * mean)
    else:
        variance = along_channels(variance)
    y = (wide - mean) * (jax.lax.rsqrt(variance + _EPSILON) * along_channels(gamma))
    return getattr(jax.nn, activation)((y + along_channels(beta)).astype(x.dtype))


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def _dense_cross_entropy(
    predictions: jax.Array, labels: jax.Array, kind: str, channel_axis: int = -1
) -> jax.Array:
    return -(labels * jax.nn.log_softmax(predictions, channel_axis)).sum(channel_axis).mean()


def _depthwise_conv(
    x: jax.Array, weights: jax.Array, bias: jax.Array, strides: int = 1
) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(
        x, weights, (strides, strides), "SAME", None, None, layout, len(bias)
    )
    return y + jnp.expand_dims(bias, (0, 1, 2))


def _max_pool(x: jax.Array, window_shape: int, strides: int, padding: str) -> jax.Array:
    window, steps = ((1, size, size, 1) for size in (window_shape, strides))
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, steps, padding)


# The keys name entries of the catalogue, and each formula takes its entry's arguments.
USUAL: dict[str, UsualFormula] = {
    **dict.fromkeys(["batch_norm", "batch_norm_inference"], functools.partial(_norm, (0, 1, 2))),
    **dict.fromkeys(["instance_norm", "group_norm"], functools.partial(_norm, None)),
    **dict.fromkeys(["layer_norm", "rms_norm"], functools.partial(_norm, (-1,))),
    "depthwise_conv": _depthwise_conv,
    "max_pool": _max_pool,
    "cross_entropy": _cross_entropy,
    "softmax_cross_entropy": _dense_cross_entropy,
}


SIDE = CHANNELS = 32
# No device holds a row of this length in one threadgroup.
_LONG_ROW = 20000


class Case(NamedTuple):
    name: str
    function: Callable[..., jax.Array]  # takes arrays of numbers between 0 and 1, and `backend`
    shapes: Sequence[tuple[int, ...]]
    dtype: str = "float32"
    usual: UsualFormula | None = None  # the same function, as flax or optax computes it

    def on(self, backend: str | None) -> Callable[..., jax.Array]:
        return functools.partial(self.function, backend=backend)


def _case(entry: Entry, sizes: Sizes, variant: str = "", dtype: str = "float32") -> Case:
    def bound(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        def call(*arrays: jax.Array, **options: str | None) -> jax.Array:
            named = dict(zip(entry.arrays, arrays, strict=True))
            return function(**named, **entry.indices(sizes), **options)

        return call

    usual = USUAL.get(entry.name)
    usual = usual and bound(functools.partial(usual, **entry.options))
    name = ", ".join(filter(None, [entry.name, variant]))
    return Case(name, bound(entry), [*entry.shapes(sizes).values()], dtype, usual)


def _classify(logits: jax.Array, backend: str) -> jax.Array:
    """The last logit is -inf, since Metal's fast math promises nothing for infinity."""
    labels = jnp.arange(len(logits))
    return loss(logits.at[:, -1].set(-jnp.inf), labels, kind=SOFTMAX, backend=backend)


def _square(x: jax.Array, backend: str) -> jax.Array:
    """Binds one buffer to two slots, which Metal's specification does not promise to support."""
    return multiply(x, x, backend=backend)


def first_use_cases() -> list[Case]:
    """Small calls that have barriers, several launches, and results that share a page."""
    # ReLU suits only arrays so small that no element is within rounding of its kink.
    block = Entry(
        batch_norm, dict(x="bc", gamma="c", beta="c", residual="bc"), dict(activation="relu")
    )
    return [
        _case(block, dict(b=40, l=1, c=24, v=1), "residual, relu")._replace(usual=None),
        Case("loss, class indices", _classify, [(7, 1001)]),
    ]


def all_cases(batch: int) -> list[Case]:
    sizes = dict(b=batch, l=SIDE, w=SIDE, c=CHANNELS, d=SIDE * CHANNELS, v=1001)
    images, planes = (dict(x=axes, gamma="c", beta="c") for axes in ("blwc", "bclw"))
    capped: dict[str, str | float] = dict(
        z_loss=0.1, soft_cap=0.5, return_logsumexp=True, reduction="none"
    )
    variants = {
        "channels first, gelu": Entry(
            instance_norm, planes, dict(channel_axis=1, activation="gelu")
        ),
        "gated branch": Entry(
            add_rms_norm, dict(x="bld", branch="bld", branch_bias="d", branch_scale="b1d")
        ),
        "7x7, stride 2": Entry(
            depthwise_conv, dict(x="blwc", weights="771c", bias="c"), dict(strides=2)
        ),
        "classes first": Entry(
            loss, dict(predictions="bclw", labels="bclw"), dict(kind=SOFTMAX, channel_axis=1)
        ),
    }
    training = Entry(batch_norm, images, dict(activation="silu"))
    shifted = Entry(shifted_group_norm, dict(images, shift="bc"), dict(num_groups=8))
    with_options = Entry(cross_entropy, dict(logits="blv"), capped, takes_indices=True)
    return [
        *first_use_cases(),
        *(_case(entry, sizes) for entry in [*CATALOG, shifted]),
        *(_case(entry, sizes, variant) for variant, entry in variants.items()),
        *(_case(training, sizes, f"silu, {dtype}", dtype) for dtype in ("float16", "bfloat16")),
        _case(with_options, sizes, "z-loss, soft cap")._replace(usual=None),
        Case("rms_norm, long rows", rms_norm, [(batch, _LONG_ROW), (_LONG_ROW,)]),
        Case("multiply(x, x)", _square, [(batch, SIDE, SIDE, CHANNELS)]),
    ]


# This is relative to an array's largest value. One rounding to the array's type is added to it.
_TOLERANCE = 2e-5


def cpu_device() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def _compile(
    function: Callable[..., jax.Array], given: Sequence[np.ndarray], device: jax.Device
) -> Callable[[], Sequence[jax.Array]]:
    def both_passes(cotangent: jax.Array, *arrays: jax.Array) -> Sequence[jax.Array]:
        value, pullback = jax.vjp(function, *arrays)
        return value, *pullback(cotangent)

    arguments = jax.device_put(given, device)
    compiled = jax.jit(both_passes).lower(*arguments).compile()
    return lambda: jax.block_until_ready(compiled(*arguments))


class Trial:
    """A case with its data. The expected results are the reference's, in float64 on the CPU."""

    def __init__(self, case: Case) -> None:
        self.case = case
        rng = np.random.default_rng(0)
        arrays = [rng.uniform(0.05, 0.95, s).astype(jnp.dtype(case.dtype)) for s in case.shapes]
        result = jax.eval_shape(case.on("reference"), *arrays)
        self._arguments = [np.asarray(rng.uniform(-0.5, 1.5, result.shape), result.dtype), *arrays]

    def compile(
        self, function: Callable[..., jax.Array], device: jax.Device
    ) -> Callable[[], Sequence[jax.Array]]:
        """Returns a function that runs both passes on the trial's data."""
        return _compile(function, self._arguments, device)

    @functools.cached_property
    def _expected(self) -> list[np.ndarray]:
        with jax.enable_x64(True):
            wide = [array.astype(np.float64) for array in self._arguments]
            return [*map(np.asarray, _compile(self.case.on("reference"), wide, cpu_device())())]

    def error(self, results: Sequence[jax.Array], right: Sequence[jax.Array] = ()) -> float:
        """The largest error in any result, relative to that result's largest value."""
        wanted = [np.asarray(result, np.float64) for result in right] or self._expected
        errors = [
            np.abs(np.asarray(result, np.float64) - expected).max() / np.abs(expected).max()
            for result, expected in zip(results, wanted, strict=True)
        ]
        return float(max(errors)) if np.isfinite(errors).all() else math.inf

    def accepts(self, error: float) -> bool:
        return error <= _TOLERANCE + float(jnp.finfo(self.case.dtype).eps) / 2


def run_times(run: Callable[[], Sequence[jax.Array]], seconds: float) -> list[float]:
    """Repeats the run for about that long, and returns the time of each."""
    times: list[float] = []
    while sum(times) < seconds and len(times) < 100:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times
