"""The operation behind the four row norms."""

import dataclasses
import math
from collections.abc import Callable, Set
from typing import Self

import jax
import jax.numpy as jnp

from ..._jax.arrays import present, summed_to, total
from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split
from ..._jax.pieces import Pieces
from ..._jax.sharding import sharded_like, shards_along, spec_of
from ..._plan.plan import Buffer
from . import row_reference as reference
from .row_launches import PARAMETERS, RowNormCall
from .spec import RowInputs, RowNormSpec, RowOutputs, RowStatistics


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """Reshapes the arrays for the kernels, by splitting x's leading axes into three blocks.

    The first block counts the items, which each have their own parameters, as with a gamma of shape
    (B, 1, D). Along the second the parameters are constant. The third is the period with which they
    repeat, as with a gamma of shape (heads, D).
    """

    shape: tuple[int, ...]
    items_end: int
    period_start: int

    @classmethod
    def of(cls, inputs: RowInputs) -> "RowLayout":
        shape = inputs.x.shape
        parameters = [p for p in (inputs.gamma, inputs.beta) if p is not None]
        varies = [any(p.shape[axis] != 1 for p in parameters) for axis in range(len(shape) - 1)]
        start = len(varies)
        while start and (varies[start - 1] or shape[start - 1] == 1):
            start -= 1
        end = start
        while end and not varies[end - 1]:
            end -= 1
        return cls(shape, end, start)

    @property
    def items(self) -> int:
        return math.prod(self.shape[: self.items_end])

    def _joined(self, array: jax.Array, *blocks: tuple[int, ...]) -> jax.Array:
        """Broadcasts to the blocks, and flattens each. What all items share is not repeated."""
        own = array.shape[: self.items_end]
        blocks = (own if math.prod(own) == 1 else self.shape[: self.items_end], *blocks)
        return jnp.broadcast_to(array, sum(blocks, ())).reshape([*map(math.prod, blocks)])

    def elements(self, array: jax.Array) -> jax.Array:
        """Reshapes to (items, rows, length)."""
        return array.reshape(self.items, -1, self.shape[-1])

    def per_row(self, array: jax.Array) -> jax.Array:
        return array.reshape(self.items, -1)

    @property
    def _parameter_rows(self) -> tuple[int, ...]:
        return (1,) * (self.period_start - self.items_end) + self.shape[self.period_start : -1]

    def parameter(self, array: jax.Array) -> jax.Array:
        """Reshapes to (items or 1, period, length)."""
        return self._joined(array, self._parameter_rows, self.shape[-1:])

    def mask(self, array: jax.Array) -> jax.Array:
        """Reshapes to (items or 1, rows or 1, length or 1)."""
        own = array.shape[self.items_end : -1]
        rows = own if math.prod(own) == 1 else self.shape[self.items_end : -1]
        return self._joined(array, rows, array.shape[-1:])

    def parameter_gradient(self, per_item: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        full = per_item.reshape(*self.shape[: self.items_end], *self._parameter_rows, -1)
        return summed_to(full, shape)


# Keyed by the kernels' argument names.
_Arrays = dict[str, jax.Array]
_Plan = Callable[[RowNormCall], dict[str, Buffer]]


@dataclasses.dataclass(frozen=True)
class RowNorm(Operation[RowInputs, RowOutputs, RowStatistics]):
    name = "layer or RMS norm"
    FLOPS = (7, 9)

    spec: RowNormSpec

    def is_linear_in(self, names: Set[str]) -> bool:
        return self.spec.activation == "identity" and names <= {*PARAMETERS}

    def fold_vmap_axis(self, item: RowInputs, unmapped: Set[str]) -> Self | None:
        return None if unmapped & {"x", "branch"} else self

    def linearized(
        self, inputs: RowInputs, outputs: RowOutputs, tangents: RowInputs
    ) -> tuple[RowInputs, RowInputs]:
        """Takes the total as the input, so that the backward pass keeps neither x nor branch."""
        if inputs.branch is None or outputs.total is None:
            return inputs, tangents
        x = outputs.total
        terms = [
            jnp.broadcast_arrays(sharded_like(t.astype(x.dtype), x), x)[0]
            for t in tangents[:2]
            if t is not None
        ]
        return (
            inputs._replace(x=x, branch=None),
            tangents._replace(x=total(terms) if terms else None, branch=None),  # type: ignore[arg-type]
        )

    def partition(self, inputs: RowInputs) -> Partition:
        split = Split(*spec_of(inputs.x))
        return Partition(split, split, split, kernels_fit=shards_along(inputs.x, -1) == 1)

    def reference(self, inputs: RowInputs) -> tuple[RowOutputs, RowStatistics]:
        statistics = reference.measure(self.spec, inputs)
        return reference.normalize(self.spec, inputs, statistics), statistics

    def resume(self, inputs: RowInputs, saved: RowStatistics) -> RowOutputs:
        return reference.normalize(self.spec, inputs, saved, uses=1)

    def with_plugin_calls(self) -> "RowNorm":
        return _PluginRowNorm(self.spec)

    def _run_piece(self, target: Target, arrays: _Arrays, plan: _Plan) -> _Arrays:
        layout = RowLayout.of(RowInputs._make(map(arrays.get, RowInputs._fields)))
        folds = dict.fromkeys(PARAMETERS, layout.parameter) | dict(mask=layout.mask)
        folds |= dict.fromkeys(RowStatistics._fields, layout.per_row)
        folded = {name: folds.get(name, layout.elements)(x) for name, x in arrays.items()}
        shared = {name: x[0] for name, x in folded.items() if len(x) == 1}

        def run(own: _Arrays) -> _Arrays:
            call = RowNormCall(target.mapped(layout.items), self.spec, shared | own)
            return call.run(plan(call))

        def unfold(name: str, x: jax.Array) -> jax.Array:
            if name in PARAMETERS:
                return layout.parameter_gradient(x, arrays[name].shape)
            return x.reshape(layout.shape[:-1] if name in RowStatistics._fields else layout.shape)

        own = {name: x for name, x in folded.items() if name not in shared}
        return {name: unfold(name, x) for name, x in (jax.vmap(run) if own else run)(own).items()}

    def _run(self, target: Target, arrays: _Arrays, plan: _Plan) -> _Arrays:
        """Makes one custom call, whose batch axes are the pieces and the items."""
        positions = arrays["x"].shape[:-1]
        pieces = Pieces.of(target, positions, tuple(map(target.piece_count, positions)), arrays)
        stacked = pieces.map(lambda target, piece: self._run_piece(target, piece, plan), arrays)
        return {
            name: pieces.join(x, arrays[name].shape if name in PARAMETERS else None)
            for name, x in stacked.items()
        }

    def forward(
        self, target: Target, inputs: RowInputs, save: bool
    ) -> tuple[RowOutputs, RowStatistics]:
        dtype = jax.eval_shape(reference.total_of, inputs).dtype
        found = self._run(target, present(inputs._asdict()), lambda c: c.forward(dtype, save))
        outputs = RowOutputs(found["y"], found.get("total"))
        return outputs, RowStatistics._make(map(found.get, RowStatistics._fields))

    def backward(
        self,
        target: Target,
        inputs: RowInputs,
        saved: RowStatistics,
        cotangents: RowOutputs,
        wanted: Set[str],
    ) -> Gradients:
        dy, dtotal = cotangents
        if dy is None:
            zeros = {name: jnp.zeros_like(getattr(inputs, name)) for name in wanted}
            return present(zeros | dict(x=dtotal))
        given = dict(inputs._asdict(), **saved._asdict(), dy=dy)
        given["dtotal"] = dtotal if "x" in wanted else None
        return self._run(target, present(given), lambda call: call.backward(wanted))


class _PluginRowNorm(RowNorm):
    """Uses jax-mps's calls, unless there is a mask. MLX then skips the unused statistics."""

    def reference(self, inputs: RowInputs) -> tuple[RowOutputs, RowStatistics]:
        outputs, statistics = super().reference(inputs)
        return self.resume(inputs, statistics) if inputs.mask is None else outputs, statistics

    def resume(self, inputs: RowInputs, saved: RowStatistics) -> RowOutputs:
        if inputs.mask is not None:
            return super().resume(inputs, saved)
        options = inputs.gamma, inputs.beta, self.spec.centred, self.spec.epsilon
        return reference.finish(self.spec, inputs, lambda x: reference.fused_norm(x, *options))
