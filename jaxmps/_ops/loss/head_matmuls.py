"""The steps that a head takes for one block of logits, whose rows may lie along several axes."""

import dataclasses
import math
from collections.abc import Set
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax.operation import Target
from ..._jax.sharding import vary_together
from . import reference as loss_reference
from .head_spec import HeadInputs, HeadRows, HeadSpec, aligned_classes, block_rows
from .launches import ClassLossCall
from .operation import ClassLoss
from .spec import LossInputs, LossOutputs, LossSpec, SoftmaxSaved


def differentiate_in_place(
    target: Target,
    spec: LossSpec,
    logits: jax.Array,
    rows: HeadRows,
    class_weights: jax.Array | None,
    unpadded_classes: int,
) -> tuple[LossOutputs[jax.Array], jax.Array | None]:
    """Each row's results and, if the rows have a cotangent, the logits' gradient."""
    by_class = None if class_weights is None else class_weights[None]
    inputs = LossInputs(logits, rows.labels, rows.weights, by_class)
    call = ClassLossCall(target, spec, inputs, in_place_classes=unpadded_classes)
    results = {
        name: call.output(name, call.terms_shape) for name in ("terms", "maxima", "other_exps")
    }
    if rows.cotangent is not None:
        results["dy"] = call.output_in_place("dlogits", call.given.predictions)
    cotangents = dict(cotangent=rows.cotangent, logsumexp_cotangent=rows.logsumexp_cotangent)
    flags = dict(
        y_gradient="dy" in results, has_logsumexp_cotangent=rows.logsumexp_cotangent is not None
    )
    buffers = results | call.operands(cotangents)
    call.launch_forward(flags, weights=call.given.weights, **buffers)
    found = call.run(results)
    outputs = LossOutputs(found["terms"], None, found["maxima"], jnp.log1p(found["other_exps"]))
    return outputs, found.get("dy")


class Classes(NamedTuple):
    """What a head has for each class, with any padding."""

    kernel: jax.Array
    bias: jax.Array | None
    weights: jax.Array | None
    indices: jax.Array  # among all shards' classes; negative in the padding


@dataclasses.dataclass(frozen=True, eq=False)
class Matmuls:
    target: Target
    spec: HeadSpec
    classes: Classes
    unpadded_classes: int  # on this device, without the padding

    @classmethod
    def of(cls, target: Target, spec: HeadSpec, inputs: HeadInputs) -> "Matmuls":
        count, dtype, padding = inputs.kernel.shape[-1], inputs.logits_dtype, 0
        if target.backend:
            padding = aligned_classes(target.backend.device, count) - count
        weights = inputs.class_weights
        if weights is None and padding and spec.loss.smoothing:
            weights = jnp.ones(count, bool)  # so that none is spread to the padding

        def filled(vector: jax.Array) -> jax.Array:
            return jnp.pad(vector.reshape(count), (0, padding))

        first = lax.axis_index(target.across) * count if target.across else 0
        classes = Classes(
            jnp.pad(inputs.kernel.astype(dtype).reshape(-1, count), ((0, 0), (0, padding))),
            None if inputs.bias is None else filled(inputs.bias.astype(dtype)),
            None if weights is None else filled(weights),
            jnp.pad(first + jnp.arange(count, dtype="int32"), (0, padding), constant_values=-1),
        )
        return cls(target, spec, classes, count)

    @property
    def real(self) -> np.dtype:
        return self.spec.loss.real

    @property
    def block_rows(self) -> int:
        """The most that a device takes at once."""
        kernel, target = self.classes.kernel, self.target
        row_bytes = kernel.shape[1] * kernel.dtype.itemsize
        return block_rows(target.is_on_cpu, row_bytes, target.items_per_device)

    def logits(self, rows: HeadRows) -> jax.Array:
        kernel, bias = self.classes.kernel, self.classes.bias
        logits = jnp.dot(rows.hidden.astype(kernel.dtype), kernel, precision=self.spec.precision)
        return logits if bias is None else logits + _along_classes(bias, logits)

    def _loss(self, logits: jax.Array, rows: HeadRows) -> tuple[LossSpec, LossInputs[jax.Array]]:
        weights = jax.tree.map(lambda x: _along_classes(x, logits), self.classes.weights)
        spec = dataclasses.replace(self.spec.of_block, channel_axis=logits.ndim - 1)
        return spec, LossInputs(logits, rows.labels, rows.weights, weights)

    def measure(
        self, logits: jax.Array, rows: HeadRows
    ) -> tuple[LossOutputs[jax.Array], SoftmaxSaved[jax.Array]]:
        """Each row's results, over the classes of all devices."""
        spec, inputs = self._loss(logits, rows)
        logits, weights = jax.tree.map(
            lambda x: x[..., : self.unpadded_classes], (logits, inputs.class_weights)
        )
        inputs = inputs._replace(predictions=logits, class_weights=weights)
        if self.target.backend or self.target.across:
            outputs, saved = ClassLoss(spec).forward(self.target, inputs, True)
        else:
            outputs, saved = ClassLoss(spec).reference(inputs)
        assert saved is not None
        return outputs, saved

    def by_logits(
        self, logits: jax.Array, rows: HeadRows, saved: SoftmaxSaved[jax.Array]
    ) -> jax.Array:
        """The gradient of any of the classes. XLA writes it over the logits, in one pass."""
        spec, inputs = self._loss(logits, rows)
        shards = math.prod(map(lax.axis_size, self.target.across))
        indices = _along_classes(self.classes.indices, logits)
        assert rows.cotangent is not None
        gradient = loss_reference.gradient_from_saved(
            dataclasses.replace(
                spec, all_classes=spec.all_classes or shards * self.unpadded_classes
            ),
            inputs,
            rows.labels[..., None] == indices,
            saved,
            LossOutputs(rows.cotangent, logarithms=rows.logsumexp_cotangent),
        )
        return jnp.where(indices >= 0, gradient, 0)

    def differentiate(
        self, logits: jax.Array, rows: HeadRows
    ) -> tuple[LossOutputs[jax.Array], jax.Array | None]:
        """For a matrix: each row's results and, if the rows have a cotangent, the gradient."""
        if self.target.backend and not self.target.across:
            spec, weights = self.spec.of_block, self.classes.weights
            return differentiate_in_place(
                self.target, spec, logits, rows, weights, self.unpadded_classes
            )
        outputs, saved = self.measure(logits, rows)
        return outputs, None if rows.cotangent is None else self.by_logits(logits, rows, saved)

    def _product(self, left: jax.Array, right: jax.Array, axes: tuple[range, range]) -> jax.Array:
        """In the arithmetic's type."""
        if self.target.is_on_plugin:
            # jax-mps ignores the result type that a matmul asks for, and float16 would overflow.
            left, right = left.astype(self.real), right.astype(self.real)
        return lax.dot_general(left, right, (axes, ((), ())), self.spec.precision, self.real)

    def _by_hidden(self, dlogits: jax.Array) -> jax.Array:
        classes = range(dlogits.ndim - 1, dlogits.ndim)
        return self._product(dlogits, self.classes.kernel, (classes, range(1, 2)))

    def by_parameters(
        self, rows: HeadRows, dlogits: jax.Array, wanted: Set[str]
    ) -> dict[str, jax.Array]:
        found, axes = {}, range(dlogits.ndim - 1)
        if "kernel" in wanted:
            # A row that does not count may hold NaN.
            used = jnp.where(self._counts(rows)[..., None], rows.hidden.astype(dlogits.dtype), 0)
            found["kernel"] = self._product(used, dlogits, (axes, axes))
        if "bias" in wanted:
            found["bias"] = dlogits.sum(axes, self.real)
        return found

    def start(self, rows: HeadRows, wanted: Set[str]) -> tuple[dict[str, jax.Array], HeadRows]:
        """The first sums of a loop over blocks of rows, and those blocks."""
        names = sorted(wanted - {"hidden"})
        zeros = {name: jnp.zeros_like(getattr(self.classes, name), self.real) for name in names}
        return vary_together((zeros, rows, self.classes))[:2]

    def accumulate(
        self,
        sums: dict[str, jax.Array],
        rows: HeadRows,
        dlogits: jax.Array | None,
        wanted: Set[str],
    ) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
        """The sums with a block's part added, and the block's own gradients."""
        if dlogits is None:
            return sums, {}
        own = dict(hidden=self._by_hidden(dlogits)) if "hidden" in wanted else {}
        return jax.tree.map(jnp.add, sums, self.by_parameters(rows, dlogits, wanted)), own

    def _counts(self, rows: HeadRows) -> jax.Array:
        counts = (rows.weights != 0) & (rows.cotangent != 0)
        if self.spec.loss.ignore_index is not None:
            counts &= rows.labels != self.spec.loss.ignore_index
        if rows.logsumexp_cotangent is None:
            return counts
        return counts | (rows.logsumexp_cotangent != 0)


def _along_classes(vector: jax.Array, logits: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(logits.ndim - 1))
