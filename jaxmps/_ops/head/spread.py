"""A head on an automatic mesh, where its rows, its classes or both may be split in any way.

Each block takes some rows from every piece of the positions, so that no block cuts across devices.
For accelerators, XLA moves the sum of the parameters' gradients over the devices out of that loop.
For CPUs it would make that sum in every step. So there a second loop takes the classes in blocks,
and each block finishes its part of those gradients. That costs one more product.
"""

import dataclasses
import math
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.pieces import Pieces
from ..._jax.sharding import vary_together
from ..._jax.shardy import keep_whole
from ..._plan.geometry.head import spread_block_rows
from ..._plan.geometry.setting import ceil_div
from ..loss.spec import LossOutputs, SoftmaxSaved
from .blocks import Blocks, Rows
from .products import Products

_Gradients = dict[str, jax.Array]
_Saved = SoftmaxSaved[jax.Array]

_MOST_PADDING = 1 / 16


def _evened(rows: Rows, devices: int) -> Rows:
    """Adds rows of no weight where an axis nearly divides, as that of `hidden[:, :-1]` does."""
    positions = rows.hidden.shape[:-1]
    padding = [(0, -n % devices if -n % devices <= n * _MOST_PADDING else 0) for n in positions]

    def fill(array: jax.Array) -> jax.Array:
        rest = array.shape[len(positions) :]
        whole = jnp.broadcast_to(array, positions + rest)
        return jnp.pad(whole, padding + [(0, 0)] * len(rest)) if positions else whole

    return jax.tree.map(fill, rows)


def _over_rows(
    products: Products, rows: Rows, most_rows: int, wanted: Set[str]
) -> tuple[tuple[LossOutputs[jax.Array], _Gradients], _Saved, _Gradients]:
    """Each position's results and what it saved, and the parameters' gradients."""
    target, positions = products.target, rows.hidden.shape[:-1]
    pieces = Pieces(target, positions, tuple(map(target.piece_count, positions)))
    blocks = Blocks.of_at_most(
        max(1, most_rows // math.prod(pieces.counts)), pieces.piece_shape(positions)
    )

    def step(sums: _Gradients, rows: Rows) -> tuple[_Gradients, object]:
        logits = products.logits(rows)
        outputs, saved = products.measure(logits, rows)
        dlogits = products.by_logits(logits, rows, saved) if wanted else None
        sums, own = products.accumulate(sums, rows, dlogits, wanted)
        if "kernel" in sums:
            sums["kernel"] = keep_whole(sums["kernel"], [0])
        return sums, ((outputs, own), saved)

    cut, join = blocks.cut, blocks.join
    for _ in positions:
        cut, join = jax.vmap(cut, 0, 1), jax.vmap(join, 1, 0)
    rows = cut(jax.tree.map(pieces.cut, rows))
    sums, found = lax.scan(step, *products.start(rows, wanted))
    per_position, saved = jax.tree.map(pieces.join, join(found))
    return per_position, saved, sums


def _over_classes(
    products: Products, rows: Rows, saved: _Saved, most_logits: int, wanted: Set[str]
) -> _Gradients:
    total = products.classes.kernel.shape[-1]
    count = products.target.piece_count(total)
    each = total // count
    steps = min(each, ceil_div(rows.labels.size * total, most_logits))
    size = ceil_div(each, steps)
    classes = jax.tree.map(lambda x: x.reshape(*x.shape[:-1], count, each), products.classes)

    def step(index: jax.Array, sums: _Gradients) -> _Gradients:
        # The last block overlaps the one before, and writes the same numbers there.
        start = jnp.minimum(index * size, each - size)

        def block(x: jax.Array) -> jax.Array:
            return lax.collapse(lax.dynamic_slice_in_dim(x, start, size, -1), x.ndim - 2)

        part = dataclasses.replace(products, classes=jax.tree.map(block, classes))
        found = part.by_parameters(rows, part.by_logits(part.logits(rows), rows, saved), wanted)
        return {
            name: lax.dynamic_update_slice_in_dim(
                x, found[name].reshape(*x.shape[:-1], size), start, -1
            )
            for name, x in sums.items()
        }

    zeros = {name: jnp.zeros_like(getattr(classes, name), products.real) for name in sorted(wanted)}
    sums = lax.fori_loop(0, steps, step, vary_together((zeros, rows, classes))[0])
    return {name: lax.collapse(x, x.ndim - 2) for name, x in sums.items()}


def sweep_spread(
    products: Products, rows: Rows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    target, classes = products.target, products.classes
    # A kernel that is sharded along its other axis, as in FSDP, is gathered once, before the loops.
    classes = classes._replace(kernel=keep_whole(classes.kernel, [0]))
    products = dataclasses.replace(products, classes=classes)
    positions = rows.hidden.shape[:-1]
    rows = _evened(rows._replace(hidden=keep_whole(rows.hidden, [-1])), target.devices)

    most = target.devices * spread_block_rows(
        products.block_rows, rows.labels.size // target.devices
    )
    of_classes = wanted - {"hidden"} if target.is_on_cpu else frozenset()
    per_position, saved, sums = _over_rows(products, rows, most, wanted - of_classes)
    outputs, gradients = jax.tree.map(lambda x: x[*map(slice, positions)], per_position)
    if of_classes:
        sums = _over_classes(products, rows, saved, most * classes.kernel.shape[-1], of_classes)
    return outputs, gradients | sums
