"""Loops over blocks of a head's rows, so that only one block's logits exist at a time."""

import dataclasses
import math
from collections.abc import Sequence, Set

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.arrays import present, required
from ..._jax.operation import Target, require_static
from ..._jax.pieces import Pieces
from ..._jax.pointwise import times
from ..._jax.sharding import vary_together
from ..._jax.workarounds import keep_whole
from ..._plan.device import is_static
from . import reference
from .api import ClassLoss
from .launches import ClassLossCall
from .spec import (
    ROW_ALIGNMENT,
    Blocks,
    HeadInputs,
    HeadRows,
    HeadSpec,
    LossOutputs,
    Outputs,
    Statistics,
)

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

        dtype, class_weights = spec.matmul.logits_dtype, inputs.class_weights
        if class_weights is None and padding and spec.loss.smoothing:
            class_weights = jnp.ones(classes, bool)  # so that smoothing gives the padding no label
        self.class_weights = None if class_weights is None else padded(class_weights)
        self.bias = None if inputs.bias is None else padded(inputs.bias.astype(dtype))
        weights = inputs.kernel.astype(inputs.operand_dtype).reshape(-1, classes)
        self.class_axis = 0 if spec.matmul.is_tied else 1  # of the weights and their gradient
        weights = jnp.moveaxis(jnp.pad(weights, ((0, 0), (0, padding))), 1, self.class_axis)
        self.layer_weights = self._gathered(weights)
        self.weights_for_gradient = self.layer_weights.astype(spec.matmul.gradient_dtype)

    def _gathered(self, weights: jax.Array) -> jax.Array:
        """Undoes any sharding along the hidden axis, as in FSDP, so that no step has to."""
        return keep_whole(weights, [1 - self.class_axis]) if self.is_on_auto_mesh else weights

    def scan(self, blocks: HeadRows) -> tuple[Gradients, tuple[Outputs, Gradients]]:
        """Returns the parameters' gradients, and each block's outputs and gradient of `hidden`."""

        def step(sums: Gradients, rows: HeadRows) -> tuple[Gradients, tuple[Outputs, Gradients]]:
            outputs, dlogits = self._cross_entropy(self._logits(rows.hidden), rows)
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
        sums, per_block = lax.scan(step, zeros, blocks)
        if "kernel" in sums:
            sums["kernel"] = jnp.moveaxis(sums["kernel"], self.class_axis, 1)
        return sums, per_block

    def _logits(self, hidden: jax.Array) -> jax.Array:
        weights, matmul = self.layer_weights, self.spec.matmul
        axes = [hidden.ndim - 1], [1 - self.class_axis]
        logits = self._matmul(hidden.astype(weights.dtype), weights, axes, matmul.logits_dtype)
        if matmul.scale != 1:
            logits *= matmul.scale
        if self.bias is not None:
            logits += jnp.expand_dims(self.bias, range(logits.ndim - 1))
        return logits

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
        if rows.square_cotangent is not None:
            logsumexp = required(outputs.maxima) + required(outputs.logarithms)
            through_square = times(rows.square_cotangent, 2 * logsumexp)
            cotangent = required(rows.logsumexp_cotangent) + through_square
            rows = rows._replace(logsumexp_cotangent=cotangent)
        return outputs, self._dlogits(logits, rows, saved) if self.wanted else None

    def _in_one_launch(self, logits: jax.Array, rows: HeadRows) -> tuple[Outputs, jax.Array | None]:
        """One kernel runs the forward and backward passes, and writes dlogits over the logits."""
        spec, inputs = self.spec.block_loss(logits, rows, self.class_weights)
        call = ClassLossCall(self.target, spec, inputs, in_place_classes=self.classes)
        results = {
            name: call.output(name, call.terms_shape) for name in ("terms", "maxima", "other_exps")
        }
        results |= call.top_outputs()
        if self.wanted:
            results["dy"] = call.output_in_place("dlogits", call.given.predictions)
        cotangents = call.operands(dict(zip(rows._fields[3:], rows[3:], strict=True)))
        flags = dict(
            y_gradient="dy" in results,
            has_logsumexp_cotangent="logsumexp_cotangent" in cotangents,
            has_square_cotangent="square_cotangent" in cotangents,
        )
        call.launch_forward(flags, weights=call.given.weights, **results, **cotangents)
        found = call.run(results)
        outputs = LossOutputs(found["terms"], None, found["maxima"], jnp.log1p(found["other_exps"]))
        outputs = outputs._replace(tops=found.get("tops"), top_logits=found.get("top_logits"))
        return outputs, found.get("dy")

    def _dlogits(self, logits: jax.Array, rows: HeadRows, saved: Statistics | None) -> jax.Array:
        """Given `saved`, the reference's gradient is elementwise, so XLA computes it in place."""
        spec, inputs = self.spec.block_loss(logits, rows, self.class_weights)
        weights = reference.position_weights(spec, inputs)
        inputs = inputs._replace(labels=rows.labels - self._first_class, weights=weights)
        all_classes = spec.all_classes or self.classes * lax.axis_size(self.target.across)
        spec = dataclasses.replace(
            spec, ignore_index=None, all_classes=all_classes, returns_argmax=False
        )
        saved, _ = vary_together((saved, logits))

        def used_outputs(logits: jax.Array) -> tuple[jax.Array, jax.Array | None]:
            outputs = reference.resume(spec, inputs._replace(predictions=logits), saved)
            return outputs.value, None if rows.logsumexp_cotangent is None else outputs.logarithms

        (dlogits,) = jax.vjp(used_outputs, logits)[1]((rows.cotangent, rows.logsumexp_cotangent))
        is_class = lax.broadcasted_iota("int32", logits.shape, spec.channel_axis) < self.classes
        return jnp.where(is_class, dlogits, 0)

    def _gradients(self, rows: HeadRows, dlogits: jax.Array) -> Gradients:
        found, row_axes = {}, range(dlogits.ndim - 1)
        weights, real = self.weights_for_gradient, self.spec.loss.real
        narrow = dlogits.astype(weights.dtype)
        if "hidden" in self.wanted:
            axes = [dlogits.ndim - 1], [self.class_axis]
            found["hidden"] = self._matmul(narrow, weights, axes, real)
        if "kernel" in self.wanted:
            # A row with no gradient may hold NaN, which a matmul would not cancel with its zeros.
            hidden = rows.hidden.astype(weights.dtype)
            hidden = jnp.where(self._has_gradient(rows)[..., None], hidden, 0)
            left, right = (hidden, narrow) if self.class_axis else (narrow, hidden)
            found["kernel"] = self._matmul(left, right, (row_axes, row_axes), real)
        if "bias" in self.wanted:
            found["bias"] = dlogits.sum(row_axes, real)
        return found

    def _matmul(
        self,
        left: jax.Array,
        right: jax.Array,
        axes: tuple[Sequence[int], Sequence[int]],
        dtype: np.dtype,
    ) -> jax.Array:
        """Contracts the given axes of each operand, and gives a result of that type."""
        if self.target.is_on_plugin:
            # jax-mps ignores the result type that a matmul asks for, and float16 would overflow.
            left, right = left.astype(dtype), right.astype(dtype)
        return lax.dot_general(left, right, (axes, ((), ())), self.spec.matmul.precision, dtype)

    def _has_gradient(self, rows: HeadRows) -> jax.Array:
        is_used = (rows.weights != 0) & (rows.cotangent != 0)
        if self.spec.loss.ignore_index is not None:
            is_used &= rows.labels != self.spec.loss.ignore_index
        for cotangent in jax.tree.leaves((rows.logsumexp_cotangent, rows.square_cotangent)):
            is_used |= cotangent != 0
        return is_used


# Each block reads and writes the whole gradient of the layer's weights. With this many rows in a
# block, that takes little time compared with its matmuls.
_ROWS_ON_CPU = 512
_ROWS_ON_ACCELERATOR = 4096
# The limit on one block's logits: 1.25 GiB.
_MOST_BYTES = 5 << 28
# On an Auto mesh XLA holds a copy or two of each block, so a device needs several to save memory.
_FEWEST_SHARDED_BLOCKS = 4
# An axis is padded to a multiple of the device count only if it grows by at most this fraction.
_MOST_PADDING = 1 / 16
# With float16 logits, the cotangents are scaled so that the largest is just below this.
_FLOAT16_COTANGENT = 2.0**9
# The log-sum-exp is not known before the loop. Up to 128 times this, dlogits still fits float16.
_LARGE_LOGSUMEXP = 2.0**8


def _block_rows(matmuls: Matmuls) -> int:
    """The most rows in a block of one item on one device, however many rows there are in all."""
    classes, target = matmuls.layer_weights.shape[matmuls.class_axis], matmuls.target
    fitting = _MOST_BYTES // (classes * matmuls.spec.matmul.logits_dtype.itemsize)
    rows = min(_ROWS_ON_CPU if target.is_on_cpu else _ROWS_ON_ACCELERATOR, fitting)
    return max(1, rows // target.items_per_device // ROW_ALIGNMENT) * ROW_ALIGNMENT


def _padded_for_devices(rows: HeadRows, devices: int) -> HeadRows:
    """Adds rows of weight 0 to an axis that the devices nearly divide, as in `hidden[:, :-1]`."""
    positions = rows.hidden.shape[:-1]
    padding = [(0, -n % devices if -n % devices <= n * _MOST_PADDING else 0) for n in positions]

    def pad(array: jax.Array) -> jax.Array:
        rest = array.shape[len(positions) :]
        whole = jnp.broadcast_to(array, positions + rest)
        return jnp.pad(whole, padding + [(0, 0)] * len(rest)) if positions else whole

    return jax.tree.map(pad, rows)


def _scan_on_auto_mesh(
    matmuls: Matmuls, rows: HeadRows
) -> tuple[Gradients, tuple[Outputs, Gradients]]:
    """The loop for an Auto mesh, on which the rows, the classes or both may be sharded in any way.

    Each block takes some rows from every piece of the positions, so that no row changes device.
    The parameters' gradients must be summed over the devices. For accelerators XLA moves that sum
    out of the loop, and for CPUs it sums in every step.
    """
    target, unpadded = matmuls.target, rows.hidden.shape[:-1]
    rows = _padded_for_devices(rows._replace(hidden=keep_whole(rows.hidden, [-1])), target.devices)
    positions = rows.hidden.shape[:-1]
    pieces = Pieces(target, positions, tuple(map(target.piece_count, positions)))
    on_device = min(
        _block_rows(matmuls), rows.labels.size // target.devices // _FEWEST_SHARDED_BLOCKS
    )
    in_piece = max(1, max(1, on_device) * target.devices // math.prod(pieces.counts))
    blocks = Blocks.of_at_most(in_piece, pieces.piece_shape(positions))
    cut, join = blocks.cut, blocks.join
    for _ in positions:
        cut, join = jax.vmap(cut, 0, 1), jax.vmap(join, 1, 0)
    sums, per_row = matmuls.scan(cut(jax.tree.map(pieces.cut, rows)))
    return sums, jax.tree.map(lambda x: pieces.join(x)[*map(slice, unpadded)], join(per_row))


def _float16_scale(rows: HeadRows, class_weights: jax.Array | None) -> jax.Array:
    """A power of two that brings dlogits into float16's narrow range, as loss scaling does."""

    def largest(values: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max()

    size = largest(rows.weights * required(rows.cotangent))
    if class_weights is not None:
        size *= jnp.maximum(largest(class_weights.astype(size.dtype)), 1)
    if rows.logsumexp_cotangent is not None:
        size = jnp.maximum(size, largest(rows.logsumexp_cotangent))
    if rows.square_cotangent is not None:
        size = jnp.maximum(size, 2 * _LARGE_LOGSUMEXP * largest(rows.square_cotangent))
    return jnp.ldexp(jnp.full_like(size, _FLOAT16_COTANGENT), -jnp.frexp(size)[1].clip(-100, 100))


def run_blocks(
    target: Target, spec: HeadSpec, inputs: HeadInputs, rows: HeadRows, wanted: Set[str]
) -> tuple[Outputs, Gradients]:
    """Returns each position's outputs, and the wanted gradients in the arithmetic's type.

    The rows must have a cotangent if any gradient is wanted.
    """
    require_static(inputs.kernel)
    matmuls, scale = Matmuls(target, spec, inputs, wanted), None
    if wanted and spec.matmul.gradient_dtype == jnp.float16:
        scale = _float16_scale(rows, matmuls.class_weights)
        rows = HeadRows(*rows[:3], *jax.tree.map(lambda cotangent: cotangent * scale, rows[3:]))
    if matmuls.is_on_auto_mesh:
        sums, (outputs, gradients) = _scan_on_auto_mesh(matmuls, rows)
    else:
        blocks = Blocks.of_at_most(_block_rows(matmuls), inputs.positions)
        sums, per_row = matmuls.scan(blocks.cut(rows))
        outputs, gradients = blocks.join(per_row)
    for name, padded in sums.items():
        gradients[name] = padded[..., : matmuls.classes].reshape(getattr(inputs, name).shape)
    if scale is not None:
        gradients = {name: gradient / scale for name, gradient in gradients.items()}
    if spec.matmul.scale != 1:
        gradients = {n: x if n == "bias" else x * spec.matmul.scale for n, x in gradients.items()}
    if "hidden" in wanted:
        gradients["hidden"] = target.total(gradients["hidden"])
    return outputs, gradients
