"""One pass over a head's blocks: XLA makes the logits, a kernel turns them into their gradient, and
XLA multiplies that by the kernel and the hidden states."""

import dataclasses
import math
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.pieces import Pieces
from ..._jax.sharding import vary_together
from ..._jax.target import Target, require_static
from ..._jax.workarounds import keep_whole
from ..._plan.geometry.head import spread_block_rows
from ..._plan.geometry.setting import ceil_div
from ..norm.channel_spec import required
from .head_matmuls import Classes, Matmuls
from .head_spec import Blocks, HeadInputs, HeadRows, HeadSpec
from .spec import LossOutputs, SoftmaxSaved

_Gradients = dict[str, jax.Array]
_Saved = SoftmaxSaved[jax.Array]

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


def _over_rows(
    matmuls: Matmuls, rows: HeadRows, most_rows: int, wanted: Set[str]
) -> tuple[tuple[LossOutputs[jax.Array], _Gradients], _Saved, _Gradients]:
    """Each position's results and what it saved, and the parameters' gradients."""
    target, positions = matmuls.target, rows.hidden.shape[:-1]
    pieces = Pieces(target, positions, tuple(map(target.piece_count, positions)))
    blocks = Blocks.of_at_most(
        max(1, most_rows // math.prod(pieces.counts)), pieces.piece_shape(positions)
    )

    def step(sums: _Gradients, rows: HeadRows) -> tuple[_Gradients, object]:
        logits = matmuls.logits(rows)
        outputs, saved = matmuls.measure(logits, rows)
        dlogits = matmuls.by_logits(logits, rows, saved) if wanted else None
        sums, own = matmuls.accumulate(sums, rows, dlogits, wanted)
        if "kernel" in sums:
            sums["kernel"] = keep_whole(sums["kernel"], [0])
        return sums, ((outputs, own), saved)

    cut, join = blocks.cut, blocks.join
    for _ in positions:
        cut, join = jax.vmap(cut, 0, 1), jax.vmap(join, 1, 0)
    rows = cut(jax.tree.map(pieces.cut, rows))
    sums, found = lax.scan(step, *matmuls.start(rows, wanted))
    per_position, saved = jax.tree.map(pieces.join, join(found))
    return per_position, saved, sums


def _over_classes(
    matmuls: Matmuls, rows: HeadRows, saved: _Saved, most_logits: int, wanted: Set[str]
) -> _Gradients:
    total = matmuls.classes.kernel.shape[-1]
    count = matmuls.target.piece_count(total)
    each = total // count
    steps = min(each, ceil_div(rows.labels.size * total, most_logits))
    size = ceil_div(each, steps)
    classes = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], count, each), matmuls.classes)

    def step(index: jax.Array, sums: _Gradients) -> _Gradients:
        # The last block overlaps the one before, and writes the same numbers there.
        start = jnp.minimum(index * size, each - size)

        def block(x: jax.Array) -> jax.Array:
            return lax.collapse(lax.dynamic_slice_in_dim(x, start, size, -1), x.ndim - 2)

        part = dataclasses.replace(matmuls, classes=jax.tree.map(block, classes))
        found = part.by_parameters(rows, part.by_logits(part.logits(rows), rows, saved), wanted)
        return {
            name: lax.dynamic_update_slice_in_dim(
                x, found[name].reshape(*x.shape[:-1], size), start, -1
            )
            for name, x in sums.items()
        }

    zeros = {name: jnp.zeros_like(getattr(classes, name), matmuls.real) for name in sorted(wanted)}
    sums = lax.fori_loop(0, steps, step, vary_together((zeros, rows, classes))[0])
    return {name: lax.collapse(x, x.ndim - 2) for name, x in sums.items()}


def sweep_spread(
    matmuls: Matmuls, rows: HeadRows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    target, classes = matmuls.target, matmuls.classes
    # A kernel that is sharded along its other axis, as in FSDP, is gathered once, before the loops.
    classes = classes._replace(kernel=keep_whole(classes.kernel, [0]))
    matmuls = dataclasses.replace(matmuls, classes=classes)
    positions = rows.hidden.shape[:-1]
    rows = _evened(rows._replace(hidden=keep_whole(rows.hidden, [-1])), target.devices)

    most = target.devices * spread_block_rows(
        matmuls.block_rows, rows.labels.size // target.devices
    )
    of_classes = wanted - {"hidden"} if target.is_on_cpu else frozenset()
    per_position, saved, sums = _over_rows(matmuls, rows, most, wanted - of_classes)
    outputs, gradients = jax.tree.map(lambda x: x[*map(slice, positions)], per_position)
    if of_classes:
        sums = _over_classes(matmuls, rows, saved, most * classes.kernel.shape[-1], of_classes)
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
    is_spread = target.devices > 1 and all(isinstance(n, int) for n in inputs.positions)
    outputs, gradients = (sweep_spread if is_spread else _sweep_whole)(matmuls, rows, wanted)
    for name in sorted(wanted - {"hidden"}):
        own = gradients[name][..., : matmuls.unpadded_classes]
        gradients[name] = own.reshape(getattr(inputs, name).shape)
    if unit is not None:
        gradients = {name: gradient / unit for name, gradient in gradients.items()}
    if "hidden" in wanted:
        gradients["hidden"] = target.total(gradients["hidden"])
    return outputs, gradients
