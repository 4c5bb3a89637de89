"""The loop over a head's blocks of rows.

For each block, XLA makes the logits, a kernel turns them into their gradient, and XLA multiplies
that by the weights and by the hidden states.
"""

import dataclasses
import math
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.arrays import is_static, required
from ..._jax.operation import Target, require_static
from ..._jax.pieces import Pieces
from ..._jax.workarounds import keep_whole
from .head_matmuls import Classes, Matmuls
from .head_spec import Blocks, HeadInputs, HeadRows, HeadSpec, sharded_block_rows
from .spec import LossOutputs

_Gradients = dict[str, jax.Array]

_MOST_PADDING = 1 / 16


def _evened(rows: HeadRows, devices: int) -> HeadRows:
    """Adds rows of no weight where an axis nearly divides, as that of `hidden[:, :-1]` does."""
    positions = rows.hidden.shape[:-1]
    padding = [(0, -n % devices if -n % devices <= n * _MOST_PADDING else 0) for n in positions]

    def fill(array: jax.Array) -> jax.Array:
        rest = array.shape[len(positions) :]
        whole = jnp.broadcast_to(array, positions + rest)
        return jnp.pad(whole, padding + [(0, 0)] * len(rest)) if positions else whole

    return jax.tree.map(fill, rows)


def _sweep_sharded(
    matmuls: Matmuls, rows: HeadRows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    """For an Auto mesh, on which the rows, the classes or both may be split in any way.

    Each block takes some rows from every piece of the positions, so that no block cuts across
    devices. The parameters' gradients must be summed over the devices. For accelerators XLA moves
    that sum out of the loop, and for CPUs it makes it in every step.
    """
    target, classes, given = matmuls.target, matmuls.classes, rows.hidden.shape[:-1]
    # Weights that are sharded along their other axis, as in FSDP, are gathered before the loop.
    classes = classes._replace(kernel=keep_whole(classes.kernel, [0]))
    matmuls = dataclasses.replace(matmuls, classes=classes)
    rows = _evened(rows._replace(hidden=keep_whole(rows.hidden, [-1])), target.devices)

    positions = rows.hidden.shape[:-1]
    pieces = Pieces(target, positions, tuple(map(target.piece_count, positions)))
    on_device = sharded_block_rows(matmuls.block_rows, rows.labels.size // target.devices)
    most_rows = max(1, on_device * target.devices // math.prod(pieces.counts))
    blocks = Blocks.of_at_most(most_rows, pieces.piece_shape(positions))

    def step(
        sums: _Gradients, rows: HeadRows
    ) -> tuple[_Gradients, tuple[LossOutputs[jax.Array], _Gradients]]:
        logits = matmuls.logits(rows)
        outputs, saved = matmuls.measure(logits, rows)
        dlogits = matmuls.by_logits(logits, rows, saved) if wanted else None
        sums, own = matmuls.accumulate(sums, rows, dlogits, wanted)
        if "kernel" in sums:
            sums["kernel"] = keep_whole(sums["kernel"], [0])
        return sums, (outputs, own)

    cut, join = blocks.cut, blocks.join
    for _ in positions:
        cut, join = jax.vmap(cut, 0, 1), jax.vmap(join, 1, 0)
    sums, found = lax.scan(step, *matmuls.start(cut(jax.tree.map(pieces.cut, rows)), wanted))
    outputs, gradients = jax.tree.map(lambda x: pieces.join(x)[*map(slice, given)], join(found))
    return outputs, gradients | sums


# The largest cotangent that a float16 gradient is made for, whatever the real ones are.
_FLOAT16_COTANGENT = 2.0**9


def _float16_unit(rows: HeadRows, classes: Classes) -> jax.Array:
    """A power of two that brings the logits' gradient into float16's narrow range."""

    def largest(values: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max()

    size = largest(rows.weights * required(rows.cotangent))
    if classes.weights is not None:
        size *= jnp.maximum(largest(classes.weights.astype(size.dtype)), 1)
    if rows.logsumexp_cotangent is not None:
        size = jnp.maximum(size, largest(rows.logsumexp_cotangent))
    return jnp.ldexp(jnp.full_like(size, _FLOAT16_COTANGENT), -jnp.frexp(size)[1].clip(-100, 100))


def _sweep_whole(
    matmuls: Matmuls, rows: HeadRows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    def step(
        sums: _Gradients, rows: HeadRows
    ) -> tuple[_Gradients, tuple[LossOutputs[jax.Array], _Gradients]]:
        outputs, dlogits = matmuls.differentiate(matmuls.logits(rows), rows)
        sums, own = matmuls.accumulate(sums, rows, dlogits, wanted)
        return sums, (outputs, own)

    blocks = Blocks.of_at_most(matmuls.block_rows, rows.hidden.shape[:-1])
    sums, per_row = lax.scan(step, *matmuls.start(blocks.cut(rows), wanted))
    outputs, gradients = blocks.join(per_row)
    return outputs, gradients | sums


def sweep(
    target: Target, spec: HeadSpec, inputs: HeadInputs, rows: HeadRows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    """Each position's results, and the wanted gradients in the arithmetic's type.

    For those, the rows have cotangents.
    """
    require_static(inputs.kernel)
    matmuls, unit = Matmuls.of(target, spec, inputs), None
    if wanted and inputs.logits_dtype == jnp.float16:
        unit = _float16_unit(rows, matmuls.classes)
        rows = HeadRows(*rows[:3], *jax.tree.map(lambda cotangent: cotangent * unit, rows[3:]))
    is_sharded = target.devices > 1 and is_static(inputs.positions)
    outputs, gradients = (_sweep_sharded if is_sharded else _sweep_whole)(matmuls, rows, wanted)
    for name in sorted(wanted - {"hidden"}):
        own = gradients[name][..., : matmuls.unpadded_classes]
        gradients[name] = own.reshape(getattr(inputs, name).shape)
    if unit is not None:
        gradients = {name: gradient / unit for name, gradient in gradients.items()}
    if "hidden" in wanted:
        gradients["hidden"] = target.total(gradients["hidden"])
    return outputs, gradients
