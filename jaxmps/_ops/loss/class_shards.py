"""Softmax cross entropy whose classes are split into shards.

Each shard takes the softmax of its own classes. The shards then exchange a few numbers for each
position, in one maximum and one sum.

With `axis_name`, the caller has made the shards, and JAX differentiates the exchange. On a mesh,
`ClassShards` handles them inside the operation, and its backward pass needs no exchange.
"""

import dataclasses
import math
from collections.abc import Callable, Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.arrays import required, summed_to
from ..._jax.operation import Target
from ..._jax.pointwise import pointwise, times
from ..._jax.sharding import Names, take
from ..._policy import FEWEST_SLICE_CLASSES
from . import launches, reference
from .spec import (
    SOFTMAX,
    Inputs,
    LossInputs,
    LossSpec,
    Outputs,
    Statistics,
    has_indices,
)

# Logits of up to this many elements are cut into shards however few classes each shard gets.
_SMALL_LOGITS = 2**20
_INT32 = np.iinfo(np.int32)


def _shard_spec(spec: LossSpec, all_classes: int) -> LossSpec:
    """The loss of one shard. Its terms are unweighted, and a label may lie in another shard."""
    return dataclasses.replace(
        spec, summed=False, counts=None, ignore_index=None, all_classes=all_classes
    )


def _own_indices(labels: jax.Array, first: jax.Array, classes: int) -> jax.Array:
    """Counts from a shard's first class. An index in another shard becomes -1."""
    return jnp.where((labels >= first) & (labels < first + classes), labels - first, -1)


def _for_fast_path(shard: LossSpec, own: Inputs) -> tuple[LossSpec, Inputs]:
    """One-hot labels keep the kernels' fast path, if those of other shards get a weight of 0."""
    if not shard.is_one_hot(own):
        return shard, own
    return dataclasses.replace(shard, all_classes=None), own._replace(weights=own.labels >= 0)


def _top_of_all(own: Outputs, classes: int, axis_name: Names) -> dict[str, jax.Array]:
    """Returns each position's top class and its logit. The shards lie as in `_merge`."""
    tops, logits = required(own.tops), lax.stop_gradient(required(own.top_logits))
    shard = lax.broadcasted_iota("int32", tops.shape, 0)
    if axis_name:
        shard += lax.axis_index(axis_name) * len(tops)
    # The smallest key among the largest logits wins. A NaN counts as +inf, with a negative key.
    keys = (shard * classes + tops) + jnp.where(jnp.isnan(logits), _INT32.min, 0).astype("int32")
    logits = jnp.where(jnp.isnan(logits), jnp.inf, logits)
    largest = lax.pmax(logits.max(0), axis_name) if axis_name else logits.max(0)
    key = jnp.where(logits == largest[None], keys, _INT32.max).min(0)
    key = lax.pmin(key, axis_name) if axis_name else key
    return dict(tops=key & _INT32.max, top_logits=jnp.where(key < 0, jnp.nan, largest))


def _merge(
    spec: LossSpec,
    inputs: Inputs,
    all_classes: int,
    own: Outputs,
    masses: jax.Array,
    axis_name: Names,
) -> tuple[Outputs, jax.Array]:
    """Returns the whole loss and each position's mass, given those of each shard.

    The shards lie along axis 0 of `own` and `masses`, and over the named axes. With z a shard's
    log-sum-exp, its term lacks `mass * (logsumexp(z) - z)`. That is computed relative to the top
    shard, which has the largest logit, so that a confident position's small loss and gradient stay
    accurate.
    """

    def over_devices(values: jax.Array) -> jax.Array:
        return lax.psum(values, axis_name) if axis_name else values

    invalid = reference.invalid_indices(spec, inputs, all_classes, over_devices)
    masses = jnp.where(invalid[None], jnp.nan, masses)
    maxima = lax.stop_gradient(required(own.maxima))
    shift = lax.pmax(maxima.max(0), axis_name) if axis_name else maxima.max(0)
    z, is_top = (maxima - shift[None]) + required(own.logarithms), maxima == shift[None]
    # A shard whose classes are all ruled out has no term of its own.
    terms, weighted_z = jnp.where(z == -jnp.inf, 0, own.value), times(masses, z)
    of_top = [jnp.ones_like(z), pointwise(jnp.expm1, z), masses, weighted_z]
    of_rest = [pointwise(jnp.exp, z), masses]
    addends = [
        terms - jnp.where(is_top, 0, weighted_z),
        *(jnp.where(is_top, x, 0) for x in of_top),
        *(jnp.where(is_top, 0, x) for x in of_rest),
    ]
    sums = over_devices(jnp.stack(addends).sum(1))
    terms, ties, top_excess, top_mass, top_weighted_z, rest, rest_mass = sums

    top = pointwise(jnp.log1p, top_excess + (ties - 1))
    beyond_top = pointwise(lambda rest, top: jnp.log1p(rest * jnp.exp(-top)), rest, top)
    mass = top_mass + rest_mass
    terms += times(rest_mass, top) + times(mass, beyond_top)
    terms += jnp.where(ties == 1, 0, times(top_mass, top) - top_weighted_z)
    if spec.z_loss:
        terms += reference.z_terms(spec, shift + top + beyond_top)
    weighted = times(reference.position_weights(spec, inputs), terms)
    outputs = reference.conclude(spec, weighted, reference.counted(spec, inputs, over_devices))
    if spec.returns_argmax:
        classes = all_classes // (len(maxima) * lax.axis_size(axis_name))
        outputs = outputs._replace(**_top_of_all(own, classes, axis_name))
    return outputs._replace(maxima=shift, logarithms=top + beyond_top), mass


def _masses(spec: LossSpec, own: Inputs) -> jax.Array:
    """Each position's mass in this shard: its smoothed labels times the class weights, summed."""
    if not has_indices(own):
        return reference.targets(spec, own).sum(spec.channel_axis)
    classes = own.predictions.shape[spec.channel_axis]
    per_class = jnp.ones(classes, spec.real)
    if own.class_weights is not None:
        per_class = own.class_weights.reshape(classes).astype(spec.real)
    at_label = jnp.where(own.labels >= 0, take(per_class, jnp.maximum(own.labels, 0)), 0)
    return (1 - spec.smoothing) * at_label + times(spec.smoothed_floor(classes), per_class.sum())


def over_named_axes(
    run: Callable[[LossSpec, Inputs], Outputs], axis_name: Names, spec: LossSpec, inputs: Inputs
) -> Outputs:
    """Calls `run` on this device's shard, and returns the outputs for all the shards' classes."""
    classes = inputs.predictions.shape[spec.channel_axis]
    all_classes = classes * lax.axis_size(axis_name)
    shard = dataclasses.replace(_shard_spec(spec, all_classes), z_loss=0.0, returns_logsumexp=True)
    own = inputs._replace(weights=None)
    if has_indices(inputs):
        first = lax.axis_index(axis_name) * classes
        own = own._replace(labels=_own_indices(own.labels, first, classes))
    local = run(*_for_fast_path(shard, own))
    local, masses = jax.tree.map(lambda x: x[None], (local, _masses(shard, own)))
    outputs, _ = _merge(spec, inputs, all_classes, local, masses, axis_name)
    return outputs if spec.returns_logsumexp else outputs._replace(maxima=None, logarithms=None)


def keeps_any_split(shape: tuple[int, ...], devices: int) -> bool:
    """Whether an Auto mesh of that size can shard any axis of such logits without a gather.

    The classes are last. With too few, a shard or a piece of the positions would be too small.
    """
    return shape[-1] % devices == 0 and shape[-1] >= max(
        FEWEST_SLICE_CLASSES * devices, launches.LONG_ROW
    )


@dataclasses.dataclass(frozen=True)
class ClassShards:
    """The shards of the classes on a mesh. The kernels treat each as a separate position.

    On an explicit mesh, a device has one. An Auto mesh's sharding is unknown while tracing, so the
    classes are cut into `count` pieces, which XLA may put on different devices.
    """

    target: Target
    whole: LossSpec
    count: int  # on this device
    size: int  # classes in each

    @classmethod
    def of(cls, target: Target, spec: LossSpec, shape: tuple[int, ...]) -> "ClassShards | None":
        """Returns None if the classes cannot be sharded, or are few enough for XLA to gather."""
        classes = shape[spec.channel_axis]
        count = most = target.piece_count(classes)
        size = math.prod(shape)
        fewest = 1 if isinstance(size, int) and size <= _SMALL_LOGITS else FEWEST_SLICE_CLASSES
        while count > 1 and (most % count or classes // count < fewest):
            count -= 1
        is_sharded = spec.kind == SOFTMAX and (count > 1 or target.across)
        return cls(target, spec, count, classes // count) if is_sharded else None

    @property
    def axis(self) -> int:
        """The axis that counts the shards. The next axis has each shard's classes."""
        return self.whole.channel_axis

    @property
    def _classes(self) -> int:
        return self.count * self.size * lax.axis_size(self.target.across)

    @property
    def spec(self) -> LossSpec:
        shard = _shard_spec(self.whole, self.whole.all_classes or self._classes)
        return dataclasses.replace(shard, channel_axis=self.axis + 1)

    def _cut(self, array: jax.Array) -> jax.Array:
        sizes = (1, 1) if array.shape[self.axis] == 1 else (self.count, self.size)
        return array.reshape(*array.shape[: self.axis], *sizes, *array.shape[self.axis + 1 :])

    def _repeated(self, per_position: jax.Array, inputs: Inputs) -> jax.Array:
        """Gives every shard a copy."""
        terms = self.whole.terms_shape(inputs.predictions.shape)
        shape = (*terms[: self.axis], self.count, *terms[self.axis :])
        return jnp.broadcast_to(
            jnp.expand_dims(jnp.broadcast_to(per_position, terms), self.axis), shape
        )

    def _sharded(self, inputs: Inputs) -> Inputs:
        """Cuts the inputs into shards, and drops the positions' weights."""
        logits, class_weights = jax.tree.map(self._cut, (inputs.predictions, inputs.class_weights))
        if not has_indices(inputs):
            return LossInputs(logits, self._cut(inputs.labels), None, class_weights)
        labels = self._repeated(inputs.labels, inputs)
        index = lax.broadcasted_iota("int32", labels.shape, self.axis)
        if self.target.across:
            index += lax.axis_index(self.target.across) * self.count
        own = _own_indices(labels, index * self.size, self.size)
        return LossInputs(logits, own, None, class_weights)

    def forward(self, inputs: Inputs) -> tuple[Outputs, Statistics]:
        spec, shards = self.whole, self._sharded(inputs)
        of_shard = dataclasses.replace(self.spec, z_loss=0.0, returns_logsumexp=False)
        if self.target.backend is None:
            own, found = reference.over_classes(of_shard, shards)
        else:
            own, found = launches.run_forward(self.target, *_for_fast_path(of_shard, shards), True)
        assert found is not None
        own = own._replace(maxima=found.maxima, logarithms=jnp.log1p(found.other_exps))
        masses = (shards.labels >= 0).astype(spec.real) if found.masses is None else found.masses
        own, masses = jax.tree.map(lambda x: jnp.moveaxis(x, self.axis, 0), (own, masses))
        outputs, masses = _merge(spec, inputs, self._classes, own, masses, self.target.across)
        # The backward kernels give NaN for a position whose saved numbers are NaN.
        masses = jnp.where(jnp.isinf(masses), jnp.nan, masses)
        is_invalid = jnp.isnan(masses) & (reference.position_weights(spec, inputs) != 0)
        others = jnp.where(is_invalid, jnp.nan, jnp.expm1(required(outputs.logarithms)))
        saved = Statistics(
            required(outputs.maxima), others, masses if spec.has_masses(inputs) else None
        )
        return outputs._replace(maxima=None, logarithms=None), saved

    def backward(
        self, inputs: Inputs, saved: Statistics, cotangents: Outputs, wanted: Set[str]
    ) -> dict[str, jax.Array]:
        found = {}
        if from_kernels := wanted - {"weights"}:
            if saved.masses is None:
                saved = saved._replace(masses=jnp.ones_like(saved.maxima))
            weights = reference.position_weights(self.whole, inputs)
            per_position = weights, saved, cotangents
            weights, saved, of_shards = jax.tree.map(
                lambda x: self._repeated(x, inputs), per_position
            )
            shards = self._sharded(inputs)._replace(weights=weights)
            found = launches.run_backward(
                self.target, self.spec, shards, saved, of_shards, from_kernels
            )
            found = {name: x.reshape(getattr(inputs, name).shape) for name, x in found.items()}
        if "class_weights" in found and found["class_weights"].shape[self.axis] == 1:
            found["class_weights"] = self.target.total(found["class_weights"])
        if "weights" in wanted and inputs.weights is not None:
            # This gradient is seldom wanted, so the unweighted terms are computed again, not saved.
            each = dataclasses.replace(self, whole=dataclasses.replace(self.whole, summed=False))
            terms = times(cotangents.value, each.forward(inputs._replace(weights=None))[0].value)
            dweights = summed_to(terms, inputs.weights.shape)
            found["weights"] = dweights.astype(inputs.weights.dtype)
        return found
