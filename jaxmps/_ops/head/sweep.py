"""One pass over a head's blocks: XLA makes the logits, a kernel turns them into their gradient, and
XLA multiplies that by the kernel and the hidden states."""

import functools
from collections.abc import Set

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.sharding import vary_together
from ..._jax.target import Target, require_static
from ..loss.spec import LossOutputs
from ..norm.spec import required
from .blocks import Blocks, Rows
from .products import Classes, Products
from .spec import HeadInputs, HeadSpec
from .spread import sweep_twice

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


def _step(
    products: Products, wanted: Set[str], sums: _Gradients, rows: Rows
) -> tuple[_Gradients, tuple[LossOutputs[jax.Array], _Gradients]]:
    outputs, dlogits = products.differentiate(products.logits(rows), rows)
    if dlogits is None:
        return sums, (outputs, {})
    own = dict(hidden=products.by_hidden(dlogits)) if "hidden" in wanted else {}
    return jax.tree.map(jnp.add, sums, products.by_parameters(rows, dlogits, wanted)), (
        outputs,
        own,
    )


def _sweep_once(
    products: Products, rows: Rows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    positions, classes = rows.hidden.shape[:-1], products.classes
    blocks = Blocks.of_at_most(products.block_rows, positions)
    names = sorted(wanted - {"hidden"})
    zeros = {name: jnp.zeros_like(getattr(classes, name), products.real) for name in names}
    zeros, _, rows = vary_together((zeros, classes, blocks.cut(rows)))
    sums, per_row = lax.scan(functools.partial(_step, products, wanted), zeros, rows)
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
    outputs, gradients = (sweep_twice if is_spread else _sweep_once)(products, rows, wanted)
    for name in wanted - {"hidden"}:
        own = gradients[name][..., : products.real_classes]
        gradients[name] = own.reshape(getattr(inputs, name).shape)
    if unit is not None:
        gradients = {name: gradient / unit for name, gradient in gradients.items()}
    if "hidden" in wanted:
        gradients["hidden"] = target.total(gradients["hidden"])
    return outputs, gradients
