"""Whether a replacement pays. The limits come from timing small networks, with gradients.

docs/accelerate.md lists them. XLA fuses elementwise neighbours into its own norms, and nothing into
a custom call, so a site's surroundings count as much as its size.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._backends.choice import Request, expected_backend, expects_plugin
from .._ops.loss.class_shards import FEWEST_CLASSES
from .cross_entropy import LossSite
from .graph import JaxprNode, JaxprValue
from .head import HeadSite
from .norm_site import NormSite
from .sites import Site
from .terms import ELEMENTWISE
from .views import is_float, is_view, source


class Limits(NamedTuple):
    """The least sizes that pay."""

    row_elements: int  # of the x of a layer or RMS norm
    dense_elements: int  # of a batch norm's between dense layers
    image_elements: int  # of any other norm's
    row_widths: range
    pixels: int  # of an image that is normalised by itself
    logits: int
    logits_of_few_classes: int
    head_logits: int = 2**22
    fuses_neighbours: bool = False  # whether the compiler takes elementwise steps into its norms
    forward_gains: tuple[str, ...] = ()  # the kinds of norm that gain without a backward pass


CPU_LIMITS = Limits(
    row_elements=2**17,
    dense_elements=2**17,
    image_elements=2**15,
    row_widths=range(16, 2**62),
    pixels=1,
    logits=2**22,
    logits_of_few_classes=2**14,
    forward_gains=("instance", "group"),
)
GPU_LIMITS = Limits(
    row_elements=2**18,
    dense_elements=2**20,
    image_elements=2**20,
    row_widths=range(16, 2**14 + 1),
    pixels=64,
    logits=2**18,
    logits_of_few_classes=2**18,
    fuses_neighbours=True,
)
# These two come from counts, not times. MLX fuses no reduction, so our kernels save both passes and
# launches at any size. A head is a loop there, which only the memory of large logits repays.
PLUGIN_KERNEL_LIMITS = Limits(1, 1, 1, range(1, 2**62), 1, 1, 1, head_logits=2**26)
# As plain JAX, an image norm saves three or more passes for about ten more small launches.
PLUGIN_PLAIN_LIMITS = PLUGIN_KERNEL_LIMITS._replace(
    dense_elements=2**20, image_elements=2**20, pixels=64
)

_FEW_CLASSES = 32
_HEAD_CLASSES, _HEAD_CLASSES_PER_WIDTH = 2**12, 4
_TOO_SMALL = "it is too small to gain"
_PRODUCTS = ("conv_general_dilated", "dot_general")
_HORIZON = 32


def expected_limits(request: Request) -> Limits | None:
    """For JAX's default device. None where XLA would run our plain JAX, which gains nothing."""
    backend = expected_backend(request)
    if backend is None:
        return PLUGIN_PLAIN_LIMITS if request is None and expects_plugin() else None
    if backend.is_plugin:
        return PLUGIN_KERNEL_LIMITS
    return CPU_LIMITS if backend.device.is_cpu else GPU_LIMITS


def _nearest_product(
    start: Iterable[JaxprNode], step: Callable[[JaxprNode], Iterable[JaxprNode]]
) -> str | None:
    nodes = [*start]
    for node in nodes:
        if node.op in _PRODUCTS:
            return node.op
        if len(nodes) < _HORIZON:
            nodes += (other for other in step(node) if other not in nodes)
    return None


def _products_around(norm: NormSite) -> set[str | None]:
    def producers(values: Iterable[JaxprValue]) -> list[JaxprNode]:
        return [v.producer for v in values if v.producer and v.size * 2 >= norm.result.size]

    before = _nearest_product(
        producers([norm.arrays["x"][-1].value]), lambda n: producers(n.inputs)
    )
    after = _nearest_product(norm.result.users, lambda n: (u for v in n.outputs for u in v.users))
    return {before, after} - {None}


def placed(norm: NormSite) -> NormSite:
    """XLA runs convolutions with the channels last, so beside one, moving them there is free."""
    if norm.is_own or "conv_general_dilated" not in _products_around(norm):
        return norm
    moved = dataclasses.replace(norm, channels_last=True)
    return norm if moved.obstacle() else moved


def _users(value: JaxprValue) -> list[JaxprNode]:
    """Of it and of its views."""
    return [
        n for user in value.users for n in (_users(user.outputs[0]) if is_view(user) else [user])
    ]


def _has_step_before(norm: NormSite) -> bool:
    """One whose result XLA would never store. Products take in a sum themselves."""
    x = source(norm.arrays["x"][-1].value)
    is_step = x.op in ELEMENTWISE - {"add", "sub"}
    return is_step and not x.is_result and norm.nodes.issuperset(_users(x))


def _has_step_after(norm: NormSite) -> bool:
    """A sum that follows the bare norm is a skip connection, which another norm takes in."""
    steps = ELEMENTWISE if norm.activation else ELEMENTWISE - {"add"}
    users = _users(norm.result)
    return bool(users) and not norm.result.is_result and all(user.op in steps for user in users)


def _of_norm(norm: NormSite, limits: Limits) -> str | None:
    form, x = norm.form, norm.operands["x"].arrangement
    features = math.prod(x.shape[axis] for axis in form.feature_axes)
    least = limits.image_elements if len(x.shape) > 2 else limits.dense_elements
    if norm.result.size < (limits.row_elements if form.kind == "row" else least):
        return _TOO_SMALL
    if form.kind == "row" and features not in limits.row_widths:
        return "XLA is as fast on rows of this length"
    if (
        form.kind in ("instance", "group")
        and norm.result.size < x.shape[0] * features * limits.pixels
    ):
        return "XLA is as fast on images this small"
    if x.transposes and not _products_around(norm):
        return "its input would have to be transposed"
    if limits.fuses_neighbours and _has_step_before(norm):
        return "XLA fuses it with the step before"
    if limits.fuses_neighbours and form.kind != "row" and _has_step_after(norm):
        return "XLA fuses it with the step after"
    return None


def _has_other_gradient(loss: LossSite) -> bool:
    """XLA writes the sum of all the logits' gradients as one array, but ours must stand apart."""
    others = (user for user in _users(loss.logits[-1].value) if user not in loss.nodes)
    return any(user.op != "stop_gradient" and any(map(is_float, user.outputs)) for user in others)


def _of_loss(loss: LossSite, limits: Limits) -> str | None:
    classes = loss.classes.size
    least = limits.logits_of_few_classes if classes <= _FEW_CLASSES else limits.logits
    if math.prod(loss.shape) < least:
        return _TOO_SMALL
    logits = loss.logits_operand()
    shards = logits.split_axes().get((loss.classes,), 1) if logits else 1
    if shards > 1 and classes < shards * FEWEST_CLASSES:
        return "each device has too few classes to gain"
    if _has_other_gradient(loss):
        return "another term uses the logits, and their gradient would be stored twice"
    return None


def _of_head(head: HeadSite, limits: Limits) -> str | None:
    classes = head.loss.classes.size
    if classes < max(_HEAD_CLASSES, _HEAD_CLASSES_PER_WIDTH * head.width):
        return "there are too few classes to gain"
    if math.prod(head.loss.shape) < limits.head_logits:
        return "the logits are small"
    # The head sums the weights' gradient in an array of its own, of float32 or wider.
    if head.loss.losses.size * min(head.matmul.outputs[0].dtype.itemsize, 4) < head.width * 4:
        return "the weights are larger than the logits"
    return None


def needs_gradient(site: Site, limits: Limits) -> bool:
    """Whether it pays only with its backward pass, as most norms do."""
    if not isinstance(site, NormSite) or site.is_own:
        return False
    return site.form.kind not in limits.forward_gains


def why_slower(site: Site, limits: Limits) -> str | None:
    """None if the replacement pays."""
    match site:
        case NormSite(is_own=False):
            return _of_norm(site, limits)
        case LossSite():
            return _of_loss(site, limits)
        case HeadSite():
            return _of_head(site, limits)
    return None
