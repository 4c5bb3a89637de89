"""One pass over a head's blocks: XLA makes the logits, a kernel turns them into their gradient, and
XLA multiplies that by the kernel and the hidden states."""

import dataclasses
from collections.abc import Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.sharding import vary_together
from ..._jax.target import Target
from ..._plan.geometry.head import aligned_classes, block_rows
from ..loss.spec import LossOutputs
from ..norm.spec import required
from . import reference
from .blocks import Blocks, Rows
from .launches import differentiate_in_place
from .spec import HeadInputs, HeadSpec

_Gradients = dict[str, jax.Array]

# The largest cotangent that a float16 gradient is made for, whatever the real ones are.
_FLOAT16_COTANGENT = 2.0**9


class _Classes(NamedTuple):
    """What a head has for each class, with any filling."""

    kernel: jax.Array
    bias: jax.Array | None
    weights: jax.Array | None


def _classes_of(target: Target, spec: HeadSpec, inputs: HeadInputs) -> _Classes:
    classes, dtype = inputs.kernel.shape[-1], inputs.logits_dtype
    filling = aligned_classes(target.backend.device, classes) - classes if target.backend else 0
    weights = inputs.class_weights
    if weights is None and filling and spec.loss.smoothing:
        weights = jnp.ones(classes, bool)  # so that none is spread to the filling

    def filled(vector: jax.Array) -> jax.Array:
        return jnp.pad(vector.reshape(classes), (0, filling))

    return _Classes(
        jnp.pad(inputs.kernel.astype(dtype).reshape(-1, classes), ((0, 0), (0, filling))),
        None if inputs.bias is None else filled(inputs.bias.astype(dtype)),
        None if weights is None else filled(weights),
    )


def _float16_unit(rows: Rows, classes: _Classes) -> jax.Array:
    """A power of two that brings the logits' gradient into float16's narrow range."""

    def largest(values: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(values), jnp.abs(values), 0).max()

    size = largest(rows.weights * required(rows.cotangent))
    if classes.weights is not None:
        size *= jnp.maximum(largest(classes.weights.astype(size.dtype)), 1)
    if rows.logsumexp_cotangent is not None:
        size = jnp.maximum(size, largest(rows.logsumexp_cotangent))
    return jnp.ldexp(jnp.full_like(size, _FLOAT16_COTANGENT), -jnp.frexp(size)[1].clip(-100, 100))


@dataclasses.dataclass(frozen=True, eq=False)
class _Step:
    target: Target
    spec: HeadSpec
    classes: _Classes
    real_classes: int
    wanted: Set[str]

    def _differentiate(
        self, logits: jax.Array, rows: Rows
    ) -> tuple[LossOutputs[jax.Array], jax.Array | None]:
        if self.target.backend:
            return differentiate_in_place(
                self.target,
                self.spec.of_block,
                logits,
                rows,
                self.classes.weights,
                self.real_classes,
            )

        def varied(logits: jax.Array) -> tuple[object, LossOutputs[jax.Array]]:
            found = reference.block_loss(self.spec, logits, rows, self.classes.weights)
            has_both = rows.logsumexp_cotangent is not None
            return (found.value, found.logarithms if has_both else None), found

        if rows.cotangent is None:
            return varied(logits)[1], None
        _, pullback, outputs = jax.vjp(varied, logits, has_aux=True)
        return outputs, pullback((rows.cotangent, rows.logsumexp_cotangent))[0]

    def _product(self, left: jax.Array, right: jax.Array, axes: tuple[int, int]) -> jax.Array:
        """Summed over one axis of each, in the arithmetic's type."""
        dimensions = (axes[:1], axes[1:]), ((), ())
        return lax.dot_general(left, right, dimensions, self.spec.precision, self.spec.loss.real)

    def __call__(
        self, sums: _Gradients, rows: Rows
    ) -> tuple[_Gradients, tuple[LossOutputs[jax.Array], _Gradients]]:
        kernel, bias, _ = self.classes
        hidden = rows.hidden.astype(kernel.dtype)
        logits = jnp.dot(hidden, kernel, precision=self.spec.precision)
        outputs, dlogits = self._differentiate(
            logits if bias is None else logits + bias[None], rows
        )
        if dlogits is None:
            return sums, (outputs, {})
        sums, own = dict(sums), {}
        if "hidden" in self.wanted:
            own["hidden"] = self._product(dlogits, kernel, (1, 1))
        if "kernel" in self.wanted:
            # A row that does not count may hold NaN.
            used = jnp.where(self._counts(rows)[:, None], hidden, 0)
            sums["kernel"] += self._product(used, dlogits, (0, 0))
        if "bias" in self.wanted:
            sums["bias"] += dlogits.sum(0, self.spec.loss.real)
        return sums, (outputs, own)

    def _counts(self, rows: Rows) -> jax.Array:
        counts = (rows.weights != 0) & (rows.cotangent != 0)
        if self.spec.loss.ignore_index is not None:
            counts &= rows.labels != self.spec.loss.ignore_index
        if rows.logsumexp_cotangent is None:
            return counts
        return counts | (rows.logsumexp_cotangent != 0)


def sweep(
    target: Target, spec: HeadSpec, inputs: HeadInputs, rows: Rows, wanted: Set[str]
) -> tuple[LossOutputs[jax.Array], _Gradients]:
    """Each position's results, and the wanted gradients in the arithmetic's type.

    For those, the rows have cotangents.
    """
    classes, real_classes = _classes_of(target, spec, inputs), inputs.kernel.shape[-1]
    unit = None
    if wanted and classes.kernel.dtype == jnp.float16:
        unit = _float16_unit(rows, classes)
        rows = Rows(*rows[:3], *jax.tree.map(lambda cotangent: cotangent * unit, rows[3:]))
    row_bytes = classes.kernel.shape[1] * classes.kernel.dtype.itemsize
    most = block_rows(target.is_on_cpu, row_bytes, target.items_per_device)
    blocks = Blocks.of_at_most(most, inputs.positions)

    shapes = dict(kernel=classes.kernel.shape, bias=classes.kernel.shape[1:])
    zeros = {name: jnp.zeros(shapes[name], spec.loss.real) for name in sorted(wanted & {*shapes})}
    zeros, classes, rows = vary_together((zeros, classes, blocks.cut(rows)))
    sums, per_row = lax.scan(_Step(target, spec, classes, real_classes, wanted), zeros, rows)
    outputs, gradients = blocks.join(per_row)
    for name, total in sums.items():
        gradients[name] = total[..., :real_classes].reshape(getattr(inputs, name).shape)
    return outputs, gradients if unit is None else {n: g / unit for n, g in gradients.items()}
