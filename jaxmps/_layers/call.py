"""One call of a flax layer, in terms of the functional norms."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from .._backends.reference import REFERENCE
from .._checks import Checker
from .._ops.norm import api
from .._ops.norm.statistics import Moments, merge, merge_stacked
from .axes import Folding, sorted_axes

_Affine = tuple[jax.Array | None, jax.Array | None]  # scale and bias


class Layer(Protocol):
    """A linen or nnx layer: the two give their settings the same names."""

    epsilon: float
    activation: api.Activation
    backend: str | None
    axis_index_groups: Sequence[Sequence[int]] | None


class Options(TypedDict):
    """The keywords that every functional norm takes from a layer."""

    channel_axis: int
    epsilon: float
    activation: api.Activation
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


def backend_for(check: Checker, backend: str | None, rank: int) -> str | None:
    """A lone vector comes from vmap and leaves a kernel too little to do: XLA's code is faster."""
    return check.backend_name(backend) or (REFERENCE.name if rank == 1 else None)


def batch_features(check: Checker, axis: object, x: jax.Array) -> Folding:
    axes = sorted_axes(check, "axis", axis, x.shape)
    return Folding(x.shape, axes, min(axes, default=x.ndim))


def instance_features(check: Checker, feature_axes: object, x: jax.Array) -> Folding:
    axes = sorted_axes(check, "feature_axes", feature_axes, x.shape)
    if 0 in axes:
        raise check.value_error(
            f"feature_axes must not include axis 0, the batch; got {feature_axes} for x of shape "
            f"{x.shape}"
        )
    return Folding(x.shape, axes, min(axes, default=x.ndim))


@dataclasses.dataclass(frozen=True)
class Call:
    """A layer with the arrays of one call."""

    check: Checker
    layer: Layer
    given: Elements
    scale: jax.Array | None
    bias: jax.Array | None
    dtype: DTypeLike
    axis_name: Hashable | None

    def frozen_norm(self, features: Folding, mean: jax.Array, variance: jax.Array) -> jax.Array:
        x, residual, _ = self.given.map(features.fold).map(_with_batch(features))
        vectors = self._vectors(features.sizes, mean=mean, var=variance)
        statistics = mean.reshape(-1), variance.reshape(-1)
        y = api.batch_norm_inference(
            x,
            *vectors,
            *statistics,
            residual=residual,
            **self._options(_batch_channel_axis(features)),
        )
        return _unfold_batch(features, y)

    def batch_norm(self, features: Folding) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The result, and the batch's mean and variance in the features' shape."""
        folded = self.given.map(features.fold).map(_with_batch(features))
        vectors, axis = self._vectors(features.sizes), _batch_channel_axis(features)
        if self.axis_name is not None and self.layer.axis_index_groups is not None:
            y, moments = self._in_two_steps(folded, vectors, axis, group_size=1)
        else:
            x, residual, mask = folded
            y, moments = api.batch_norm(
                x,
                *vectors,
                axis_name=self.axis_name,
                residual=residual,
                mask=mask,
                **self._options(axis),
            )
        mean, variance = (moment.reshape(features.sizes) for moment in moments[:2])
        return _unfold_batch(features, y), mean, variance

    def instance_norm(self, features: Folding) -> jax.Array:
        images, vectors = self.given.map(features.fold), self._vectors(features.sizes)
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
        batch = Folding(shape, tuple(i for i in range(len(shape)) if i not in reduced), 0)
        images, vectors = self.given.map(batch.fold), self._vectors(shape[-1:])
        return batch.unfold(self._each_image(images, vectors, images.x.ndim - 1, num_groups))

    def _options(self, channel_axis: int) -> Options:
        return Options(
            channel_axis=channel_axis,
            epsilon=self.layer.epsilon,
            activation=self.layer.activation,
            dtype=self.dtype,
            backend=backend_for(self.check, self.layer.backend, self.given.x.ndim),
        )

    def _vectors(self, sizes: tuple[int, ...], **statistics: jax.Array) -> _Affine:
        """Scale and bias, flat. The statistics' shapes are only checked."""
        named = dict(scale=self.scale, bias=self.bias, **statistics)
        for name, array in named.items():
            if array is not None and array.shape != sizes:
                raise self.check.value_error(
                    f"the layer's {name} has shape {array.shape}, but x, of shape "
                    f"{self.given.x.shape}, has features of shape {sizes}"
                )
        scale, bias = (None if a is None else a.reshape(-1) for a in (self.scale, self.bias))
        return scale, bias

    def _each_image(
        self, images: Elements, vectors: _Affine, axis: int, num_groups: int | None
    ) -> jax.Array:
        x, residual, mask = images
        if self.axis_name is None:
            options = self._options(axis)
            if num_groups is None:
                return api.instance_norm(x, *vectors, residual=residual, mask=mask, **options)
            return api.group_norm(
                x, *vectors, num_groups=num_groups, residual=residual, mask=mask, **options
            )

        def one(image: Elements) -> jax.Array:
            size = 1 if num_groups is None else x.shape[axis] // num_groups
            return self._in_two_steps(image.map(lambda a: a[None]), vectors, axis, size)[0][0]

        return jax.vmap(one)(
            images.map(lambda a: jnp.broadcast_to(a, x.shape[:1] + a.shape[1:])),
        )

    def _in_two_steps(
        self, batch: Elements, vectors: _Affine, axis: int, group_size: int
    ) -> tuple[jax.Array, Moments]:
        """Batch norm with the statistics pooled over groups of channels and of shards."""
        x, residual, mask = batch
        _, moments = api.batch_norm(x, mask=mask, **self._options(axis))
        if group_size > 1:
            groups = merge_stacked(Moments(*(m.reshape(-1, group_size).T for m in moments)))
            moments = Moments(*(jnp.repeat(m, group_size) for m in groups))
        moments = self._across_shards(moments)

        def normalize(x: jax.Array, residual: jax.Array | None) -> jax.Array:
            scale, bias = vectors
            return api.batch_norm_inference(
                x, scale, bias, *moments[:2], residual=residual, **self._options(axis)
            )

        if mask is None:
            return normalize(x, residual), moments
        # Padding that is not finite must stay off the path of derivatives: 0 * NaN is NaN.
        usable = mask | jnp.isfinite(x) & (residual is None or jnp.isfinite(residual))
        y = normalize(*jax.tree.map(lambda a: jnp.where(usable, a, 0), (x, residual)))
        return jnp.where(usable, y, jnp.nan), moments

    def _across_shards(self, moments: Moments) -> Moments:
        over = dict(axis_name=self.axis_name, axis_index_groups=self.layer.axis_index_groups)
        try:
            lax.axis_size(self.axis_name)
        except NameError:
            raise self.check.value_error(
                f"axis_name must be bound by an enclosing shard_map or vmap; got {self.axis_name!r}"
            ) from None
        total, largest = functools.partial(lax.psum, **over), functools.partial(lax.pmax, **over)
        try:
            return merge(moments, total, largest)
        except NotImplementedError as error:
            raise self.check.value_error(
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
