"""The operations from which the norms are built."""

import abc
import dataclasses
from collections.abc import Callable, Set
from typing import ClassVar, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import required
from ..._jax.operation import Gradients, Operation, Outputs, Saved, Target, require_static
from ..._jax.partition import Partition, Split
from ..._jax.pieces import Pieces
from ..._jax.sharding import names_in, shards_along, spec_of
from . import channel_reference as reference
from .channel_launches import PER_ELEMENT, NormCall
from .channel_spec import NormInputs, NormSpec, ReluMask
from .exchange import merge_devices, merge_pieces
from .moments import Moments, merge_named, pooled

# The cotangents of a mean, a variance and a deviation, which are to be passed on to x.
_Feedback = tuple[jax.Array | None, ...]
_ResultAndShares = tuple[jax.Array | None, ...]
_MomentsAndReluMask = tuple[Moments, ReluMask]
_Arrays = dict[str, jax.Array | None]
_Result = TypeVar("_Result")

_WITH_RANK_OF_X = (*PER_ELEMENT, "mask")


@dataclasses.dataclass(frozen=True)
class Norm(Operation[NormInputs, Outputs, Saved]):
    FLOPS = (7, 9)

    spec: NormSpec

    # The inputs in which the result is linear, if there is no activation.
    _LINEAR: ClassVar[tuple[Set[str], ...]] = ({"gamma", "beta", "residual"},)

    def is_linear_in(self, names: Set[str]) -> bool:
        return self.spec.activation == "identity" and any(names <= some for some in self._LINEAR)

    def partition(self, inputs: NormInputs) -> Partition:
        spec, axis = spec_of(inputs.x), self.spec.channel_axis
        elements, channels = Split(*spec), Split(spec[axis])
        of_inputs = (elements if name in _WITH_RANK_OF_X else channels for name in inputs._fields)
        across = names_in(spec[:axis] + spec[axis + 1 :])
        own_channels = inputs.x.shape[axis] // shards_along(inputs.x, axis)
        # The kernels need whole groups, and with a shift they need whole images.
        fits = own_channels % self.spec.group_size == 0 and (inputs.shift is None or not across)
        outputs, saved = self._splits(elements, channels)
        return Partition(NormInputs._make(of_inputs), outputs, saved, across, kernels_fit=fits)

    @abc.abstractmethod
    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        """Those of the outputs, and of what is saved."""


class _BatchOperation(Norm[Outputs, Saved]):
    """An operation on a whole batch. XLA may shard axis 0, unless that holds the channels."""

    name = "batch norm"

    def _on_pieces(
        self,
        target: Target,
        function: Callable[..., _Result],
        inputs: NormInputs,
        **of_elements: jax.Array | None,
    ) -> tuple[Pieces, _Result]:
        """`function(target, inputs, **of_elements)` for each piece."""
        pieces = Pieces.along_axis_0(target, inputs.x.shape if self.spec.channel_axis else ())

        def run(target: Target, cut: tuple[_Arrays, _Arrays]) -> _Result:
            return function(target, inputs._replace(**cut[0]), **cut[1])  # type: ignore[arg-type]

        cut = {name: getattr(inputs, name) for name in _WITH_RANK_OF_X}
        return pieces, pieces.map(run, (cut, of_elements))

    def _offsets_and_slope_roots(
        self, inputs: NormInputs, feedback: _Feedback
    ) -> dict[str, jax.Array]:
        """The kernels' `Feedback`, for gradients that did not come straight from a kernel."""
        count = jnp.maximum(required(inputs.count), 1).astype(self.spec.real)
        by_mean, by_variance, by_deviation = (
            jnp.zeros_like(count) if part is None else pooled(part, self.spec.group_size) / count
            for part in feedback
        )
        if feedback[2] is None:
            return dict(offsets=by_mean, slope_roots=_signed_root(2 * by_variance))
        deviation = reference.deviation_of(self.spec, inputs)
        slope = by_deviation + 2 * by_variance * deviation
        return dict(offsets=by_mean, slope_roots=_signed_root(slope) * lax.rsqrt(deviation))

    def _gradients(
        self,
        target: Target,
        inputs: NormInputs,
        wanted: Set[str],
        dy: jax.Array | None = None,
        relu_mask: ReluMask = None,
        feedback: _Feedback = (),
    ) -> Gradients:
        through = self._offsets_and_slope_roots(inputs, feedback) if feedback else {}

        def run(target: Target, inputs: NormInputs, **more: jax.Array | None) -> Gradients:
            call = NormCall(target, self.spec, inputs, **more, **through)
            out = call.element_gradients(wanted)
            if wanted <= {*PER_ELEMENT}:
                call.propagate(out)
                return call.run(out)
            return call.run(call.channel_gradients(out))

        pieces, stacked = self._on_pieces(target, run, inputs, dy=dy, relu_mask=relu_mask)
        sums = {name: pieces.total(x) for name, x in stacked.items() if name not in PER_ELEMENT}
        each = {name: pieces.join(x) for name, x in stacked.items() if name in PER_ELEMENT}
        return each | target.total(sums)


class Measure(_BatchOperation[Moments, Moments]):
    """(x, mask) -> Moments."""

    FLOPS = (4, 3)

    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        return channels, channels

    def reference(self, inputs: NormInputs) -> tuple[Moments, Moments]:
        moments = reference.measure(self.spec, inputs)
        return self.resume(inputs, moments), moments

    def resume(self, inputs: NormInputs, saved: Moments) -> Moments:
        return reference.with_statistics(self.spec, inputs, saved).moments

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Moments, Moments]:
        def run(target: Target, inputs: NormInputs) -> Moments:
            call = NormCall(target, self.spec, inputs)
            return Moments(**call.run(call.measure()))

        pieces, parts = self._on_pieces(target, run, inputs)
        moments = merge_devices(merge_pieces(parts) if pieces.shape else parts, target.across)
        return moments, moments

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: Moments,
        cotangents: Moments,
        wanted: Set[str],
    ) -> Gradients:
        feedback = (cotangents.mean, cotangents.variance, None)
        return self._gradients(target, inputs.with_moments(saved), wanted, feedback=feedback)


class Normalize(_BatchOperation[jax.Array, ReluMask]):
    """(x, gamma, beta, residual, mean, variance) -> y. A mask marks padding that may be NaN."""

    FLOPS = (3, 6)
    _LINEAR = ({"gamma", "beta", "residual"}, {"x", "mean", "beta", "residual"})

    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        return elements, elements

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, ReluMask]:
        return reference.normalize(self.spec, reference.widened(self.spec, inputs))

    def resume(self, inputs: NormInputs, saved: ReluMask) -> jax.Array:
        return reference.normalize(self.spec, reference.widened(self.spec, inputs), uses=1)[0]

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[jax.Array, ReluMask]:
        def run(target: Target, inputs: NormInputs) -> tuple[jax.Array, ReluMask]:
            call = NormCall(target, self.spec, inputs)
            call.add_result(save)
            call.apply()
            return call.run((call.result("y"), call.result("relu_mask")))

        pieces, stacked = self._on_pieces(target, run, inputs)
        return jax.tree.map(pieces.join, stacked)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: ReluMask,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        found = self._gradients(target, inputs, wanted, cotangents, saved)
        if "variance" not in wanted:
            return found
        by_variance = found["deviation"] * (0.5 / reference.deviation_of(self.spec, inputs))
        return {**found, "variance": by_variance}


class NormalizeAndContribute(_BatchOperation[_ResultAndShares, ReluMask]):
    """All that depends directly on x in batch norm: y, and x's `reference.shares`.

    Only its derivatives by x and the residual are used. As one operation, they are one pass.
    """

    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        return (elements, channels, channels, channels), elements

    def reference(self, inputs: NormInputs) -> tuple[_ResultAndShares, ReluMask]:
        inputs = reference.widened(self.spec, inputs)
        y, relu_mask = reference.normalize(self.spec, inputs, uses=1)
        return (y, *reference.shares(self.spec, inputs)), relu_mask

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[_ResultAndShares, ReluMask]:
        y, relu_mask = Normalize(self.spec).forward(target, inputs, save)
        return (y, *reference.shares(self.spec, inputs)), relu_mask

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: ReluMask,
        cotangents: _ResultAndShares,
        wanted: Set[str],
    ) -> Gradients:
        dy, feedback = cotangents[0], cotangents[1:]
        if dy is not None:
            return self._gradients(target, inputs, wanted, dy, saved, feedback)
        return {
            **_zeros(inputs, wanted),
            **self._gradients(target, inputs, {"x"}, feedback=feedback),
        }


class NormalizeBatch(_BatchOperation[tuple[jax.Array, Moments], _MomentsAndReluMask]):
    """(x, gamma, beta, residual, mask) -> (y, Moments), by the batch's own statistics.

    On one device each pass is a single call, which matters where every call waits for the GPU.
    """

    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        return (elements, channels), (channels, elements)

    def reference(
        self, inputs: NormInputs
    ) -> tuple[tuple[jax.Array, Moments], _MomentsAndReluMask]:
        moments = reference.measure(self.spec, inputs)
        inputs = reference.with_statistics(self.spec, inputs, moments)
        y, relu_mask = reference.normalize(self.spec, inputs)
        return (y, inputs.moments), (moments, relu_mask)

    def resume(self, inputs: NormInputs, saved: _MomentsAndReluMask) -> tuple[jax.Array, Moments]:
        inputs = reference.with_statistics(self.spec, inputs, saved[0])
        return reference.normalize(self.spec, inputs, uses=1)[0], inputs.moments

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[tuple[jax.Array, Moments], _MomentsAndReluMask]:
        if target.is_one_piece(inputs.x.shape):
            call = NormCall(target, self.spec, inputs)
            call.add_result(save)
            call.measure_and_apply(per_image=False)
            y, moments, relu_mask = call.run_forward()
        else:
            moments, _ = Measure(self.spec).forward(target, inputs, save)
            y, relu_mask = Normalize(self.spec).forward(target, inputs.with_moments(moments), save)
        return (y, moments), (moments, relu_mask)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _MomentsAndReluMask,
        cotangents: tuple[jax.Array | None, Moments],
        wanted: Set[str],
    ) -> Gradients:
        (moments, relu_mask), (dy, of_moments) = saved, cotangents
        inputs = inputs.with_moments(moments)
        by_mean, by_variance = of_moments[:2]
        if dy is None:
            measured = NormInputs(x=inputs.x, mask=inputs.mask)
            found = Measure(self.spec).backward(target, measured, moments, of_moments, {"x"})
            return {**_zeros(inputs, wanted), **found}
        if "x" not in wanted:
            return self._gradients(target, inputs, wanted, dy, relu_mask)
        if target.is_one_piece(inputs.x.shape) and by_mean is None and by_variance is None:
            call = NormCall(target, self.spec, inputs, dy=dy, relu_mask=relu_mask)
            return call.run(call.gradients_through_statistics(wanted, per_image=False))

        # The statistics' gradients must be summed over shards, or added to, between the passes.
        sums = self._gradients(target, inputs, {"mean"}, dy, relu_mask)
        by_mean = sums["mean"] if by_mean is None else sums["mean"] + by_mean
        totals = by_mean, by_variance, sums["deviation"]
        found = self._gradients(target, inputs, wanted & {*PER_ELEMENT}, dy, relu_mask, totals)
        return {**sums, **found}


class NormalizeImage(Norm[jax.Array, _MomentsAndReluMask]):
    """One image's (x, gamma, beta, residual, mask) -> y, by the statistics of its own groups."""

    name = "instance or group norm"

    def _splits(self, elements: Split, channels: Split) -> tuple[object, object]:
        return elements, (channels, elements)

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _MomentsAndReluMask]:
        (y, _), saved = NormalizeBatch(self.spec).reference(inputs)
        return y, saved

    def resume(self, inputs: NormInputs, saved: _MomentsAndReluMask) -> jax.Array:
        return NormalizeBatch(self.spec).resume(inputs, saved)[0]

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[jax.Array, _MomentsAndReluMask]:
        require_static(inputs)
        if target.across:
            # With every shard's moments of every image, one collective could outgrow the images.
            own, _ = Measure(self.spec).forward(
                dataclasses.replace(target, across=()), inputs, save
            )
            moments = merge_named(own, target.across)
            y, relu_mask = Normalize(self.spec).forward(target, inputs.with_moments(moments), save)
            return y, (moments, relu_mask)
        call = NormCall(target, self.spec, inputs)
        call.add_result(save)
        call.measure_and_apply(per_image=True)
        y, moments, relu_mask = call.run_forward()
        return y, (moments, relu_mask)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _MomentsAndReluMask,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        if target.across:
            of_both = cotangents, Moments(None, None, None)  # type: ignore[arg-type]
            return NormalizeBatch(self.spec).backward(target, inputs, saved, of_both, wanted)
        moments, relu_mask = saved
        call = NormCall(
            target, self.spec, inputs.with_moments(moments), dy=cotangents, relu_mask=relu_mask
        )
        return call.run(call.gradients_through_statistics(wanted, per_image=True))


def _signed_root(value: jax.Array) -> jax.Array:
    return jnp.sign(value) * jnp.sqrt(jnp.abs(value))


def _zeros(inputs: NormInputs, names: Set[str]) -> Gradients:
    return {name: jnp.zeros_like(getattr(inputs, name)) for name in names}
