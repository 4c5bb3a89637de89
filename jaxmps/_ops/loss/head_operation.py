"""The operation behind `linear_cross_entropy`."""

import dataclasses
from collections.abc import Set
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split, complete
from ..._jax.pointwise import times
from ..._jax.sharding import names_in, spec_of, without
from .head_loop import sweep
from .head_spec import (
    MATMUL_INPUTS,
    Blocks,
    HeadInputs,
    HeadRows,
    HeadSpec,
    MatmulGradients,
    reduced,
    rows_of,
)
from .operation import bad_indices
from .reference import over_classes
from .spec import LossInputs, LossOutputs

_BLOCK_ROWS = 512


def block_loss(
    spec: HeadSpec, logits: jax.Array, rows: HeadRows, class_weights: jax.Array | None
) -> LossOutputs[jax.Array]:
    by_class = None if class_weights is None else class_weights.reshape(1, logits.shape[1])
    return over_classes(spec.of_block, LossInputs(logits, rows.labels, rows.weights, by_class))[0]


def reference_outputs(spec: HeadSpec, inputs: HeadInputs) -> LossOutputs[jax.Array]:
    real, dtype = spec.loss.real, inputs.logits_dtype

    # Widened outside the loop, so that their gradients are summed in that type.
    def widened(vector: jax.Array | None) -> jax.Array | None:
        return None if vector is None else vector.astype(real).reshape(vector.shape[-1:])

    kernel = inputs.kernel.astype(real).reshape(inputs.kernel.shape[-2:])
    bias, class_weights = widened(inputs.bias), widened(inputs.class_weights)

    def rounded(exact: jax.Array) -> jax.Array:
        """To the logits' type. Derivatives pass unrounded, or small ones could underflow."""
        if dtype == real:
            return exact
        error = lax.stop_gradient(exact.astype(dtype).astype(real) - exact)
        return exact + jnp.where(jnp.isnan(error), 0, error)

    @jax.checkpoint
    def block(rows: HeadRows) -> LossOutputs[jax.Array]:
        logits = rounded(jnp.dot(rows.hidden.astype(real), kernel, precision=spec.precision))
        if bias is not None:
            logits = rounded(logits + rounded(bias)[None])
        return block_loss(spec, logits, rows, class_weights)

    blocks = Blocks.of_at_most(_BLOCK_ROWS, inputs.positions)
    return reduced(spec, blocks.join(lax.map(block, blocks.cut(rows_of(spec, inputs)))))


_Outputs = LossOutputs[jax.Array]


@dataclasses.dataclass(frozen=True)
class HeadOperation(Operation[HeadInputs, _Outputs, MatmulGradients]):
    """A scalar's gradients are known up to its cotangent, so the forward pass makes and saves them.

    Any other cotangent takes a second sweep.
    """

    name = "linear_cross_entropy"
    IS_COMPOSITE = True

    spec: HeadSpec

    def is_linear_in(self, names: Set[str]) -> bool:
        return len(names) == 1 and names <= {"weights", "class_weights"}

    def _with(self, spec: HeadSpec) -> Self:
        return dataclasses.replace(self, spec=spec)

    def fold_vmap_axis(self, item: HeadInputs, unmapped: Set[str]) -> Self | None:
        """So that examples under vmap share one gradient of the kernel."""
        mapped = {name for name, x in item._asdict().items() if x is not None} - unmapped
        if self.spec.anticipated or "hidden" in unmapped or mapped - {*HeadRows._fields}:
            return None
        return self._with(dataclasses.replace(self.spec, kept_axes=self.spec.kept_axes + 1))

    def for_gradients(self, varied: Set[str]) -> Self:
        if self.spec.kept_axes:
            return self
        return self._with(dataclasses.replace(self.spec, anticipated=MATMUL_INPUTS & {*varied}))

    def partition(self, inputs: HeadInputs) -> Partition:
        """The kernel is gathered along its width, and over any mesh axis that splits the rows."""
        positions = spec_of(inputs.hidden)[:-1]
        (classes,) = without(spec_of(inputs.kernel)[-1:], names_in(positions))

        def by_class(array: jax.Array | None) -> Split:
            return Split() if array is None else Split(*[()] * (array.ndim - 1), classes)

        rows, kernel, bias = Split(*positions), by_class(inputs.kernel), by_class(inputs.bias)
        of_inputs = HeadInputs._make(
            [rows, kernel, bias, rows, rows, by_class(inputs.class_weights)]
        )
        saved = MatmulGradients._make([rows, kernel, bias])
        # Their gradients come from the reference, which needs all the classes.
        plain = frozenset(["weights", "class_weights"] if classes else [])
        return Partition(of_inputs, rows, saved, classes, plain_gradients=plain)

    def causes_of_nan(self, inputs: HeadInputs) -> list[str]:
        loss = dataclasses.replace(self.spec.loss, channel_axis=len(inputs.positions))
        return bad_indices(loss, inputs.of_loss) or super().causes_of_nan(inputs)

    def resume(self, inputs: HeadInputs, saved: MatmulGradients) -> _Outputs:
        return reference_outputs(self.spec, inputs)

    def _reference_gradients(
        self, inputs: HeadInputs, cotangent: jax.Array, names: Set[str]
    ) -> Gradients:
        def value(varied: dict[str, jax.Array]) -> jax.Array:
            return reference_outputs(self.spec, inputs._replace(**varied)).value

        if not names:
            return {}
        return jax.vjp(value, {name: getattr(inputs, name) for name in names})[1](cotangent)[0]

    def reference(self, inputs: HeadInputs) -> tuple[_Outputs, MatmulGradients]:
        outputs = reference_outputs(self.spec, inputs)
        found = self._reference_gradients(
            inputs, jnp.ones_like(outputs.value), self.spec.anticipated
        )
        return outputs, MatmulGradients(
            **{n: x.astype(self.spec.loss.real) for n, x in found.items()}
        )

    def forward(
        self, target: Target, inputs: HeadInputs, save: bool
    ) -> tuple[_Outputs, MatmulGradients]:
        rows = rows_of(self.spec, inputs)
        wanted = self.spec.anticipated if save else frozenset()
        if wanted:
            rows = rows._replace(cotangent=jnp.ones_like(rows.weights))
        outputs, gradients = sweep(target, self.spec, inputs, rows, wanted)
        return reduced(self.spec, outputs), MatmulGradients(**gradients)

    def backward(
        self,
        target: Target,
        inputs: HeadInputs,
        saved: MatmulGradients,
        cotangents: _Outputs,
        wanted: Set[str],
    ) -> Gradients:
        cotangent, rank = cotangents.value, len(inputs.positions)
        if cotangent is None:
            cotangent = jnp.zeros(inputs.positions[: self.spec.kept_axes], self.spec.loss.real)
        by_products = wanted & MATMUL_INPUTS
        is_saved = cotangents.logarithms is None and by_products <= self.spec.anticipated
        # A set's order differs between processes, which must all make the same program.
        names = sorted(by_products)
        if is_saved:
            found = {name: times(cotangent, getattr(saved, name)) for name in names}
        else:
            rows = rows_of(self.spec, inputs)._replace(
                cotangent=jnp.expand_dims(cotangent, range(self.spec.kept_axes, rank)),
                logsumexp_cotangent=cotangents.logarithms,
            )
            found = sweep(target, self.spec, inputs, rows, by_products)[1] if by_products else {}
        # The weights' gradients are seldom wanted, and take a sweep of their own.
        found |= self._reference_gradients(inputs, cotangent, wanted - MATMUL_INPUTS)
        return found | {name: complete(found[name]) for name in names if is_saved}
