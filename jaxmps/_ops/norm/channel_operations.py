"""The operations of batch, instance and group norm.

`NormalizeBatch` is batch norm, `NormalizeImage` is instance or group norm of one image, and
`Normalize` is inference. Over named axes, and in jaxmps.mps, something happens between measuring
and normalising, so `Measure` and `NormalizeAndContribute` offer those steps separately.
"""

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
from .moments import Moments, merge_devices, merge_named, merge_pieces, pooled, standard_deviation
from .plugin_norms import standardised
from .spec import NormInputs, NormSpec, ReluMask

# The cotangents of the mean, the variance and the deviation, which are to be passed on to x.
_Feedback = tuple[jax.Array | None, ...]
_ResultAndShares = tuple[jax.Array | None, ...]
_ResultAndMoments = tuple[jax.Array, Moments]
_Saved = tuple[Moments, ReluMask]
# A pytree prefix that says which arrays are sharded like "x", and which like its "channels".
_Layout = str | tuple["_Layout", ...]
_Result = TypeVar("_Result")

_HAVE_BATCH_AXIS = (*PER_ELEMENT, "mask", "dy", "relu_mask")


@dataclasses.dataclass(frozen=True)
class Norm(Operation[NormInputs, Outputs, Saved]):
    FLOPS = (7, 9)
    LAYOUT: ClassVar[tuple[_Layout, _Layout]]  # for the outputs, and for what is saved
    # The sets of inputs in which the result is linear, if there is no activation.
    _LINEAR: ClassVar[tuple[Set[str], ...]] = ({"gamma", "beta", "residual"},)

    spec: NormSpec

    def is_linear_in(self, names: Set[str]) -> bool:
        return self.spec.activation == "identity" and any(names <= some for some in self._LINEAR)

    def partition(self, inputs: NormInputs) -> Partition:
        spec, axis = spec_of(inputs.x), self.spec.channel_axis
        splits = dict(x=Split(*spec), channels=Split(spec[axis]))
        of_inputs = (splits["x" if n in _HAVE_BATCH_AXIS else "channels"] for n in inputs._fields)
        across = names_in(spec[:axis] + spec[axis + 1 :])
        own_channels = inputs.x.shape[axis] // shards_along(inputs.x, axis)
        # The kernels need whole groups, and with a shift they need whole images.
        fits = own_channels % self.spec.group_size == 0 and (inputs.shift is None or not across)
        outputs, saved = jax.tree.map(splits.get, self.LAYOUT)
        return Partition(NormInputs._make(of_inputs), outputs, saved, across, kernels_fit=fits)


class _BatchOperation(Norm[Outputs, Saved]):
    """An operation on a whole batch. XLA may shard axis 0, unless that holds the channels."""

    name = "batch norm"

    def _on_pieces(
        self,
        target: Target,
        inputs: NormInputs,
        function: Callable[[NormCall], _Result],
        **more: jax.Array | None,
    ) -> tuple[Pieces, _Result]:
        """Makes one call for each piece of the batch, and stacks their results."""
        pieces = Pieces.along_axis_0(target, inputs.x.shape if self.spec.channel_axis else ())
        cut = {name: x for name, x in (inputs._asdict() | more).items() if name in _HAVE_BATCH_AXIS}

        def run(target: Target, piece: dict[str, jax.Array | None]) -> _Result:
            return function(NormCall(target, self.spec, inputs, **(more | piece)))

        return pieces, pieces.map(run, cut)

    def _offsets_and_slope_roots(
        self, inputs: NormInputs, feedback: _Feedback
    ) -> dict[str, jax.Array]:
        """Converts the statistics' cotangents to the kernels' `Feedback`. See propagate.h."""
        count = jnp.maximum(required(inputs.count), 1).astype(self.spec.real)
        dmean, dvariance, ddeviation = (
            jnp.zeros_like(count) if part is None else pooled(part, self.spec.group_size) / count
            for part in feedback
        )
        if feedback[2] is None:
            return dict(offsets=dmean, slope_roots=_signed_root(2 * dvariance))
        deviation = reference.deviation_of(self.spec, inputs)
        slope = ddeviation + 2 * dvariance * deviation
        return dict(offsets=dmean, slope_roots=_signed_root(slope) * lax.rsqrt(deviation))

    def _gradients(
        self,
        target: Target,
        inputs: NormInputs,
        wanted: Set[str],
        dy: jax.Array | None = None,
        relu_mask: ReluMask = None,
        feedback: _Feedback = (),
    ) -> Gradients:
        more = dict(dy=dy, relu_mask=relu_mask)
        more |= self._offsets_and_slope_roots(inputs, feedback) if feedback else {}
        pieces, stacked = self._on_pieces(target, inputs, lambda c: c.gradients(wanted), **more)
        sums = {name: pieces.total(x) for name, x in stacked.items() if name not in PER_ELEMENT}
        each = {name: pieces.join(x) for name, x in stacked.items() if name in PER_ELEMENT}
        return each | target.total(sums)


class Measure(_BatchOperation[Moments, Moments]):
    """Measures each channel's moments from x and the mask."""

    FLOPS = (4, 3)
    LAYOUT = "channels", "channels"

    def reference(self, inputs: NormInputs) -> tuple[Moments, Moments]:
        moments = reference.measure(self.spec, inputs)
        return self.resume(inputs, moments), moments

    def resume(self, inputs: NormInputs, saved: Moments) -> Moments:
        return reference.with_statistics(self.spec, inputs, saved).moments

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[Moments, Moments]:
        pieces, parts = self._on_pieces(target, inputs, NormCall.measure)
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
    """Normalises x by a given mean and variance. A mask only marks padding, which may be NaN."""

    FLOPS = (3, 6)
    _LINEAR = ({"gamma", "beta", "residual"}, {"x", "mean", "beta", "residual"})
    LAYOUT = "x", "x"

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, ReluMask]:
        return reference.normalize(self.spec, reference.widened(self.spec, inputs))

    def resume(self, inputs: NormInputs, saved: ReluMask) -> jax.Array:
        return reference.normalize(self.spec, reference.widened(self.spec, inputs), uses=1)[0]

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[jax.Array, ReluMask]:
        pieces, stacked = self._on_pieces(target, inputs, lambda call: call.normalize(save))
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
        dvariance = found["deviation"] * (0.5 / reference.deviation_of(self.spec, inputs))
        return {**found, "variance": dvariance}


class NormalizeAndContribute(_BatchOperation[_ResultAndShares, ReluMask]):
    """Returns all that depends directly on x in batch norm: y, and x's `reference.shares`.

    Only its derivatives are used. Since it is one operation, dx is written in one pass over memory.
    """

    LAYOUT = ("x", "channels", "channels", "channels"), "x"

    def reference(self, inputs: NormInputs) -> tuple[_ResultAndShares, ReluMask]:
        inputs = reference.widened(self.spec, inputs)
        y, relu_mask = reference.normalize(self.spec, inputs, uses=1)
        return (y, *reference.shares(self.spec, inputs)), relu_mask

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[_ResultAndShares, ReluMask]:
        return self.reference(inputs)  # never lowered, since callers take only the tangent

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
        found = self._gradients(target, inputs, {"x"}, feedback=feedback)
        return {**_zeros(inputs, wanted), **found}


class NormalizeBatch(_BatchOperation[_ResultAndMoments, _Saved]):
    """Normalises x by the batch's own statistics, and returns those too.

    On one device the forward and backward pass are one custom call each. That matters on backends
    where every call waits for the GPU.
    """

    LAYOUT = ("x", "channels"), ("channels", "x")

    def reference(self, inputs: NormInputs) -> tuple[_ResultAndMoments, _Saved]:
        moments = reference.measure(self.spec, inputs)
        inputs = reference.with_statistics(self.spec, inputs, moments)
        y, relu_mask = reference.normalize(self.spec, inputs)
        return (y, inputs.moments), (moments, relu_mask)

    def resume(self, inputs: NormInputs, saved: _Saved) -> _ResultAndMoments:
        inputs = reference.with_statistics(self.spec, inputs, saved[0])
        return reference.normalize(self.spec, inputs, uses=1)[0], inputs.moments

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[_ResultAndMoments, _Saved]:
        if target.is_one_piece(inputs.x.shape):
            call = NormCall(target, self.spec, inputs)
            y, moments, relu_mask, _ = call.measure_and_normalize(save, per_image=False)
        else:
            moments, _ = Measure(self.spec).forward(target, inputs, save)
            y, relu_mask = Normalize(self.spec).forward(target, inputs.with_moments(moments), save)
        return (y, moments), (moments, relu_mask)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _Saved,
        cotangents: tuple[jax.Array | None, Moments],
        wanted: Set[str],
    ) -> Gradients:
        (moments, relu_mask), (dy, dmoments) = saved, cotangents
        inputs = inputs.with_moments(moments)
        dmean, dvariance = dmoments[:2]
        if dy is None:
            measured = NormInputs(x=inputs.x, mask=inputs.mask)
            found = Measure(self.spec).backward(target, measured, moments, dmoments, {"x"})
            return {**_zeros(inputs, wanted), **found}
        if "x" not in wanted:
            return self._gradients(target, inputs, wanted, dy, relu_mask)
        if target.is_one_piece(inputs.x.shape) and dmean is None and dvariance is None:
            call = NormCall(target, self.spec, inputs, dy=dy, relu_mask=relu_mask)
            return call.gradients_through_statistics(wanted, per_image=False)

        # Between the two calls, the statistics' gradients are summed over the shards, and any
        # cotangents of the returned moments are added to them.
        sums = self._gradients(target, inputs, {"mean"}, dy, relu_mask)
        dmean = sums["mean"] if dmean is None else sums["mean"] + dmean
        totals = dmean, dvariance, sums["deviation"]
        found = self._gradients(target, inputs, wanted & {*PER_ELEMENT}, dy, relu_mask, totals)
        return {**sums, **found}


class NormalizeImage(Norm[jax.Array, _Saved]):
    """Normalises one image by the statistics of its own groups. A vmap adds the batch."""

    name = "instance or group norm"
    LAYOUT = "x", ("channels", "x")

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _Saved]:
        (y, _), saved = NormalizeBatch(self.spec).reference(inputs)
        return y, saved

    def resume(self, inputs: NormInputs, saved: _Saved) -> jax.Array:
        return NormalizeBatch(self.spec).resume(inputs, saved)[0]

    def with_plugin_calls(
        self, is_mapped: bool, is_differentiated: bool
    ) -> "NormalizeImage | None":
        """With channels first, each group is one row for the plugin's layer norm.

        With a gradient, plain JAX passes over memory less often than that would.
        """
        has_rows = self.spec.channel_axis == 0 and self.spec.real == "float32"
        return _PluginImageNorm(self.spec) if has_rows and not is_differentiated else None

    def forward(self, target: Target, inputs: NormInputs, save: bool) -> tuple[jax.Array, _Saved]:
        require_static(inputs)
        if target.across:
            # `merge_devices` would gather every shard's moments, which could outgrow the images.
            local = dataclasses.replace(target, across=())
            own, _ = Measure(self.spec).forward(local, inputs, save)
            moments = merge_named(own, target.across)
            y, relu_mask = Normalize(self.spec).forward(target, inputs.with_moments(moments), save)
        else:
            call = NormCall(target, self.spec, inputs)
            y, moments, relu_mask, _ = call.measure_and_normalize(save, per_image=True)
        return y, (moments, relu_mask)

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _Saved,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        if target.across:
            both = cotangents, Moments(None, None, None)  # type: ignore[arg-type]
            return NormalizeBatch(self.spec).backward(target, inputs, saved, both, wanted)
        inputs, relu_mask = inputs.with_moments(saved[0]), saved[1]
        call = NormCall(target, self.spec, inputs, dy=cotangents, relu_mask=relu_mask)
        return call.gradients_through_statistics(wanted, per_image=True)


class _PluginImageNorm(NormalizeImage):
    """Uses jax-mps's layer norm, unless there is a mask. MLX then skips the unused statistics."""

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _Saved]:
        (y, saved), spec, x = super().reference(inputs), self.spec, inputs.x
        if inputs.mask is not None:
            return y, saved
        z = standardised(x.reshape(len(x) // spec.group_size, -1), spec.epsilon).reshape(x.shape)
        z *= reference.along_channels(spec, required(inputs.gamma), x)
        z += reference.along_channels(spec, required(inputs.beta), x)
        return spec.activated(reference.plus_residual(spec, inputs, z)), saved


def _signed_root(value: jax.Array) -> jax.Array:
    return jnp.sign(value) * jnp.sqrt(jnp.abs(value))


def _zeros(inputs: NormInputs, names: Set[str]) -> Gradients:
    return {name: jnp.zeros_like(getattr(inputs, name)) for name in names}


# A channel's saved mean is its group's mean minus its shift. The last array, `mean_differences`,
# is the channel's own mean minus that.
_ShiftedSaved = tuple[Moments, ReluMask, jax.Array]


class NormalizeShiftedImage(Norm[jax.Array, _ShiftedSaved]):
    """`NormalizeImage` of x + shift, with no mask. See native/kernels/norm/shift.h.

    The shift is a bias, or an embedding for each image and channel. The sum is never stored, and
    the shift's gradient is found without reading x's gradient again. Only `accelerate` uses this.
    """

    name = NormalizeImage.name
    LAYOUT = "x", ("channels", "x", "channels")

    def reference(self, inputs: NormInputs) -> tuple[jax.Array, _ShiftedSaved]:
        spec, x, shift = self.spec, inputs.x, required(inputs.shift)
        total = x.astype(spec.real) + reference.along_channels(spec, shift, x)
        summed = inputs._replace(x=total, shift=None)
        y, (moments, relu_mask) = NormalizeImage(spec).reference(summed)
        own = reference.measure(dataclasses.replace(spec, group_size=1), inputs)
        mean = moments.mean - lax.stop_gradient(shift)
        return y, (moments._replace(mean=mean), relu_mask, own.mean - mean)

    def forward(
        self, target: Target, inputs: NormInputs, save: bool
    ) -> tuple[jax.Array, _ShiftedSaved]:
        require_static(inputs)
        call = NormCall(target, self.spec, inputs)
        y, moments, relu_mask, differences = call.measure_and_normalize(save, per_image=True)
        return y, (moments, relu_mask, required(differences))

    def backward(
        self,
        target: Target,
        inputs: NormInputs,
        saved: _ShiftedSaved,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        spec, (moments, relu_mask, mean_differences) = self.spec, saved
        found = NormalizeImage(spec).backward(
            target, inputs._replace(shift=None), (moments, relu_mask), cotangents, wanted
        )
        # The shift's gradient is the sum of dx over a channel. See propagate.h for dx.
        rstd = 1 / standard_deviation(moments.variance, spec.variance_options)
        dbeta, dgamma = (found[n] * required(inputs.gamma) * rstd for n in ("beta", "gamma"))
        size, mean_x_hat = spec.group_size, mean_differences * rstd
        through_statistics = pooled(dbeta, size) + pooled(dgamma, size) * mean_x_hat
        return {**found, "shift": dbeta - through_statistics / size}


def with_shift_added(spec: NormSpec, inputs: NormInputs) -> NormInputs:
    """Adds the shift, of shape (C,) or (N, C), to a batch x, for a norm that cannot fuse it."""
    x, shift = inputs.x, jnp.atleast_2d(required(inputs.shift))
    shift = jnp.expand_dims(shift, [i for i in range(1, x.ndim) if i != spec.channel_axis])
    return inputs._replace(x=(x + shift).astype(x.dtype), shift=None)
