"""One pass over a head's blocks: XLA makes the logits, a kernel turns them into their gradient, and
XLA multiplies that by the kernel and the hidden states."""

from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.target import Target, require_static
from ..loss.spec import LossOutputs
from ..norm.spec import required
from .blocks import Blocks, Rows
from .products import Classes, Products
from .spec import HeadInputs, HeadSpec
from .spread import sweep_spread

_Gradients = dict[str, jax.Array]

# The largest cotangent that a float16 gradient is made for, whatever the real ones are.
_FLOAT16_COTANGENT = 2.0**9


def _float16_unit(rows: Rows, classes: Classes) -> jax.Array:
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
    products: Products, rows: Rows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    def step(
        sums: _Gradients, rows: Rows
    ) -> tuple[_Gradients, tuple[LossOutputs[jax.Array], _Gradients]]:
        outputs, dlogits = products.differentiate(products.logits(rows), rows)
        sums, own = products.accumulate(sums, rows, dlogits, wanted)
        return sums, (outputs, own)

    blocks = Blocks.of_at_most(products.block_rows, rows.hidden.shape[:-1])
    sums, per_row = lax.scan(step, *products.start(blocks.cut(rows), wanted))
    outputs, gradients = blocks.join(per_row)
    return outputs, gradients | sums


def sweep(
    target: Target, spec: HeadSpec, inputs: HeadInputs, rows: Rows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    """Each position's results, and the wanted gradients in the arithmetic's type.

    For those, the rows have cotangents.
    """
    require_static(inputs.kernel)
    products, unit = Products.of(target, spec, inputs), None
    if wanted and inputs.logits_dtype == jnp.float16:
        unit = _float16_unit(rows, products.classes)
        rows = Rows(*rows[:3], *jax.tree.map(lambda cotangent: cotangent * unit, rows[3:]))
    is_spread = target.devices > 1 and all(isinstance(n, int) for n in inputs.positions)
    outputs, gradients = (sweep_spread if is_spread else _sweep_whole)(products, rows, wanted)
    for name in sorted(wanted - {"hidden"}):
        own = gradients[name][..., : products.unpadded_classes]
        gradients[name] = own.reshape(getattr(inputs, name).shape)
    if unit is not None:
        gradients = {name: gradient / unit for name, gradient in gradients.items()}
    if "hidden" in wanted:
        gradients["hidden"] = target.total(gradients["hidden"])
    return outputs, gradients
