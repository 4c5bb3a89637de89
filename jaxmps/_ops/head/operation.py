"""The operation behind `linear_cross_entropy`."""

import dataclasses
from collections.abc import Set
from typing import Self

import jax
import jax.numpy as jnp

from ..._jax.operation import Gradients, Operation
from ..._jax.partition import Partition, Split, complete
from ..._jax.pointwise import times
from ..._jax.sharding import names_in, spec_of, without
from ..._jax.target import Target
from ..loss.operation import bad_indices
from ..loss.spec import LossOutputs
from . import reference
from .blocks import Rows, reduced, rows_of
from .spec import OF_PRODUCT, HeadInputs, HeadSpec, ProductGradients
from .sweep import sweep

_Outputs = LossOutputs[jax.Array]


@dataclasses.dataclass(frozen=True)
class Head(Operation[HeadInputs, _Outputs, ProductGradients]):
    """A scalar's gradients are known up to its cotangent, so the forward pass makes and saves them.

    Any other cotangent takes a second sweep.
    """

    FAMILY = "a linear layer with cross entropy"
    FLOPS = (1, 1)  # XLA counts the products itself
    IS_COMPOSITE = True

    spec: HeadSpec

    @property
    def title(self) -> str:
        return "jaxmps.linear_cross_entropy"

    def is_linear_in(self, names: Set[str]) -> bool:
        return len(names) == 1 and names <= {"weights", "class_weights"}

    def _with(self, spec: HeadSpec) -> Self:
        return dataclasses.replace(self, spec=spec)

    def absorbing(self, item: HeadInputs, unmapped: Set[str]) -> Self | None:
        """So that examples under vmap share one gradient of the kernel."""
        mapped = {name for name, x in item._asdict().items() if x is not None} - unmapped
        if self.spec.anticipated or "hidden" in unmapped or mapped - {*Rows._fields}:
            return None
        return self._with(dataclasses.replace(self.spec, kept_axes=self.spec.kept_axes + 1))

    def anticipating(self, varied: Set[str]) -> Self:
        if self.spec.kept_axes:
            return self
        return self._with(dataclasses.replace(self.spec, anticipated=OF_PRODUCT & {*varied}))

    def fits_shards(self, inputs: HeadInputs, wanted: Set[str]) -> bool:
        return wanted <= OF_PRODUCT or not self.partition(inputs).across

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
        return Partition(of_inputs, rows, ProductGradients._make([rows, kernel, bias]), classes)

    def causes_of_nan(self, inputs: HeadInputs) -> list[str]:
        loss = dataclasses.replace(self.spec.loss, channel_axis=len(inputs.positions))
        return bad_indices(loss, inputs.of_loss) or super().causes_of_nan(inputs)

    def resume(self, inputs: HeadInputs, saved: ProductGradients) -> _Outputs:
        return reference.outputs(self.spec, inputs)

    def _reference_gradients(
        self, inputs: HeadInputs, cotangent: jax.Array, names: Set[str]
    ) -> Gradients:
        def value(varied: dict[str, jax.Array]) -> jax.Array:
            return reference.outputs(self.spec, inputs._replace(**varied)).value

        if not names:
            return {}
        return jax.vjp(value, {name: getattr(inputs, name) for name in names})[1](cotangent)[0]

    def reference(self, inputs: HeadInputs) -> tuple[_Outputs, ProductGradients]:
        outputs = reference.outputs(self.spec, inputs)
        found = self._reference_gradients(
            inputs, jnp.ones_like(outputs.value), self.spec.anticipated
        )
        return outputs, ProductGradients(
            **{n: x.astype(self.spec.loss.real) for n, x in found.items()}
        )

    def forward(
        self, target: Target, inputs: HeadInputs, save: bool
    ) -> tuple[_Outputs, ProductGradients]:
        rows = rows_of(self.spec, inputs)
        wanted = self.spec.anticipated if save else frozenset()
        if wanted:
            rows = rows._replace(cotangent=jnp.ones_like(rows.weights))
        outputs, gradients = sweep(target, self.spec, inputs, rows, wanted)
        return reduced(self.spec, outputs), ProductGradients(**gradients)

    def backward(
        self,
        target: Target,
        inputs: HeadInputs,
        saved: ProductGradients,
        cotangents: _Outputs,
        wanted: Set[str],
    ) -> Gradients:
        cotangent, rank = cotangents.value, len(inputs.positions)
        if cotangent is None:
            cotangent = jnp.zeros(inputs.positions[: self.spec.kept_axes], self.spec.loss.real)
        by_products = wanted & OF_PRODUCT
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
        found |= self._reference_gradients(inputs, cotangent, wanted - OF_PRODUCT)
        return found | {name: complete(found[name]) for name in names if is_saved}
