"""The operations from which the norms are built."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._operation import Operation
from .._runtime.target import Target, join_shards, require_static
from . import reference
from .launches import NormPlan
from .spec import NormInputs, NormSpec
from .statistics import Moments, merge_stacked


@dataclasses.dataclass(frozen=True)
class _BatchOperation(Operation):
    """An operation on a whole batch, whose axis 0 may be sharded unless it holds the channels."""

    FAMILY = "batch norm"

    spec: NormSpec

    @property
    def _splits(self) -> bool:
        return self.spec.channel_axis != 0

    def _split(self, inputs: NormInputs) -> NormInputs:
        mask = self._splits and inputs.mask is not None and inputs.mask.shape[0] != 1
        return NormInputs(self._splits, False, False, self._splits, mask, False, False, False)

    def _gradients(
        self,
        target: Target,
        inputs: NormInputs,
        wanted: NormInputs,
        dy: Any = None,
        gates: Any = None,
        feedback: tuple[Any, ...] | None = None,
    ) -> NormInputs:
        """`feedback` holds cotangents of the batch's mean and variance, to be passed on to x."""
        if feedback is not None:
            feedback = tuple(jnp.zeros_like(inputs.mean) if g is None else g for g in feedback)

        def run(target: Target, operands: Any) -> NormInputs:
            inputs, dy, gates, feedback = operands
            plan = NormPlan(target, self.spec, inputs, dy, gates)
            out = plan.element_gradients(wanted)
            if wanted.gamma or wanted.beta or wanted.mean or wanted.variance:
                out = plan.channel_gradients(out)
            else:
                plan.propagate(out, *map(plan.input, ("dmean", "dvariance"), feedback or ()))
            return plan.run(out)

        split = self._split(inputs)
        operands = (inputs, dy, gates, feedback)
        stacked = target.map_shards(run, operands, (split, self._splits, self._splits, False))
        return NormInputs(*map(join_shards, stacked, split))


class Measure(_BatchOperation):
    """(x, mask) -> Moments."""

    def reference(self, inputs: NormInputs) -> tuple[Moments, Moments]:
        moments = reference.moments(self.spec, reference.widened(self.spec, inputs))
        return moments, moments

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Moments, Moments]:
        def run(target: Target, inputs: NormInputs) -> Moments:
            plan = NormPlan(target, self.spec, inputs)
            return plan.run(plan.measure())

        moments = merge_stacked(target.map_shards(run, inputs, self._split(inputs)))
        return moments, moments

    def backward(
        self, target: Target, inputs: NormInputs, saved: Moments, cotangents: Moments, wanted: Any
    ) -> NormInputs:
        inputs = inputs._replace(mean=saved.mean, count=saved.count)
        return self._gradients(target, inputs, wanted, feedback=cotangents[:2])


class Normalize(_BatchOperation):
    """(x, gamma, beta, residual, mean, variance) -> y. A mask marks padding that may be NaN."""

    def reference(self, inputs: NormInputs) -> tuple[Any, Any]:
        return reference.normalize(self.spec, reference.widened(self.spec, inputs))

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Any, Any]:
        def run(target: Target, inputs: NormInputs) -> Any:
            plan = NormPlan(target, self.spec, inputs)
            plan.add_result(save)
            plan.apply()
            return plan.run((plan.y, plan.gates))

        y, gates = target.map_shards(run, inputs, self._split(inputs))
        return join_shards(y, self._splits), join_shards(gates, self._splits)

    def backward(
        self, target: Target, inputs: NormInputs, saved: Any, cotangents: Any, wanted: Any
    ) -> NormInputs:
        return self._gradients(target, inputs, wanted, cotangents, saved)


class NormalizeAndContribute(_BatchOperation):
    """All that depends directly on x in batch norm: y, and x's share of the mean and variance.

    Only its derivatives by x and the residual are used. As one operation, they are one pass.
    """

    def reference(self, inputs: NormInputs) -> tuple[Any, Any]:
        inputs = reference.widened(self.spec, inputs)
        y, gates = reference.normalize(self.spec, inputs)
        return (y, *reference.averages_about(self.spec, inputs, inputs.mean, inputs.count)), gates

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Any, Any]:
        raise NotImplementedError("only the derivatives of this operation are ever evaluated")

    def backward(
        self, target: Target, inputs: NormInputs, saved: Any, cotangents: Any, wanted: Any
    ) -> NormInputs:
        dy, *feedback = cotangents
        if dy is not None:
            return self._gradients(target, inputs, wanted, dy, saved, tuple(feedback))
        found = self._gradients(target, inputs, NormInputs(x=True), feedback=tuple(feedback))
        return found._replace(residual=jnp.zeros_like(inputs.residual) if wanted.residual else None)


class NormalizeBatch(_BatchOperation):
    """(x, gamma, beta, residual, mask) -> (y, Moments), by the batch's own statistics.

    On one device each pass is a single call, which matters where every call waits for the GPU.
    """

    def reference(self, inputs: NormInputs) -> tuple[Any, Any]:
        y, moments, gates = reference.measure_and_normalize(self.spec, inputs)
        return (y, moments), (moments, gates)

    def resume(self, inputs: NormInputs, saved: Any) -> tuple[jax.Array, Moments]:
        inputs, (known, _) = reference.widened(self.spec, inputs), saved
        measured = NormInputs(x=inputs.x, mask=inputs.mask)
        mean, variance = reference.known_moments(self.spec, measured, known)
        y, _ = reference.normalize(self.spec, inputs._replace(mean=mean, variance=variance))
        return y, Moments(mean, variance, known.count)

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Any, Any]:
        if target.is_one_piece(inputs.x.shape):
            plan = NormPlan(target, self.spec, inputs)
            moments = plan.measure()
            plan.add_result(save)
            plan.apply()
            y, moments, gates = plan.run((plan.y, moments, plan.gates))
        else:
            moments, _ = Measure(self.spec).forward(target, inputs, save)
            measured = inputs._replace(**moments._asdict())
            y, gates = Normalize(self.spec).forward(target, measured, save)
        return (y, moments), (moments, gates)

    def backward(
        self, target: Target, inputs: NormInputs, saved: Any, cotangents: Any, wanted: Any
    ) -> NormInputs:
        (moments, gates), (dy, of_moments) = saved, cotangents
        inputs = inputs._replace(**moments._asdict())
        feedback = list(of_moments[:2])
        if dy is None:
            measured, of_x = NormInputs(x=inputs.x, mask=inputs.mask), NormInputs(x=True)
            found = Measure(self.spec).backward(target, measured, moments, of_moments, of_x)
            return jax.tree.map(jnp.zeros_like, inputs)._replace(x=found.x)
        if not wanted.x:
            return self._gradients(target, inputs, wanted, dy, gates)
        if target.is_one_piece(inputs.x.shape) and all(g is None for g in feedback):
            plan = NormPlan(target, self.spec, inputs, dy, gates)
            return plan.run(plan.gradients_through_statistics(wanted))

        # The statistics' gradients must be summed over shards, or added to, between the passes.
        sums = self._gradients(target, inputs, NormInputs(mean=True), dy, gates)
        pairs = zip((sums.mean, sums.variance), feedback, strict=True)
        totals = tuple(own if given is None else own + given for own, given in pairs)
        of_elements = NormInputs(x=True, residual=wanted.residual)
        found = self._gradients(target, inputs, of_elements, dy, gates, totals)
        return found._replace(gamma=sums.gamma, beta=sums.beta)


@dataclasses.dataclass(frozen=True)
class NormalizeImage(Operation):
    """One image's (x, gamma, beta, residual, mask) -> y, by the statistics of its own groups."""

    FAMILY = "instance or group norm"

    spec: NormSpec

    def reference(self, inputs: NormInputs) -> tuple[Any, Any]:
        y, moments, gates = reference.measure_and_normalize(self.spec, inputs)
        return y, (moments, gates)

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Any, Any]:
        require_static(inputs)
        plan = NormPlan(target, self.spec, inputs)
        plan.add_result(save)
        if walk := plan.whole_planes():
            moments = plan.measure_and_apply(walk)
        else:
            moments = plan.measure()
            plan.apply()
        return plan.run((plan.y, (moments, plan.gates)))

    def backward(
        self, target: Target, inputs: NormInputs, saved: Any, cotangents: Any, wanted: Any
    ) -> NormInputs:
        moments, gates = saved
        plan = NormPlan(target, self.spec, inputs._replace(**moments._asdict()), cotangents, gates)
        if walk := plan.whole_planes():
            return plan.run(plan.plane_gradients(walk, plan.element_gradients(wanted)))
        return plan.run(plan.gradients_through_statistics(wanted))
