"""The operations from which the norms are built."""

import dataclasses
from collections.abc import Set

import jax
import jax.numpy as jnp

from ..._jax.operation import Gradients, Operation, Outputs, Saved
from ..._jax.target import Target, join_shards, require_static
from . import reference
from .launches import PER_CHANNEL, PER_ELEMENT, NormCall
from .spec import Gates, NormInputs, NormSpec, required
from .statistics import Moments, merge_stacked

# The cotangents of a mean and a variance, which are to be passed on to x.
_Feedback = tuple[jax.Array | None, ...]
_MomentsAndGates = tuple[Moments, Gates]


@dataclasses.dataclass(frozen=True)
class _BatchOperation(Operation[NormInputs, Outputs, Saved]):
    """An operation on a whole batch, whose axis 0 may be sharded unless it holds the channels."""

    FAMILY = "batch norm"

    spec: NormSpec

    @property
    def _splits(self) -> bool:
        return self.spec.channel_axis != 0

    def _split(self, inputs: NormInputs) -> object:
        """The inputs' pytree, with whether each is cut along axis 0."""
        has_batch = (*PER_ELEMENT, "mask") if inputs.has_mask_per_example else PER_ELEMENT
        return NormInputs._make(self._splits and name in has_batch for name in inputs._fields)

    def _gradients(
        self,
        target: Target,
        inputs: NormInputs,
        wanted: Set[str],
        dy: jax.Array | None = None,
        gates: Gates = None,
        feedback: _Feedback = (),
    ) -> Gradients:
        feedback = tuple(
            jnp.zeros_like(required(inputs.mean)) if g is None else g for g in feedback
        )

        def run(
            target: Target, operands: tuple[NormInputs, jax.Array | None, Gates, _Feedback]
        ) -> Gradients:
            inputs, dy, gates, feedback = operands
            of_statistics = dict(zip(("dmean", "dvariance"), feedback, strict=False))
            call = NormCall(target, self.spec, inputs, dy=dy, gates=gates, **of_statistics)
            out = call.element_gradients(wanted)
            if wanted.isdisjoint(PER_CHANNEL):
                call.propagate(out)
                return call.run(out)
            return call.run(call.channel_gradients(out))

        split = (self._split(inputs), self._splits, self._splits, False)
        return {
            name: join_shards(part, self._splits and name in PER_ELEMENT)
            for name, part in target.map_shards(run, (inputs, dy, gates, feedback), split).items()
        }


class Measure(_BatchOperation[Moments, Moments]):
    """(x, mask) -> Moments."""

    def reference(self, inputs: NormInputs) -> tuple[Moments, Moments]:
        moments = reference.moments(self.spec, reference.widened(self.spec, inputs))
        return moments, moments

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Moments, Moments]:
        def run(target: Target, inputs: NormInputs) -> Moments:
            call = NormCall(target, self.spec, inputs)
            return Moments(**call.run(call.measure()))

        moments = merge_stacked(target.map_shards(run, inputs, self._split(inputs)))
        return moments, moments

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: Moments,
        cotangents: Moments,
        wanted: Set[str],
    ) -> Gradients:
        inputs = inputs._replace(mean=saved.mean, count=saved.count)
        return self._gradients(target, inputs, wanted, feedback=cotangents[:2])


class Normalize(_BatchOperation[jax.Array, Gates]):
    """(x, gamma, beta, residual, mean, variance) -> y. A mask marks padding that may be NaN."""

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, Gates]:
        return reference.normalize(self.spec, reference.widened(self.spec, inputs))

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[jax.Array, Gates]:
        def run(target: Target, inputs: NormInputs) -> tuple[jax.Array, Gates]:
            call = NormCall(target, self.spec, inputs)
            call.add_result(save)
            call.apply()
            return call.run((call.result("y"), call.result("gates")))

        return join_shards(target.map_shards(run, inputs, self._split(inputs)), self._splits)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: Gates,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        return self._gradients(target, inputs, wanted, cotangents, saved)


class NormalizeAndContribute(_BatchOperation[tuple[jax.Array, ...], Gates]):
    """All that depends directly on x in batch norm: y, and x's share of the mean and variance.

    Only its derivatives by x and the residual are used. As one operation, they are one pass.
    """

    def reference(self, inputs: NormInputs) -> tuple[tuple[jax.Array, ...], Gates]:
        inputs = reference.widened(self.spec, inputs)
        y, gates = reference.normalize(self.spec, inputs)
        mean, count = required(inputs.mean), required(inputs.count)
        return (y, *reference.averages_about(self.spec, inputs, mean, count)), gates

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[tuple[jax.Array, ...], Gates]:
        raise NotImplementedError("only the derivatives of this operation are ever evaluated")

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: Gates,
        cotangents: tuple[jax.Array | None, ...],
        wanted: Set[str],
    ) -> Gradients:
        dy, feedback = cotangents[0], cotangents[1:]
        if dy is not None:
            return self._gradients(target, inputs, wanted, dy, saved, feedback)
        return {
            **_zeros(inputs, wanted),
            **self._gradients(target, inputs, {"x"}, feedback=feedback),
        }


class NormalizeBatch(_BatchOperation[tuple[jax.Array, Moments], _MomentsAndGates]):
    """(x, gamma, beta, residual, mask) -> (y, Moments), by the batch's own statistics.

    On one device each pass is a single call, which matters where every call waits for the GPU.
    """

    def reference(self, inputs: NormInputs) -> tuple[tuple[jax.Array, Moments], _MomentsAndGates]:
        y, moments, gates = reference.measure_and_normalize(self.spec, inputs)
        return (y, moments), (moments, gates)

    def resume(self, inputs: NormInputs, saved: _MomentsAndGates) -> tuple[jax.Array, Moments]:
        inputs, (known, _) = reference.widened(self.spec, inputs), saved
        measured = NormInputs(x=inputs.x, mask=inputs.mask)
        mean, variance = reference.known_moments(self.spec, measured, known)
        y, _ = reference.normalize(self.spec, inputs._replace(mean=mean, variance=variance))
        return y, Moments(mean, variance, known.count)

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[tuple[jax.Array, Moments], _MomentsAndGates]:
        if target.is_one_piece(inputs.x.shape):
            call = NormCall(target, self.spec, inputs)
            call.measure()
            call.add_result(save)
            call.apply()
            y, moments, gates = call.run_forward()
        else:
            moments, _ = Measure(self.spec).forward(target, inputs, save)
            y, gates = Normalize(self.spec).forward(target, inputs.with_moments(moments), save)
        return (y, moments), (moments, gates)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _MomentsAndGates,
        cotangents: tuple[jax.Array | None, Moments],
        wanted: Set[str],
    ) -> Gradients:
        (moments, gates), (dy, of_moments) = saved, cotangents
        inputs = inputs.with_moments(moments)
        feedback: _Feedback = of_moments[:2]
        if dy is None:
            measured = NormInputs(x=inputs.x, mask=inputs.mask)
            found = Measure(self.spec).backward(target, measured, moments, of_moments, {"x"})
            return {**_zeros(inputs, wanted), **found}
        if "x" not in wanted:
            return self._gradients(target, inputs, wanted, dy, gates)
        if target.is_one_piece(inputs.x.shape) and all(g is None for g in feedback):
            call = NormCall(target, self.spec, inputs, dy=dy, gates=gates)
            return call.run(call.gradients_through_statistics(wanted))

        # The statistics' gradients must be summed over shards, or added to, between the passes.
        sums = self._gradients(target, inputs, {"mean"}, dy, gates)
        pairs = zip((sums["mean"], sums["variance"]), feedback, strict=True)
        totals = tuple(own if given is None else own + given for own, given in pairs)
        found = self._gradients(target, inputs, wanted & {*PER_ELEMENT}, dy, gates, totals)
        return {**sums, **found}


@dataclasses.dataclass(frozen=True)
class NormalizeImage(Operation[NormInputs, jax.Array, _MomentsAndGates]):
    """One image's (x, gamma, beta, residual, mask) -> y, by the statistics of its own groups."""

    FAMILY = "instance or group norm"

    spec: NormSpec

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _MomentsAndGates]:
        y, moments, gates = reference.measure_and_normalize(self.spec, inputs)
        return y, (moments, gates)

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[jax.Array, _MomentsAndGates]:
        require_static(inputs)
        call = NormCall(target, self.spec, inputs)
        call.add_result(save)
        if walk := call.whole_planes():
            call.measure_and_apply(walk)
        else:
            call.measure()
            call.apply()
        y, moments, gates = call.run_forward()
        return y, (moments, gates)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _MomentsAndGates,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        moments, gates = saved
        call = NormCall(target, self.spec, inputs.with_moments(moments), dy=cotangents, gates=gates)
        if walk := call.whole_planes():
            return call.run(call.plane_gradients(walk, wanted))
        return call.run(call.gradients_through_statistics(wanted))


def _zeros(inputs: NormInputs, names: Set[str]) -> Gradients:
    return {name: jnp.zeros_like(getattr(inputs, name)) for name in names}
