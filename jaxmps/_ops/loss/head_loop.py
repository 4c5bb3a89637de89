"""Loops over blocks of a head's rows, so that only one block's logits exist at a time."""

import math
from collections.abc import Set

import jax
import jax.numpy as jnp

from ..._jax.arrays import required
from ..._jax.operation import Target, require_static
from ..._jax.pieces import Pieces
from ..._jax.workarounds import keep_whole
from .head_matmuls import Gradients, Matmuls
from .head_spec import ROW_ALIGNMENT, Blocks, HeadInputs, HeadRows, HeadSpec
from .spec import Outputs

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


def _block_rows(matmuls: Matmuls) -> int:
    """The most rows in a block of one item on one device, however many rows there are in all."""
    weights, target = matmuls.layer_weights, matmuls.target
    fitting = _MOST_BYTES // (weights.shape[1] * weights.dtype.itemsize)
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
    return jnp.ldexp(jnp.full_like(size, _FLOAT16_COTANGENT), -jnp.frexp(size)[1].clip(-100, 100))


def run_blocks(
    target: Target, spec: HeadSpec, inputs: HeadInputs, rows: HeadRows, wanted: Set[str]
) -> tuple[Outputs, Gradients]:
    """Returns each position's outputs, and the wanted gradients in the arithmetic's type.

    The rows must have a cotangent if any gradient is wanted.
    """
    require_static(inputs.kernel)
    matmuls, scale = Matmuls(target, spec, inputs, wanted), None
    if wanted and inputs.logits_dtype == jnp.float16:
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
    if "hidden" in wanted:
        gradients["hidden"] = target.total(gradients["hidden"])
    return outputs, gradients
