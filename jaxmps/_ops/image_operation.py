"""What the operations on channels-last images share: their custom calls and their sharding."""

import abc
import dataclasses
import math
from collections.abc import Callable, Set
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from .._backends.backend import REFERENCE
from .._backends.choice import Request
from .._checks import compute_dtype
from .._jax.arrays import present
from .._jax.call import Call
from .._jax.derivatives import apply
from .._jax.operation import Gradients, Operation, Target
from .._jax.partition import Partition, Split
from .._jax.pieces import Pieces
from .._jax.sharding import shards_along, spec_of

Arrays = dict[str, jax.Array]
Shape = tuple[int, ...]


class ImageCall(Call):
    """One custom call. The arrays have the kernels' names, and one leading axis."""

    def __init__(self, target: Target, arrays: Arrays) -> None:
        real = compute_dtype(*arrays.values())
        super().__init__(target, real)
        # Only a GPU's float kernels read 16 bits. A CPU's would need a copy for each dtype.
        if self.setting.device.is_cpu or real.itemsize == 8:
            floats = {n: x for n, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
            arrays = arrays | {name: x.astype(real) for name, x in floats.items()}
        self.given = self.operands(arrays)


def in_pieces(
    target: Target, function: Callable[[Target, Arrays], Arrays], arrays: Arrays
) -> Arrays:
    """Cuts the images and the channels into pieces, so that XLA can shard either of them.

    The first array has every image. A result named "sums" is summed over the images.
    """
    shape = next(iter(arrays.values())).shape
    images = {name: x.reshape(-1, *x.shape[-3:]) for name, x in arrays.items()}
    pieces = Pieces.along_axis_0(target, (math.prod(shape[:-3]),))
    parts = target.piece_count(shape[-1])

    def on_batch(channels: Arrays) -> Arrays:
        batch = dataclasses.replace(pieces, target=target.mapped(parts))
        found = batch.map(function, channels).items()
        return {name: batch.total(y) if name == "sums" else batch.join(y) for name, y in found}

    if parts == 1:
        return on_batch(images)
    split = {name: x.reshape(*x.shape[:-1], parts, -1) for name, x in images.items()}
    found = jax.vmap(on_batch, -2, -2)(split)
    return {name: y.reshape(*y.shape[:-2], -1) for name, y in found.items()}


def has_whole_images(x: jax.Array) -> bool:
    """If a mesh splits the pixels, a kernel would need those of another device."""
    return shards_along(x, -3) == shards_along(x, -2) == 1


class ImageInputs(NamedTuple):
    x: jax.Array  # (..., rows, columns, channels)


class Resizing(Operation[ImageInputs, jax.Array, jax.Array | None]):
    """An operation that changes only the number of pixels, and whose gradient does not read x.

    It may save one array of y's shape, which the kernels call `winners`.
    """

    @abc.abstractmethod
    def output_pixels(self, rows: int, columns: int) -> Shape:
        """The rows and columns of y, given those of x."""

    @abc.abstractmethod
    def launch(self, call: ImageCall, shape: Shape, save: bool) -> Arrays:
        """Makes y if the call was given x, and dx if it was given dy. `shape` is that of x."""

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-3], *self.output_pixels(*shape[-3:-1]), shape[-1])

    def __call__(self, x: jax.Array, request: Request) -> jax.Array:
        # With an empty result there is nothing to launch.
        is_empty = 0 in self.output_shape(x.shape)
        return apply(self, ImageInputs(x), REFERENCE if is_empty else request)

    def is_linear_in(self, names: Set[str]) -> bool:
        return True

    def fold_vmap_axis(self, item: ImageInputs, unmapped: Set[str]) -> Self:
        return self

    def linearized(
        self, inputs: ImageInputs, outputs: jax.Array, tangents: ImageInputs
    ) -> tuple[ImageInputs, ImageInputs]:
        return tangents, tangents

    def partition(self, inputs: ImageInputs) -> Partition:
        images = Split(*spec_of(inputs.x))
        return Partition(images, images, images, kernels_fit=has_whole_images(inputs.x))

    def _run(self, target: Target, x: jax.Array, arrays: Arrays, save: bool) -> Arrays:
        def run(target: Target, piece: Arrays) -> Arrays:
            images, *_, channels = next(iter(piece.values())).shape
            return self.launch(ImageCall(target, piece), (images, *x.shape[-3:-1], channels), save)

        found = in_pieces(target, run, arrays)
        return {name: y.reshape(*x.shape[:-3], *y.shape[1:]) for name, y in found.items()}

    def forward(
        self, target: Target, inputs: ImageInputs, save: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        found = self._run(target, inputs.x, dict(x=inputs.x), save)
        return found["y"], found.get("winners")

    def backward(
        self,
        target: Target,
        inputs: ImageInputs,
        saved: jax.Array | None,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        arrays = present(dict(dy=cotangents, winners=saved))
        return dict(x=self._run(target, inputs.x, arrays, save=False)["dx"])
