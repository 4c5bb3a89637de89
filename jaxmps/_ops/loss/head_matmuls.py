"""What a head does for each block of rows.

XLA computes the block's logits, a kernel turns them into their gradient, dlogits, and XLA
multiplies that by the layer's weights and by the hidden states. On an Auto mesh, the rows of a
block lie along several axes.
"""

import dataclasses
from collections.abc import Sequence, Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import is_static, present
from ..._jax.operation import Target
from ..._jax.sharding import vary_together
from ..._jax.workarounds import keep_whole
from . import reference
from .head_spec import HeadInputs, HeadRows, HeadSpec
from .launches import ClassLossCall
from .operation import ClassLoss
from .spec import LossOutputs, Outputs, Statistics

# A GPU's wide loads and matrix units need the number of classes to be a multiple of the first. If
# it is not, it is padded to a multiple of the second, which is faster still.
_NEEDED_ALIGNMENT = 8
_PADDED_ALIGNMENT = 64

Gradients = dict[str, jax.Array]


class Matmuls:
    """Holds the per-class parameters, padded to an aligned number of classes."""

    def __init__(
        self, target: Target, spec: HeadSpec, inputs: HeadInputs, wanted: Set[str]
    ) -> None:
        self.target, self.spec, self.wanted = target, spec, wanted
        self.is_on_auto_mesh = target.devices > 1 and is_static(inputs.positions)
        self.classes = classes = inputs.kernel.shape[-1]  # on this device, without the padding
        is_on_gpu = target.backend and not target.backend.device.is_cpu
        padding = -classes % _PADDED_ALIGNMENT if is_on_gpu and classes % _NEEDED_ALIGNMENT else 0

        def padded(vector: jax.Array) -> jax.Array:
            return jnp.pad(vector.reshape(classes), (0, padding))

        dtype, class_weights = inputs.logits_dtype, inputs.class_weights
        if class_weights is None and padding and spec.loss.smoothing:
            class_weights = jnp.ones(classes, bool)  # so that smoothing gives the padding no label
        self.class_weights = None if class_weights is None else padded(class_weights)
        self.bias = None if inputs.bias is None else padded(inputs.bias.astype(dtype))
        weights = jnp.pad(inputs.kernel.astype(dtype).reshape(-1, classes), ((0, 0), (0, padding)))
        self.layer_weights = self._gathered(weights)

    def _gathered(self, weights: jax.Array) -> jax.Array:
        """Undoes any sharding along the hidden axis, as in FSDP, so that no step has to."""
        return keep_whole(weights, [0]) if self.is_on_auto_mesh else weights

    def scan(self, blocks: HeadRows) -> tuple[Gradients, tuple[Outputs, Gradients]]:
        """Returns the parameters' gradients, and each block's outputs and gradient of `hidden`."""

        def step(sums: Gradients, rows: HeadRows) -> tuple[Gradients, tuple[Outputs, Gradients]]:
            weights = self.layer_weights
            logits = jnp.dot(
                rows.hidden.astype(weights.dtype), weights, precision=self.spec.precision
            )
            if self.bias is not None:
                logits += jnp.expand_dims(self.bias, range(logits.ndim - 1))
            outputs, dlogits = self._cross_entropy(logits, rows)
            found = {} if dlogits is None else self._gradients(rows, dlogits)
            sums = {name: total + found.pop(name) for name, total in sums.items()}
            if "kernel" in sums:
                sums["kernel"] = self._gathered(sums["kernel"])
            return sums, (outputs, found)

        parameters = present(dict(kernel=self.layer_weights, bias=self.bias))
        real = self.spec.loss.real
        zeros = {
            name: jnp.zeros_like(x, real) for name, x in parameters.items() if name in self.wanted
        }
        # Under shard_map, a loop's carry must vary over the same mesh axes from the start.
        others = parameters, self.class_weights, self._first_class
        zeros, blocks, _ = vary_together((zeros, blocks, others))
        return lax.scan(step, zeros, blocks)

    @property
    def _first_class(self) -> jax.Array:
        """The index of this device's first class, among those of all devices."""
        across = self.target.across
        return lax.axis_index(across) * self.classes if across else jnp.int32(0)

    def _cross_entropy(self, logits: jax.Array, rows: HeadRows) -> tuple[Outputs, jax.Array | None]:
        """Returns each row's outputs over all devices' classes, and dlogits if it is needed."""
        target = self.target
        if target.backend and not target.across and not self.is_on_auto_mesh:
            return self._in_one_launch(logits, rows)
        unpadded = jax.tree.map(lambda x: x[..., : self.classes], (logits, self.class_weights))
        spec, inputs = self.spec.block_loss(unpadded[0], rows, unpadded[1])
        if target.backend or target.across:
            outputs, saved = ClassLoss(spec).forward(target, inputs, True)
        else:
            outputs, saved = ClassLoss(spec).reference(inputs)
        return outputs, self._dlogits(logits, rows, saved) if self.wanted else None

    def _in_one_launch(self, logits: jax.Array, rows: HeadRows) -> tuple[Outputs, jax.Array | None]:
        """One kernel runs the forward and backward passes, and writes dlogits over the logits."""
        spec, inputs = self.spec.block_loss(logits, rows, self.class_weights)
        call = ClassLossCall(self.target, spec, inputs, in_place_classes=self.classes)
        results = {
            name: call.output(name, call.terms_shape) for name in ("terms", "maxima", "other_exps")
        }
        if self.wanted:
            results["dy"] = call.output_in_place("dlogits", call.given.predictions)
        cotangents = dict(cotangent=rows.cotangent, logsumexp_cotangent=rows.logsumexp_cotangent)
        flags = dict(
            y_gradient="dy" in results, has_logsumexp_cotangent=rows.logsumexp_cotangent is not None
        )
        call.launch_forward(
            flags, weights=call.given.weights, **results, **call.operands(cotangents)
        )
        found = call.run(results)
        outputs = LossOutputs(found["terms"], None, found["maxima"], jnp.log1p(found["other_exps"]))
        return outputs, found.get("dy")

    def _dlogits(self, logits: jax.Array, rows: HeadRows, saved: Statistics | None) -> jax.Array:
        """Given `saved`, the reference's gradient is elementwise, so XLA computes it in place."""
        spec, inputs = self.spec.block_loss(logits, rows, self.class_weights)
        weights = reference.position_weights(spec, inputs)
        inputs = inputs._replace(labels=rows.labels - self._first_class, weights=weights)
        all_classes = spec.all_classes or self.classes * lax.axis_size(self.target.across)
        spec = dataclasses.replace(spec, ignore_index=None, all_classes=all_classes)
        saved, _ = vary_together((saved, logits))

        def used_outputs(logits: jax.Array) -> tuple[jax.Array, jax.Array | None]:
            outputs = reference.resume(spec, inputs._replace(predictions=logits), saved)
            return outputs.value, None if rows.logsumexp_cotangent is None else outputs.logarithms

        (dlogits,) = jax.vjp(used_outputs, logits)[1]((rows.cotangent, rows.logsumexp_cotangent))
        is_class = lax.broadcasted_iota("int32", logits.shape, spec.channel_axis) < self.classes
        return jnp.where(is_class, dlogits, 0)

    def _gradients(self, rows: HeadRows, dlogits: jax.Array) -> Gradients:
        found, row_axes = {}, range(dlogits.ndim - 1)
        if "hidden" in self.wanted:
            found["hidden"] = self._matmul(dlogits, self.layer_weights, ([dlogits.ndim - 1], [1]))
        if "kernel" in self.wanted:
            # A row with no gradient may hold NaN, which a matmul would not cancel with its zeros.
            hidden = rows.hidden.astype(dlogits.dtype)
            hidden = jnp.where(self._has_gradient(rows)[..., None], hidden, 0)
            found["kernel"] = self._matmul(hidden, dlogits, (row_axes, row_axes))
        if "bias" in self.wanted:
            found["bias"] = dlogits.sum(row_axes, self.spec.loss.real)
        return found

    def _matmul(
        self, left: jax.Array, right: jax.Array, axes: tuple[Sequence[int], Sequence[int]]
    ) -> jax.Array:
        """Contracts the given axes of each operand. The result has the arithmetic's type."""
        real = self.spec.loss.real
        if self.target.is_on_plugin:
            # jax-mps ignores the result type that a matmul asks for, and float16 would overflow.
            left, right = left.astype(real), right.astype(real)
        return lax.dot_general(left, right, (axes, ((), ())), self.spec.precision, real)

    def _has_gradient(self, rows: HeadRows) -> jax.Array:
        is_used = (rows.weights != 0) & (rows.cotangent != 0)
        if self.spec.loss.ignore_index is not None:
            is_used &= rows.labels != self.spec.loss.ignore_index
        if rows.logsumexp_cotangent is None:
            return is_used
        return is_used | (rows.logsumexp_cotangent != 0)
