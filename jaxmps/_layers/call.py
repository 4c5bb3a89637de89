"""One call of a flax layer, in terms of the functional norms."""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from .._backends.backend import REFERENCE
from .._checks import Checker
from .._jax.sharding import batched_like, replicated
from .._ops.activation import Activation
from .._ops.axes import Folding, sorted_axes
from .._ops.norm.channel_api import (
    UNBOUND_ADVICE,
    batch_norm_inference,
    group_norm,
    instance_norm,
    norm_over_shards,
)
from .._ops.norm.channel_spec import parse
from .._ops.norm.moments import Moments
from .._ops.norm.named_axes import Shards

_Affine = tuple[jax.Array | None, jax.Array | None]  # scale and bias


class Layer(Protocol):
    """A linen or nnx layer: the two give their settings the same names."""

    epsilon: float
    activation: Activation
    backend: str | None
    axis_index_groups: Sequence[Sequence[int]] | None


class NormKeywords(TypedDict):
    """The keywords that every functional norm takes from a layer."""

    channel_axis: int
    epsilon: float
    activation: Activation
    dtype: DTypeLike
    backend: str | None


class Elements(NamedTuple):
    """The arrays that have x's rank."""

    x: jax.Array
    residual: jax.Array | None
    mask: jax.Array | None

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Elements":
        return jax.tree.map(function, self)


def elements(check: Checker, x: object, residual: object, mask: object) -> Elements:
    x = check.array("x", x)
    if residual is not None:
        residual = check.array("residual", residual)
        if residual.shape != x.shape:
            raise check.value_error(
                f"residual must have x's shape, {x.shape}; got shape {residual.shape}"
            )
    if mask is not None:
        mask = check.broadcasts("mask", check.array("mask", mask), x.shape, "x's shape")
        mask = mask.astype(bool)
    return Elements(x, residual, mask)


def result_type(*arrays: jax.Array | None) -> np.dtype:
    dtype = jnp.result_type(*(array for array in arrays if array is not None))
    return dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.dtype("float32")


def blended(momentum: float, running: jax.Array, new: jax.Array, count: jax.Array) -> jax.Array:
    """A running statistic after one more batch. A channel with no element keeps its own."""
    return jnp.where(count > 0, momentum * running + (1 - momentum) * new, running)


def backend_for(check: Checker, backend: str | None, rank: int) -> str | None:
    """A lone vector comes from vmap and leaves a kernel too little to do: XLA's code is faster."""
    return check.backend_name(backend) or (REFERENCE.name if rank == 1 else None)


def batch_features(check: Checker, axis: object, x: jax.Array) -> Folding:
    axes = sorted_axes(check, "axis", axis, x.shape)
    return Folding.of(x, axes, min(axes, default=x.ndim))


def instance_features(check: Checker, feature_axes: object, x: jax.Array) -> Folding:
    axes = sorted_axes(check, "feature_axes", feature_axes, x.shape)
    if 0 in axes:
        raise check.value_error(
            f"feature_axes must not include axis 0, the batch; got {feature_axes} for x of shape "
            f"{x.shape}"
        )
    return Folding.of(x, axes, min(axes, default=x.ndim))


@dataclasses.dataclass(frozen=True)
class LayerCall:
    """A layer with the arrays of one call."""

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
        x, residual, mask = self.given.map(features.fold).map(_with_batch(features))
        vectors = self._vectors(features, mean=mean, var=variance)
        statistics = features.flatten(mean), features.flatten(variance)
        y = batch_norm_inference(
            x,
            *vectors,
            *statistics,
            residual=residual,
            mask=mask,
            **self._options(_batch_channel_axis(features)),
        )
        return _unfold_batch(features, y)

    def batch_norm(self, features: Folding) -> tuple[jax.Array, Moments]:
        """The result, and the batch's statistics in the features' shape."""
        folded = self.given.map(features.fold).map(_with_batch(features))
        vectors, axis = self._vectors(features), _batch_channel_axis(features)
        y, moments = self._over_shards(folded, vectors, axis, group_size=1)
        return _unfold_batch(features, y), replicated(Moments(*map(features.unflatten, moments)))

    def instance_norm(self, features: Folding) -> jax.Array:
        images, vectors = self.given.map(features.fold), self._vectors(features)
        return features.unfold(self._each_image(images, vectors, features.position, None))

    def group_norm(self, num_groups: int, asked: object) -> jax.Array:
        """`asked` is the layer's `reduction_axes`."""
        shape = self.given.x.shape
        default = (*range(1, len(shape) - 1), -1)
        reduced = sorted_axes(
            self.check, "reduction_axes", default if asked is None else asked, shape
        )
        if len(shape) - 1 not in reduced:
            raise self.check.value_error(
                f"reduction_axes must include the last axis, the features; got {asked} for x of "
                f"shape {shape}"
            )
        batch = Folding.of(self.given.x, tuple(i for i in range(len(shape)) if i not in reduced), 0)
        features = Folding.of(self.given.x, (len(shape) - 1,), 0)
        images, vectors = self.given.map(batch.fold), self._vectors(features)
        return batch.unfold(self._each_image(images, vectors, images.x.ndim - 1, num_groups))

    def _options(self, channel_axis: int) -> NormKeywords:
        return NormKeywords(
            channel_axis=channel_axis,
            epsilon=self.layer.epsilon,
            activation=self.layer.activation,
            dtype=self.dtype,
            backend=backend_for(self.check, self.layer.backend, self.given.x.ndim),
        )

    def _vectors(self, features: Folding, **statistics: jax.Array) -> _Affine:
        """Scale and bias, flat. The statistics' shapes are only checked."""
        named = dict(scale=self.scale, bias=self.bias, **statistics)
        for name, array in named.items():
            if array is not None and array.shape != features.sizes:
                raise self.check.value_error(
                    f"the layer's {name} has shape {array.shape}, but x, of shape "
                    f"{self.given.x.shape}, has features of shape {features.sizes}"
                )
        return jax.tree.map(features.flatten, (self.scale, self.bias))

    def _each_image(
        self, images: Elements, vectors: _Affine, axis: int, num_groups: int | None
    ) -> jax.Array:
        x, residual, mask = images
        if self.axis_name is None:
            options = self._options(axis)
            if num_groups is None:
                return instance_norm(x, *vectors, residual=residual, mask=mask, **options)
            return group_norm(
                x, *vectors, num_groups=num_groups, residual=residual, mask=mask, **options
            )

        def one(image: Elements) -> jax.Array:
            size = 1 if num_groups is None else x.shape[axis] // num_groups
            return self._over_shards(image.map(lambda a: a[None]), vectors, axis, size)[0][0]

        images = images.map(lambda a: jnp.broadcast_to(a, x.shape[:1] + a.shape[1:]))
        return jax.vmap(one)(batched_like(images, x))

    def _over_shards(
        self, batch: Elements, vectors: _Affine, axis: int, group_size: int
    ) -> tuple[jax.Array, Moments]:
        """Batch norm with the statistics pooled over groups of channels and of shards."""
        options = self._options(axis)
        spec, inputs = parse(
            self.check,
            batch.x,
            dict(zip(("gamma", "beta"), vectors, strict=True)),
            epsilon=options["epsilon"],
            channel_axis=axis,
            activation=options["activation"],
            residual=batch.residual,
            mask=batch.mask,
            dtype=self.dtype,
        )
        spec = dataclasses.replace(spec, group_size=group_size)
        with explaining_index_groups(self.check):
            return norm_over_shards(self.check, spec, inputs, self.shards, options["backend"])


@contextlib.contextmanager
def explaining_index_groups(check: Checker) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise check.value_error(
            "JAX supports axis_index_groups only under pmap and shard_map(check_vma=False). "
            "Use one of those, or give each group a mesh or vmap axis of its own."
        ) from error


def _lacks_batch(features: Folding) -> bool:
    """As for one example's vector under vmap. The kernels want two axes."""
    return len(features.axes) == len(features.shape)


def _with_batch(features: Folding) -> Callable[[jax.Array], jax.Array]:
    return lambda array: array[None] if _lacks_batch(features) else array


def _batch_channel_axis(features: Folding) -> int:
    return features.position + _lacks_batch(features)


def _unfold_batch(features: Folding, y: jax.Array) -> jax.Array:
    return features.unfold(y[0] if _lacks_batch(features) else y)
