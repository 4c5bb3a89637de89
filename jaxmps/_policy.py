"""Decides whether a kernel pays, or the work is left to XLA. Each device has one row of rules.

Lowering reads a row when a call names no backend, and `accelerate` reads it for each site. A named
backend always runs its kernels.

A rule belongs here only if it gains 1.3 times on a shape that a real model has, by evidence from
the device of its row. Rules are monotonic: more work never moves a call back to XLA.
"""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from ._backends import choice, first_use
from ._backends.backend import REFERENCE, ArrayTypes, Backend
from ._backends.choice import Request
from ._backends.ffi import METAL
from ._backends.mps import MPS
from ._plan.device import is_static


class Rules(NamedTuple):
    """The defaults rule nothing out."""

    # The operations, by name, that XLA runs as fast. It can also fuse them with their neighbours.
    left_to_xla: frozenset[str] = frozenset()
    # The operations on images that XLA runs faster with fewer channels than this.
    fewest_channels: tuple[tuple[str, int], ...] = ()
    # Each item of a vmap takes a threadgroup, so this many items need this many elements each.
    many_items: int = 0
    item_elements: int = 0
    # Instance and group norm run as layer norms for images of up to this many pixels.
    row_pixels: int = 0
    unaligned_row_pixels: int = 0  # if that is no multiple of 4, which rules out wide loads
    channels_last_row_pixels: int = 0  # XLA must then transpose them, to make each group a row

    # The rest is for `accelerate`, whose sites were timed in small networks, with gradients.
    # These are the least sizes that pay.
    row_norm_elements: int = 0
    dense_norm_elements: int = 0  # of a batch norm between dense layers
    image_norm_elements: int = 0
    row_width: int = 0
    pixels: int = 0  # of an image in an instance or group norm
    logits: int = 0
    head_logits: int = 0
    activation_elements: int = 0
    resizing_elements: int = 0  # of the larger side of a pool, an upsampling or a padding
    keeps_image_layers: bool = False  # whether those and depthwise convolutions stay as they are
    keeps_global_maxima: bool = False  # whether XLA is faster at the max pool of a whole image
    prefers_matmuls: bool = False  # whether XLA runs a 1x1 convolution faster as a matmul
    merges_matmuls: bool = False  # whether XLA joins matmuls of one array, and slices the result
    fuses_neighbours: bool = False  # whether XLA fuses elementwise steps into its own norms
    forward_gains: tuple[str, ...] = ()  # the norms and activations that gain without a gradient
    # Whether a replacement is our plain JAX, which beats only some forms of the original.
    runs_plain_jax: bool = False


_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide"})
_ACTIVATIONS = frozenset({"activate", "simple activation"})
_CHEAP_LOSSES = frozenset({"mean_absolute_error", "mean_squared_error", "hinge", "cosine_distance"})
_COSTLY_LOSSES = {
    "sigmoid_cross_entropy",
    "categorical_cross_entropy",
    "huber",
    "log",
    "kl_divergence",
}

# Timed on x86-64, with AVX2 and with AVX-512. Image layers were timed only with AVX-512.
CPU_RULES = Rules(
    left_to_xla=_ARITHMETIC | _CHEAP_LOSSES,
    fewest_channels=(("avg_pool", 4), ("nearest upsample", 16), ("pad", 16)),
    many_items=2**14,
    item_elements=128,
    row_pixels=512,
    unaligned_row_pixels=512,
    row_norm_elements=2**17,
    dense_norm_elements=2**17,
    image_norm_elements=2**15,
    row_width=16,
    logits=2**22,
    head_logits=2**22,
    activation_elements=2**20,
    resizing_elements=2**14,
    prefers_matmuls=True,
    forward_gains=("instance", "group"),
)
# Timed on an H100. There 1x1 convolutions as matmuls change a step by only -3% to +8%.
CUDA_RULES = Rules(
    left_to_xla=_ARITHMETIC
    | _CHEAP_LOSSES
    | _COSTLY_LOSSES
    | {"nearest upsample", "simple activation"},
    many_items=2**10,
    item_elements=256,
    row_pixels=56,
    unaligned_row_pixels=1024,
    channels_last_row_pixels=4,
    row_norm_elements=2**18,
    dense_norm_elements=2**20,
    image_norm_elements=2**20,
    row_width=16,
    pixels=64,
    logits=2**18,
    head_logits=2**22,
    activation_elements=2**22,
    resizing_elements=2**16,
    keeps_global_maxima=True,
    merges_matmuls=True,
    fuses_neighbours=True,
    forward_gains=("gelu_exact",),
)
# Metal works on XLA's CPU arrays, so its rival is the CPU, and the CPU's sizes hold. It must also
# beat the CPU on the Mac at hand: see `_metal_is_faster`.
METAL_RULES = CPU_RULES._replace(left_to_xla=frozenset(), row_pixels=0, unaligned_row_pixels=0)
# The rows for jax-mps come from the counts of `python -m benchmarks passes`. MLX fuses only short
# chains of arithmetic, so the other kernels save launches at any size. The head is a loop, which
# only large logits repay. `accelerate` leaves the image layers, since no count covers them.
PLUGIN_RULES = Rules(
    left_to_xla=_ARITHMETIC,
    head_logits=2**26,
    keeps_image_layers=True,
    forward_gains=("instance", "group", "gelu_exact"),
)
# As plain JAX, a norm saves passes over memory only with its gradient, and a channel norm adds
# about twenty small launches. An activation saves few passes, or none.
PLUGIN_PLAIN_RULES = PLUGIN_RULES._replace(
    left_to_xla=_ARITHMETIC | _ACTIVATIONS,
    dense_norm_elements=2**20,
    image_norm_elements=2**20,
    pixels=64,
    forward_gains=(),
    runs_plain_jax=True,
)
# For `assume_device`, "mps" is the released plugin.
DEVICE_RULES = dict(cpu=CPU_RULES, cuda=CUDA_RULES, metal=METAL_RULES, mps=PLUGIN_PLAIN_RULES)

# The array sizes at which a Mac times Metal against its CPU. Below the first, the CPU finishes in
# about the time of one wait for the GPU.
METAL_SIZES = (4 << 20, 16 << 20, 64 << 20)
# Shorter slices of the classes would slow down every program that leaves its classes whole.
FEWEST_SLICE_CLASSES = 64
# As rows, gamma and beta grow to the size of an image, so enough images must share them.
_FEWEST_ROW_IMAGES = 4
# Fusing a shift into a group norm takes a loop over the whole group for each channel.
_LARGEST_SHIFTED_GROUP = 64
# Under vmap, items of up to this many elements are better joined into one array.
_LARGEST_JOINED_ITEM = 2**14
# A head needs this many classes, and this many times as many as its width.
_HEAD_CLASSES, _HEAD_CLASSES_PER_WIDTH = 2**12, 4
# A fourth matmul needs logits of this many times the size of the weights' gradient.
_RECOMPUTED_LOGITS = 2
_TOO_SMALL = "it is too small to gain"


def rules_for(backend: Backend) -> Rules:
    """By its device, so that the simulator follows the device whose plans it runs."""
    if backend.is_plugin:
        return PLUGIN_RULES
    if backend.device.is_cpu:
        return CPU_RULES
    return METAL_RULES if backend.device == METAL.device else CUDA_RULES


def expected_rules(request: Request) -> Rules | None:
    """For JAX's default device, since tracing does not know the platform.

    None means that XLA would run our plain JAX there, which gains nothing.
    """
    if backend := choice.expected_backend(request):
        return rules_for(backend)
    return PLUGIN_PLAIN_RULES if request is None and choice.expects_plugin() else None


def metal_min_bytes_setting() -> int | None:
    text = os.environ.get("JAXMPS_METAL_MIN_BYTES")
    if text and not text.isdecimal():
        raise ValueError(
            "jaxmps: JAXMPS_METAL_MIN_BYTES must be a whole number of bytes, such as 16777216; "
            f"got {text!r}"
        )
    return int(text) if text else None


def _metal_is_faster(name: str, arrays: ArrayTypes) -> bool:
    sizes = [math.prod(array.shape) * array.dtype.itemsize for array in arrays]
    # A symbolic size may turn out small.
    if not is_static(sizes):
        return False
    min_bytes, crossover = metal_min_bytes_setting(), first_use.METAL_CROSSOVER
    if min_bytes is None and max(sizes) >= METAL_SIZES[0] and choice.metal_passes(crossover):
        assert crossover.result
        min_bytes = (
            crossover.result.depthwise if name == "depthwise_conv" else crossover.result.usual
        )
    return min_bytes is not None and min_bytes <= max(sizes)


def _is_left_to_xla(rules: Rules, name: str, channels: int) -> bool:
    fewest = dict(rules.fewest_channels).get(name, 0)
    return name in rules.left_to_xla or (is_static([channels]) and channels < fewest)


def _kernel_pays(backend: Backend, name: str, arrays: ArrayTypes, batch_rank: int) -> bool:
    rules = rules_for(backend)
    items = [math.prod(array.shape[:batch_rank]) for array in arrays]
    elements = [math.prod(array.shape[batch_rank:]) for array in arrays]
    has_tiny_items = (
        is_static(items + elements)
        and max(items) >= rules.many_items
        and max(elements) < rules.item_elements
    )
    channels = arrays[0].shape[-1] if arrays[0].shape else 0
    if _is_left_to_xla(rules, name, channels) or has_tiny_items:
        return False
    return backend is not METAL or _metal_is_faster(name, arrays)


def automatic_backend(
    name: str,
    platform: str | None,
    arrays: ArrayTypes,
    batch_rank: int,
    is_exported: bool,
    auto_devices: int,
) -> Backend | None:
    """The backend for a call that names none, or None for plain JAX.

    `arrays` are the call's operands and results, whose first `batch_rank` axes count its items.
    `auto_devices` is the size of the Auto mesh that it is on, or else 1.
    """
    # A tensor-parallel model shards an activation's last axis, which the kernel would gather.
    if auto_devices > 1 and name in _ACTIVATIONS:
        return None
    for backend in choice.candidates(platform, arrays):
        # JAX refuses to export the plugin's calls.
        is_allowed = not (is_exported and backend is MPS)
        pays = is_allowed and _kernel_pays(backend, name, arrays, batch_rank)
        if pays and choice.is_ready(backend, arrays):
            return backend
    return None


def layer_backend(named: str | None, rank: int) -> str | None:
    """A layer's rank-1 x is one example of a vmap, which is too little work for a kernel."""
    return named or (REFERENCE.name if rank == 1 else None)


def joins_items(shape: Sequence[int]) -> bool:
    """Whether a vmap over items of this shape should run as one larger call."""
    return is_static(shape) and 0 < math.prod(shape) <= _LARGEST_JOINED_ITEM


def runs_as_rows(request: Request, images: int, pixels: int, has_planes: bool) -> bool:
    """Whether an instance or group norm is faster as a layer norm."""
    if (rules := expected_rules(request)) is None or images < _FEWEST_ROW_IMAGES:
        return False
    if not has_planes:
        return pixels <= rules.channels_last_row_pixels
    return pixels <= (rules.unaligned_row_pixels if pixels % 4 else rules.row_pixels)


def fuses_shift(group_size: int) -> bool:
    """Whether a group norm's kernels should add its shift."""
    return group_size <= _LARGEST_SHIFTED_GROUP


def why_norm_is_slower(rules: Rules, kind: str, shape: Sequence[int], features: int) -> str | None:
    """For `accelerate`. `features` is the number of channels, or the length of a row."""
    elements = math.prod(shape)
    least = rules.image_norm_elements if len(shape) > 2 else rules.dense_norm_elements
    if elements < (rules.row_norm_elements if kind == "row" else least):
        return _TOO_SMALL
    if kind == "row" and features < rules.row_width:
        return "XLA is as fast on rows of this length"
    if kind in ("instance", "group") and elements < shape[0] * features * rules.pixels:
        return "XLA is as fast on images this small"
    return None


def why_activation_is_slower(rules: Rules, name: str, elements: int) -> str | None:
    """For `accelerate`."""
    if elements < rules.activation_elements:
        return _TOO_SMALL
    return "XLA is as fast" if name in rules.left_to_xla else None


def why_depthwise_is_slower(rules: Rules) -> str | None:
    """For `accelerate`. On CPUs and the H100 the kernel gained at every size that was timed."""
    if rules.keeps_image_layers:
        return "this device's own convolution is not known to be slower"
    return None


def why_resizing_is_slower(
    rules: Rules, name: str, elements: int, channels: int, has_gather: bool
) -> str | None:
    """For `accelerate`. The gradient of a gather is so slow that even our plain JAX gains."""
    if rules.keeps_image_layers:
        return "this device's own operations are not known to be slower"
    if elements < rules.resizing_elements:
        return _TOO_SMALL
    if _is_left_to_xla(rules, name, channels) and not has_gather:
        return "XLA is as fast" + " on so few channels" * (name not in rules.left_to_xla)
    return None


def why_loss_is_slower(rules: Rules, positions: int, classes: int, shards: int) -> str | None:
    """For `accelerate`. The classes are split into that many shards."""
    if positions * classes < rules.logits:
        return _TOO_SMALL
    if shards > 1 and classes < shards * FEWEST_SLICE_CLASSES:
        return "each device has too few classes to gain"
    return None


def why_head_is_slower(
    rules: Rules, positions: int, classes: int, width: int, logit_bytes: int, recomputes: bool
) -> str | None:
    """For `accelerate`, which then still considers the cross entropy alone.

    `recomputes` says that the backward pass takes a fourth matmul.
    """
    if classes < max(_HEAD_CLASSES, _HEAD_CLASSES_PER_WIDTH * width):
        return "there are too few classes to gain"
    if positions * classes < rules.head_logits:
        return "the logits are small"
    # The head sums the weights' gradient in an array of its own, of float32 or wider.
    if positions * min(logit_bytes, 4) < width * 4:
        return "the weights are larger than the logits"
    if recomputes and positions * min(logit_bytes, 4) < width * 4 * _RECOMPUTED_LOGITS:
        return "it would take a fourth matmul, to save little memory"
    return None
