"""The site of a pool, an upsampling or a padding."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .._checks import Checker
from .._jax.sharding import shards_along
from .._ops.image_operation import Resizing
from .._ops.images import LONGEST_RESULT
from .._ops.resample import Replicate
from .graph import Arrays, JaxprNode, JaxprValue
from .replay import bind
from .sites import Property, Site, described, nodes_between
from .views import Access

_Size = TypeVar("_Size")


class ImageAxes(NamedTuple):
    """Which axes of an array are its pixels and its channels. All others are the batch."""

    pixel_axes: tuple[int, ...]  # one or two
    channel_axis: int

    @classmethod
    def of(cls, changes: Sequence[bool]) -> "ImageAxes | None":
        """`changes` says of each axis whether an operation acts along it."""
        first, end = changes.index(True), len(changes) - (not changes[-1])
        channel_axis = first - 1 if changes[-1] else end
        fits = end - first <= 2 and channel_axis >= 0
        return cls(tuple(range(first, end)), channel_axis) if fits else None

    @property
    def is_channels_first(self) -> bool:
        return self.channel_axis < self.pixel_axes[0]

    def of_pixels(self, sizes: Sequence[_Size], neutral: _Size) -> tuple[_Size, ...]:
        """Picks the entries for the rows and the columns. A sequence is an image of one row."""
        return (neutral, *(sizes[axis] for axis in self.pixel_axes))[-2:]


class NearMiss(NamedTuple):
    origin: JaxprNode
    title: str
    reason: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResizingSite(Site):
    supported = frozenset({Property.MORE_VARYING})

    kind: str  # for `explain`
    operation: Resizing
    x: JaxprValue
    layout: ImageAxes
    views: tuple[JaxprNode, ...] = ()  # that come after the operation
    order: tuple[int, ...] | None = None  # of x's axes in the result, if they are transposed

    @property
    def title(self) -> str:
        return f"{self.kind} of {described(self.x)}"

    @property
    def replacement(self) -> str:
        operation = self.operation
        if isinstance(operation, Replicate) and operation.upsamples and operation.pads:
            return "jaxmps.upsample + padding"
        return "jaxmps." + operation.name.split()[-1]

    @property
    def has_gather(self) -> bool:
        return any(node.op == "gather" for node in self.nodes)

    def inputs(self) -> list[JaxprValue]:
        return [self.x]

    def keeps_splits(self, devices: int) -> bool:
        """An Auto mesh may split the pixels, which XLA's own operations leave split."""
        return False

    def properties(self) -> set[Property]:
        found = super().properties()
        if any(shards_along(self.x.type, axis) > 1 for axis in self.layout.pixel_axes):
            found.add(Property.SPLIT_REDUCTION)
        if max(*self.x.shape, *self.result.shape) > LONGEST_RESULT:
            found.add(Property.TOO_LONG)
        # A resize computes its weights in float64 if it may, and that does no harm.
        if self.result.dtype == self.x.dtype:
            found.discard(Property.FLOAT64)
        return found

    def run(self, arrays: Arrays) -> Sequence[jax.Array]:
        new_axes = [-3] * (2 - len(self.layout.pixel_axes))
        x = jnp.expand_dims(jnp.moveaxis(arrays[self.x], self.layout.channel_axis, -1), new_axes)
        y = self.operation(x, Checker("accelerate").backend(None))
        y = jnp.moveaxis(y.squeeze(new_axes), -1, self.layout.channel_axis)
        for node in self.views:
            (y,) = bind(node, [y])
        return [y.transpose(self.order) if self.order else y]


def nodes_from(x: JaxprValue, result: JaxprValue) -> frozenset[JaxprNode]:
    return nodes_between(result, [(Access.whole(x),)])
