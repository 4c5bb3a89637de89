"""Translates a call of a flax or equinox layer into a call of one of jaxmps's norm functions.

It imports no framework.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ._checks import Checker
from ._jax.sharding import batched_like, replicated
from ._ops.activation import Activation
from ._ops.axes import Folding, sorted_axes
from ._ops.norm import row_norms
from ._ops.norm.channel_api import (
    UNBOUND_ADVICE,
    batch_norm_inference,
    group_norm,
    instance_norm,
    norm_over_shards,
)
from ._ops.norm.moments import Moments
from ._ops.norm.named_axes import Shards
from ._ops.norm.spec import NormKeywords, RowKeywords, parse, parse_rows
from ._policy import layer_backend

_Affine = tuple[jax.Array | None, jax.Array | None]  # scale and bias
_Axes = int | Iterable[int]


class Layer(Protocol):
    """The settings that linen and nnx layers have under the same names."""

    epsilon: float
    activation: Activation
    backend: str | None
    axis_index_groups: Sequence[Sequence[int]] | None


class Elements(NamedTuple):
    """The arguments that have one entry for each element of x, or broadcast to x's shape."""

    x: jax.Array
    residual: jax.Array | None
    mask: jax.Array | None

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Elements":
        return jax.tree.map(function, self)


def elements(
    check: Checker, x: ArrayLike, residual: ArrayLike | None, mask: ArrayLike | None
) -> Elements:
    x = check.array("x", x)
    if residual is not None:
        residual = check.same_shape("residual", check.array("residual", residual), x.shape)
    if mask is not None:
        mask = check.broadcasts("mask", check.array("mask", mask), x.shape, "x's shape")
        mask = mask.astype(bool)
    return Elements(x, residual, mask)


def result_type(*arrays: jax.Array | None) -> np.dtype:
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.dtype("float32")


def blended(momentum: float, running: jax.Array, new: jax.Array, count: jax.Array) -> jax.Array:
    """Updates a running statistic with one batch. A channel with a count of 0 is unchanged."""
    return jnp.where(count > 0, momentum * running + (1 - momentum) * new, running)


def batch_features(check: Checker, axis: _Axes, x: jax.Array) -> Folding:
    axes = sorted_axes(check, "axis", axis, x.shape)
    return Folding.of(x, axes, min(axes, default=x.ndim))


def instance_features(check: Checker, feature_axes: _Axes, x: jax.Array) -> Folding:
    axes = sorted_axes(check, "feature_axes", feature_axes, x.shape)
    if 0 in axes:
        raise check.value_error(
            f"feature_axes must not include axis 0, the batch; got {feature_axes} for x of shape "
            f"{x.shape}"
        )
    return Folding.of(x, axes, min(axes, default=x.ndim))


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """A flax layer, and the arrays of one call of it.

    A layer may have any number of feature axes. A `Folding` merges them into the one channel axis
    that jaxmps's functions take.
    """

    check: Checker
    layer: Layer
    given: Elements
    scale: jax.Array | None
    bias: jax.Array | None
    dtype: DTypeLike
    axis_name: Hashable | None

    @property
    def shards(self) -> Shards:
        groups = self.layer.axis_index_groups
        return Shards(
            self.check.named_axes(self.axis_name, UNBOUND_ADVICE),
            None if groups is None else tuple(map(tuple, groups)),
        )

    def frozen_norm(self, features: Folding, mean: jax.Array, variance: jax.Array) -> jax.Array:
        batch, axis = _fold_batch(features, self.given)
        vectors = self._vectors(features, mean=mean, var=variance)
        statistics = features.flatten(mean), features.flatten(variance)
        keywords = self._keywords(batch, axis)._asdict()
        y = batch_norm_inference(batch.x, *vectors, *statistics, **keywords)
        return _unfold_batch(features, y)

    def batch_norm(self, features: Folding) -> tuple[jax.Array, Moments]:
        """Returns the result, and the batch's statistics in the shape of the features."""
        batch, axis = _fold_batch(features, self.given)
        y, moments = self._over_shards(batch, self._vectors(features), axis, group_size=1)
        return _unfold_batch(features, y), replicated(Moments(*map(features.unflatten, moments)))

    def instance_norm(self, features: Folding) -> jax.Array:
        images, vectors = self.given.map(features.fold), self._vectors(features)
        return features.unfold(self._each_image(images, vectors, features.position, None))

    def group_norm(self, num_groups: int, reduction_axes: _Axes | None) -> jax.Array:
        shape = self.given.x.shape
        default = (*range(1, len(shape) - 1), -1)
        axes = default if reduction_axes is None else reduction_axes
        reduced = sorted_axes(self.check, "reduction_axes", axes, shape)
        if len(shape) - 1 not in reduced:
            raise self.check.value_error(
                f"reduction_axes must include the last axis, the features; got {axes} for x of "
                f"shape {shape}"
            )
        batch = Folding.of(self.given.x, tuple(i for i in range(len(shape)) if i not in reduced), 0)
        features = Folding.of(self.given.x, (len(shape) - 1,), 0)
        images, vectors = self.given.map(batch.fold), self._vectors(features)
        return batch.unfold(self._each_image(images, vectors, images.x.ndim - 1, num_groups))

    def row_norm(self, reduction_axes: _Axes, feature_axes: _Axes, *, centred: bool) -> jax.Array:
        """Layer norm, or RMS norm if not `centred`. The two sets of axes are independent."""
        check, x = self.check, self.check.floating("x", self.given.x)
        reduced = sorted_axes(check, "reduction_axes", reduction_axes, x.shape)
        features = sorted_axes(check, "feature_axes", feature_axes, x.shape)
        sizes = tuple(x.shape[axis] for axis in features)
        for name, array in [("scale", self.scale), ("bias", self.bias)]:
            if array is not None and array.shape not in (sizes, (math.prod(sizes),)):
                raise self._shape_error(name, array, sizes)
        shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
        arrays = jax.tree.map(lambda a: a.reshape(shape), dict(gamma=self.scale, beta=self.bias))
        layer, mask = self.layer, self.given.mask
        keywords = RowKeywords(layer.epsilon, 0, layer.activation, mask, self.dtype, layer.backend)
        spec, inputs = parse_rows(check, centred, x, arrays, reduced, keywords)
        backend = check.backend(layer.backend)
        if self.axis_name is None:
            return row_norms.row_norm(spec, reduced, backend, inputs).y
        with _explaining_index_groups(check):
            return row_norms.normalize_along(
                spec, reduced, backend, inputs, self.shards._asdict()
            ).y

    def _shape_error(self, name: str, array: jax.Array, sizes: tuple[int, ...]) -> ValueError:
        return self.check.value_error(
            f"the layer's {name} has shape {array.shape}, but x, of shape {self.given.x.shape}, "
            f"has features of shape {sizes}"
        )

    def _keywords(self, folded: Elements, axis: int) -> NormKeywords:
        layer, arrays = self.layer, (folded.residual, folded.mask)
        backend = layer_backend(self.check.backend_name(layer.backend), self.given.x.ndim)
        return NormKeywords(layer.epsilon, axis, layer.activation, *arrays, self.dtype, backend)

    def _vectors(self, features: Folding, **statistics: jax.Array) -> _Affine:
        """Returns the scale and bias, flattened. It also checks the shapes of any statistics."""
        named = dict(scale=self.scale, bias=self.bias, **statistics)
        for name, array in named.items():
            if array is not None and array.shape != features.sizes:
                raise self._shape_error(name, array, features.sizes)
        return jax.tree.map(features.flatten, (self.scale, self.bias))

    def _each_image(
        self, images: Elements, vectors: _Affine, axis: int, num_groups: int | None
    ) -> jax.Array:
        """Group norm, or instance norm if `num_groups` is None."""
        x = images.x
        if self.axis_name is None:
            keywords = self._keywords(images, axis)._asdict()
            if num_groups is None:
                return instance_norm(x, *vectors, **keywords)
            return group_norm(x, *vectors, num_groups=num_groups, **keywords)

        # Only batch norm reduces over a named axis, so each image becomes a batch of one.
        def one(image: Elements) -> jax.Array:
            size = 1 if num_groups is None else x.shape[axis] // num_groups
            return self._over_shards(image.map(lambda a: a[None]), vectors, axis, size)[0][0]

        images = images.map(lambda a: jnp.broadcast_to(a, x.shape[:1] + a.shape[1:]))
        return jax.vmap(one)(batched_like(images, x))

    def _over_shards(
        self, batch: Elements, vectors: _Affine, axis: int, group_size: int
    ) -> tuple[jax.Array, Moments]:
        """Batch norm whose statistics are shared by groups of channels, and across `axis_name`."""
        keywords = self._keywords(batch, axis)
        spec, inputs = parse(self.check, batch.x, dict(gamma=vectors[0], beta=vectors[1]), keywords)
        spec = dataclasses.replace(spec, group_size=group_size)
        with _explaining_index_groups(self.check):
            return norm_over_shards(self.check, spec, inputs, self.shards, keywords.backend)


@contextlib.contextmanager
def _explaining_index_groups(check: Checker) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise check.value_error(
            "JAX supports axis_index_groups only under pmap and shard_map(check_vma=False). "
            "Use one of those, or give each group a mesh or vmap axis of its own."
        ) from error


def _lacks_batch(features: Folding) -> bool:
    """Whether x has only feature axes, as one example has under vmap."""
    return len(features.axes) == len(features.shape)


def _fold_batch(features: Folding, given: Elements) -> tuple[Elements, int]:
    """Returns the arrays with at least two axes, as batch norm needs, and their channel axis."""
    folded = given.map(features.fold)
    if _lacks_batch(features):
        return folded.map(lambda array: array[None]), features.position + 1
    return folded, features.position


def _unfold_batch(features: Folding, y: jax.Array) -> jax.Array:
    return features.unfold(y[0] if _lacks_batch(features) else y)


@contextlib.contextmanager
def requires(name: str, module: str) -> Iterator[None]:
    """Wraps a framework's imports, to say how to install the framework if it is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != name:
            raise
        message = f"{module} needs {name}, which is not installed: pip install {name}"
        raise ModuleNotFoundError(message, name=name) from None
