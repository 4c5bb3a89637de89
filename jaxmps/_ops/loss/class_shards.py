"""Softmax cross entropy whose classes are split into shards.

Each shard takes the softmax of its own classes. The shards then exchange a few numbers for each
position, in one maximum and one sum.

With `axis_name` the shards are the caller's, and JAX differentiates the exchange. On a mesh they
are `Slices`, inside the operation, whose backward pass needs no exchange.
"""

import dataclasses
import math
from collections.abc import Callable, Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import required, summed_to
from ..._jax.operation import Target
from ..._jax.pointwise import pointwise, times
from ..._jax.sharding import Names, take
from ..._policy import FEWEST_SLICE_CLASSES
from . import launches, reference
from .spec import SOFTMAX, LossInputs, LossOutputs, LossSpec, SoftmaxSaved, Targets, has_indices

# A shorter slice is worth keeping apart only in logits of up to this many elements.
_SMALL_LOGITS = 2**20


def _shard_spec(spec: LossSpec, all_classes: int) -> LossSpec:
    """For one shard, whose terms are unweighted, and whose labels may lie in another."""
    return dataclasses.replace(
        spec, summed=False, counts=None, ignore_index=None, all_classes=all_classes
    )


def _own_indices(labels: jax.Array, first: jax.Array, classes: int) -> jax.Array:
    """Counted from a shard's first class. An index of another shard becomes -1."""
    return jnp.where((labels >= first) & (labels < first + classes), labels - first, -1)


def _is_one_hot(spec: LossSpec, inputs: LossInputs[jax.Array]) -> bool:
    """Whether the kernels' fastest form serves, with a weight of 0 for other shards' labels."""
    return has_indices(inputs) and spec.smoothing == 0 and inputs.class_weights is None


def _merge(
    spec: LossSpec,
    inputs: LossInputs[jax.Array],
    all_classes: int,
    own: LossOutputs[jax.Array],
    masses: jax.Array,
    axis_name: Names,
) -> tuple[LossOutputs[jax.Array], jax.Array]:
    """The whole loss, and the sum of each position's labels, from those of each shard.

    The shards lie along axis 0 of `own` and `masses`, and over the named axes. With z a shard's
    log-sum-exp, its term lacks `mass * (logsumexp(z) - z)`. That is measured from the top shard,
    which has the largest logit, so that a confident position's small loss and gradient stay exact.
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
    return outputs._replace(maxima=shift, logarithms=top + beyond_top), mass


def _masses(spec: LossSpec, own: LossInputs[jax.Array]) -> jax.Array:
    """Each position's smoothed labels, times the class weights, summed over this shard."""
    if not has_indices(own):
        return reference.targets(spec, own).sum(spec.channel_axis)
    classes = own.predictions.shape[spec.channel_axis]
    by_class = jnp.ones(classes, spec.real)
    if own.class_weights is not None:
        by_class = own.class_weights.reshape(classes).astype(spec.real)
    at_label = jnp.where(own.labels >= 0, take(by_class, jnp.maximum(own.labels, 0)), 0)
    return (1 - spec.smoothing) * at_label + times(spec.smoothed_floor(classes), by_class.sum())


def over_named_axes(
    measure: Callable[[LossSpec, Targets], LossOutputs[jax.Array]],
    axis_name: Names,
    shape: tuple[int, ...],
    spec: LossSpec,
    targets: Targets,
) -> LossOutputs[jax.Array]:
    """`measure(spec, targets)` as if it had every shard's logits. `shape` is that of its own."""
    classes = shape[spec.channel_axis]
    all_classes = classes * math.prod(map(lax.axis_size, axis_name))
    sliced = dataclasses.replace(_shard_spec(spec, all_classes), z_loss=0.0, returns_logsumexp=True)
    given = LossInputs(reference.stand_in(shape), *targets)

    own = targets._replace(weights=None)
    if has_indices(given):
        first = lax.axis_index(axis_name) * classes
        own = own._replace(labels=_own_indices(own.labels, first, classes))
    if _is_one_hot(spec, given):
        local = measure(
            dataclasses.replace(sliced, all_classes=None), own._replace(weights=own.labels >= 0)
        )
    else:
        local = measure(sliced, own)
    masses = _masses(sliced, LossInputs(given.predictions, *own))

    own_outputs = jax.tree.map(lambda x: x[None], local)
    outputs, _ = _merge(spec, given, all_classes, own_outputs, masses[None], axis_name)
    return outputs if spec.returns_logsumexp else LossOutputs(*outputs[:2])


_Inputs = LossInputs[jax.Array]
_Saved = SoftmaxSaved[jax.Array]


def keeps_any_split(shape: tuple[int, ...], devices: int) -> bool:
    """Whether an Auto mesh of that size can split any axis of such logits without a gather.

    The classes are last. With fewer, the slices or the pieces of the positions would be too short.
    """
    return shape[-1] % devices == 0 and shape[-1] >= max(
        FEWEST_SLICE_CLASSES * devices, launches.LONG_ROW
    )


@dataclasses.dataclass(frozen=True)
class Slices:
    """A slice is a device's shard on an explicit mesh, and one of `count` pieces on an Auto mesh.

    The kernels take each slice for a position of its own.
    """

    target: Target
    whole: LossSpec
    count: int  # on this device
    size: int

    @classmethod
    def of(cls, target: Target, spec: LossSpec, shape: tuple[int, ...]) -> "Slices | None":
        """None if the classes are sure to be whole, or too few to be worth keeping apart."""
        classes = shape[spec.channel_axis]
        count = most = target.piece_count(classes)
        size = math.prod(shape)
        fewest = 1 if isinstance(size, int) and size <= _SMALL_LOGITS else FEWEST_SLICE_CLASSES
        while count > 1 and (most % count or classes // count < fewest):
            count -= 1
        is_sliced = spec.kind == SOFTMAX and (count > 1 or target.across)
        return cls(target, spec, count, classes // count) if is_sliced else None

    @property
    def axis(self) -> int:
        """Of the slices. The classes of each follow it."""
        return self.whole.channel_axis

    @property
    def _classes(self) -> int:
        return self.count * self.size * math.prod(map(lax.axis_size, self.target.across))

    @property
    def spec(self) -> LossSpec:
        sliced = _shard_spec(self.whole, self.whole.all_classes or self._classes)
        return dataclasses.replace(sliced, channel_axis=self.axis + 1)

    def _cut(self, array: jax.Array) -> jax.Array:
        sizes = (1, 1) if array.shape[self.axis] == 1 else (self.count, self.size)
        return array.reshape(*array.shape[: self.axis], *sizes, *array.shape[self.axis + 1 :])

    def _repeated(self, per_position: jax.Array, inputs: _Inputs) -> jax.Array:
        """The same for each slice."""
        terms = self.whole.terms_shape(inputs.predictions.shape)
        shape = (*terms[: self.axis], self.count, *terms[self.axis :])
        return jnp.broadcast_to(
            jnp.expand_dims(jnp.broadcast_to(per_position, terms), self.axis), shape
        )

    def _sliced(self, inputs: _Inputs) -> _Inputs:
        """Without the positions' weights. An index of another slice becomes -1."""
        sliced = jax.tree.map(self._cut, (inputs.predictions, inputs.class_weights))
        if not has_indices(inputs):
            return LossInputs(sliced[0], self._cut(inputs.labels), None, sliced[1])
        labels = self._repeated(inputs.labels, inputs)
        index = lax.broadcasted_iota("int32", labels.shape, self.axis)
        if self.target.across:
            index += lax.axis_index(self.target.across) * self.count
        own = _own_indices(labels, index * self.size, self.size)
        return LossInputs(sliced[0], own, None, sliced[1])

    def _measure(self, sliced: _Inputs) -> tuple[jax.Array, _Saved]:
        """Each slice's unweighted terms, and what it saves."""
        spec = dataclasses.replace(self.spec, z_loss=0.0, returns_logsumexp=False)
        if self.target.backend is None:
            outputs, saved = reference.over_classes(spec, sliced)
        elif _is_one_hot(spec, sliced):
            is_own, spec = sliced.labels >= 0, dataclasses.replace(spec, all_classes=None)
            own = sliced._replace(weights=is_own)
            outputs, saved = launches.run_forward(self.target, spec, own, True)
            saved = saved and saved._replace(masses=is_own.astype(spec.real))
        else:
            outputs, saved = launches.run_forward(self.target, spec, sliced, True)
        assert saved is not None
        return outputs.value, saved

    def forward(self, inputs: _Inputs) -> tuple[LossOutputs[jax.Array], _Saved]:
        spec = self.whole
        terms, found = self._measure(self._sliced(inputs))
        parts = LossOutputs(terms, None, found.maxima, jnp.log1p(found.other_exps)), found.masses
        own, masses = jax.tree.map(lambda x: jnp.moveaxis(x, self.axis, 0), parts)
        outputs, masses = _merge(spec, inputs, self._classes, own, masses, self.target.across)
        # The backward kernels give NaN for a position whose saved numbers are NaN.
        masses = jnp.where(jnp.isinf(masses), jnp.nan, masses)
        is_spoiled = jnp.isnan(masses) & (reference.position_weights(spec, inputs) != 0)
        others = jnp.where(is_spoiled, jnp.nan, jnp.expm1(required(outputs.logarithms)))
        saved = SoftmaxSaved(
            required(outputs.maxima), others, masses if spec.has_masses(inputs) else None
        )
        return LossOutputs(*outputs[:2]), saved

    def backward(
        self, inputs: _Inputs, saved: _Saved, cotangents: LossOutputs[jax.Array], wanted: Set[str]
    ) -> dict[str, jax.Array]:
        found = {}
        if by_slices := wanted - {"weights"}:
            if saved.masses is None:
                saved = saved._replace(masses=jnp.ones_like(saved.maxima))
            weights = reference.position_weights(self.whole, inputs)
            per_position = weights, saved, cotangents
            weights, saved, of_slices = jax.tree.map(
                lambda x: self._repeated(x, inputs), per_position
            )
            sliced = self._sliced(inputs)._replace(weights=weights)
            found = launches.run_backward(
                self.target, self.spec, sliced, saved, of_slices, by_slices
            )
            found = {name: x.reshape(getattr(inputs, name).shape) for name, x in found.items()}
        if "class_weights" in found and found["class_weights"].shape[self.axis] == 1:
            found["class_weights"] = self.target.total(found["class_weights"])
        if "weights" in wanted and inputs.weights is not None:
            # This gradient is seldom wanted, so the unweighted terms are computed again, not saved.
            each = dataclasses.replace(self, whole=dataclasses.replace(self.whole, summed=False))
            terms = times(cotangents.value, each.forward(inputs._replace(weights=None))[0].value)
            wrt_weight = summed_to(terms, inputs.weights.shape)
            found["weights"] = wrt_weight.astype(inputs.weights.dtype)
        return found
