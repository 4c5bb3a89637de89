"""Softmax cross entropy on slices of the classes, for meshes that may split them.

A slice is a device's shard on an explicit mesh, and one of `count` pieces on an automatic one. Each
is a position of its own to the kernels. The forward pass merges the slices by a maximum and a sum;
given their results, the backward pass needs no exchange.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.pointwise import times
from ..._jax.sharding import take
from ..._jax.target import Target
from . import positions, reference
from .spec import SOFTMAX, LossInputs, LossOutputs, LossSpec, SoftmaxSaved, Targets, has_indices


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


def merged(
    measure: Callable[[LossSpec, Targets], LossOutputs[jax.Array]],
    axis_name: tuple[Hashable, ...],
    shape: tuple[int, ...],
    spec: LossSpec,
    targets: Targets,
) -> LossOutputs[jax.Array]:
    """`measure(spec, targets)` as if it had every shard's logits. `shape` is that of its own."""
    shards, index = math.prod(map(lax.axis_size, axis_name)), lax.axis_index(axis_name)
    classes = shape[spec.channel_axis]
    bare = dataclasses.replace(spec, summed=False, counts=None, ignore_index=None, z_loss=0.0)
    sliced = dataclasses.replace(bare, returns_logsumexp=True, all_classes=shards * classes)
    given = LossInputs(reference.stand_in(shape), *targets)

    own, invalid = targets._replace(weights=None), jnp.asarray(False)
    if has_indices(given):
        labels = targets.labels - index * classes
        own = own._replace(labels=jnp.where((labels >= 0) & (labels < classes), labels, -1))
        invalid = (targets.labels < 0) | (targets.labels >= shards * classes)
    if has_indices(given) and spec.smoothing == 0 and own.class_weights is None:
        # The kernels' fastest form serves, with the other shards' positions left out.
        whole = dataclasses.replace(sliced, all_classes=None)
        local = measure(whole, own._replace(weights=own.labels >= 0))
    else:
        local = measure(sliced, own)
    masses = _masses(sliced, LossInputs(given.predictions, *own))

    parts = jnp.stack([local.value, local.maxima, local.logarithms, masses])  # type: ignore[list-item]
    is_own = lax.broadcasted_iota("int32", (4, shards, *masses.shape), 1) == index
    terms, maxima, logarithms, masses = lax.psum(jnp.where(is_own, parts[:, None], 0), axis_name)
    shift = lax.stop_gradient(maxima).max(0, keepdims=True)
    over_shards, _ = reference.over_classes(
        dataclasses.replace(sliced, channel_axis=0, smoothing=0.0, soft_cap=None, all_classes=None),
        LossInputs((maxima - shift) + logarithms, jnp.where(invalid[None], jnp.nan, masses)),
    )
    maxima, logarithms = shift[0], over_shards.maxima + over_shards.logarithms  # type: ignore[operator]
    terms = terms.sum(0) + over_shards.value
    if spec.z_loss:
        terms += reference.z_terms(spec, maxima + logarithms)

    counts = reference.counted(spec, given, lambda own: lax.psum(own, axis_name))
    outputs = reference.conclude(
        spec, times(reference.position_weights(spec, given), terms), counts
    )
    if not spec.returns_logsumexp:
        return outputs
    return outputs._replace(maxima=maxima, logarithms=logarithms)


_Inputs = LossInputs[jax.Array]
_Saved = SoftmaxSaved[jax.Array]

# Shorter slices of large logits would slow down every program that leaves its classes whole.
FEWEST_CLASSES = 64
_LARGE = 2**20


def keeps_any_split(shape: tuple[int, ...], devices: int) -> bool:
    """Whether an Auto mesh of that size can split any axis of such logits without a gather.

    The classes are last. With fewer, the slices or the pieces of the positions would be too short.
    """
    return shape[-1] % devices == 0 and shape[-1] >= max(
        FEWEST_CLASSES * devices, positions.LONG_ROW
    )


@dataclasses.dataclass(frozen=True)
class Slices:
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
        fewest = 1 if isinstance(size, int) and size <= _LARGE else FEWEST_CLASSES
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
        return dataclasses.replace(
            self.whole,
            channel_axis=self.axis + 1,
            summed=False,
            counts=None,
            ignore_index=None,
            all_classes=self.whole.all_classes or self._classes,
        )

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
        labels -= index * self.size
        own = jnp.where((labels >= 0) & (labels < self.size), labels, -1)
        return LossInputs(sliced[0], own, None, sliced[1])

    def _sum(self, per_slice: jax.Array) -> jax.Array:
        return self.target.total(per_slice.sum(self.axis))

    def _invalid(self, inputs: _Inputs) -> jax.Array:
        """As `reference.invalid_indices`, apart from ignored positions, which have no weight."""
        if not has_indices(inputs) or not self.whole.checks_indices:
            return jnp.asarray(False)
        invalid = (inputs.labels < 0) | (inputs.labels >= self._classes)
        if inputs.class_weights is None:
            return invalid
        return invalid & (self._sum(inputs.class_weights != 0) != 0)

    def _measure(self, sliced: _Inputs) -> tuple[jax.Array, _Saved]:
        """Each slice's unweighted terms, and what it saves."""
        spec = dataclasses.replace(self.spec, z_loss=0.0, returns_logsumexp=False)
        if self.target.backend is None:
            outputs, saved = reference.over_classes(spec, sliced)
        elif has_indices(sliced) and spec.smoothing == 0 and sliced.class_weights is None:
            # The kernels' fastest form serves, with the other slices' positions left out.
            is_own, spec = sliced.labels >= 0, dataclasses.replace(spec, all_classes=None)
            own = sliced._replace(weights=is_own)
            outputs, saved = positions.forward(self.target, spec, own, True)
            saved = saved and saved._replace(masses=is_own.astype(spec.real))
        else:
            outputs, saved = positions.forward(self.target, spec, sliced, True)
        assert saved is not None
        return outputs.value, saved

    def forward(self, inputs: _Inputs) -> tuple[LossOutputs[jax.Array], _Saved]:
        return self._merged(inputs, *self._measure(self._sliced(inputs)))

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
            found = positions.backward(self.target, self.spec, sliced, saved, of_slices, by_slices)
            found = {name: x.reshape(getattr(inputs, name).shape) for name, x in found.items()}
        if "class_weights" in found and found["class_weights"].shape[self.axis] == 1:
            found["class_weights"] = self.target.total(found["class_weights"])
        if "weights" in wanted and inputs.weights is not None:
            # This gradient is seldom wanted, so the unweighted terms are computed again, not saved.
            each = dataclasses.replace(self, whole=dataclasses.replace(self.whole, summed=False))
            terms = times(cotangents.value, each.forward(inputs._replace(weights=None))[0].value)
            wrt_weight = positions.summed_to(terms, inputs.weights.shape)
            found["weights"] = wrt_weight.astype(inputs.weights.dtype)
        return found

    def _merged(
        self, inputs: _Inputs, terms: jax.Array, parts: _Saved
    ) -> tuple[LossOutputs[jax.Array], _Saved]:
        """The whole's results, from each slice's unweighted terms and what it saved."""
        spec, axis = self.whole, self.axis
        assert parts.masses is not None
        maxima = parts.maxima.max(axis)
        if self.target.across:
            maxima = lax.pmax(maxima, self.target.across)
        gap = jnp.expand_dims(maxima, axis) - parts.maxima
        scale, is_largest = jnp.exp(-gap), (gap == 0).astype(spec.real)
        # Where a slice's classes are all ruled out, its logarithm is -inf, and its term undefined.
        surprise = jnp.where(
            parts.other_exps == -1,
            times(parts.masses, jnp.inf),
            terms + times(parts.masses, gap - jnp.log1p(parts.other_exps)),
        )
        # The largest class's 1 is kept out of the sum, which may be far smaller.
        addends = [
            surprise,
            parts.masses,
            scale * parts.other_exps + (scale - is_largest),
            is_largest,
        ]
        sums = self._sum(jnp.stack(addends, -1))
        surprise, masses, other_exps, ties = jnp.moveaxis(sums, -1, 0)
        other_exps += ties - 1

        weights, invalid = reference.position_weights(spec, inputs), self._invalid(inputs)
        masses = jnp.where(invalid | jnp.isinf(masses), jnp.nan, masses)
        terms = surprise + times(masses, jnp.log1p(other_exps))
        if spec.z_loss:
            terms += reference.z_terms(spec, maxima + jnp.log1p(other_exps))
        counts = reference.counted(spec, inputs, self.target.total)
        other_exps = jnp.where(invalid & (weights != 0), jnp.nan, other_exps)
        return (
            reference.conclude(spec, times(weights, terms), counts),
            SoftmaxSaved(maxima, other_exps, masses if spec.has_masses(inputs) else None),
        )
