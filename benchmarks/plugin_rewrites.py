"""What jax-mps changes in a flax program, so that flax is counted as the plugin would run it.

The plugin replaces the result of flax's layer or RMS norm with one fused call. The backward pass
stays as it was, and still computes every intermediate value that it needs. The plugin also patches
`nnx.LayerNorm`, which then has fused calls in both directions.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import mlx.core as mx
from jaxlib.mlir import ir

from jaxmps._ops.norm.plugin_norms import plugin_norm

from .mlx_program import MlxProgram, short_name
from .workloads import Workload

# In these formulas c is a constant, and p is a parameter that lies along the rows of x.
_MEAN, _MEAN_SQUARE = "divide(sum(x),c)", "divide(sum(multiply(x,x)),c)"
_VARIANCE = f"maximum(c,subtract({_MEAN_SQUARE},multiply({_MEAN},{_MEAN})))"
_LAYER_NORM = f"add(multiply(subtract(x,{_MEAN}),multiply(rsqrt(add({_VARIANCE},c)),p)),p)"
_RMS_NORM = f"multiply(x,multiply(rsqrt(add({_MEAN_SQUARE},c)),p))"
# Each formula, with the number of steps from its result to x, always through the first operand.
_FUSED = {_LAYER_NORM: 3, _RMS_NORM: 1}
_LONGEST_PATH = 11
_VIEWS = ("reshape", "broadcast_in_dim")
# The plugin drops an operation whose second operand is this constant.
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1}


class _Origin(NamedTuple):
    result: mx.array  # kept so that its `id` is not used again
    name: str
    operands: Sequence[mx.array]
    constant: float | None  # the value of every element, if that is known


class FusingProgram(MlxProgram):
    """Remembers how each array was made, to find the formulas that the plugin fuses.

    As in the plugin, every x in a formula must be the same value. flax converts a 16-bit x anew for
    each use, so such a norm is not fused.
    """

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        super().__init__(function, *args)
        self._origins: dict[int, _Origin] = {}

    def fused_norm(self, y: mx.array, *args: mx.array) -> mx.array:
        """The array that replaces y, which is a norm of the first argument."""
        return y

    def _origin(self, array: mx.array) -> _Origin:
        return self._origins.get(id(array), _Origin(array, "argument", (), None))

    def _formula(self, array: mx.array, x: mx.array, depth: int = _LONGEST_PATH) -> str:
        _, name, operands, constant = self._origin(array)
        if array is x or constant is not None:
            return "x" if array is x else "c"
        if name in _VIEWS:
            return self._formula(operands[0], x, depth)
        if array.shape == x.shape[-1:] != x.shape[:-1]:
            return "p"
        return f"{name}({','.join(self._formula(a, x, depth - 1) for a in operands if depth)})"

    def _fused(self, y: mx.array) -> mx.array:
        for formula, steps in _FUSED.items():
            x = y
            for _ in range(steps):
                x = next(iter(self._origin(x).operands), x)
            if x.shape == y.shape and self._formula(y, x) == formula:
                return self.fused_norm(y, x)
        return y

    def step(self, op: ir.OpView, *args: mx.array) -> mx.array | Sequence[mx.array]:
        name, operands, constant = short_name(op), args, None
        if name in _NEUTRAL and self._origin(args[1]).constant == _NEUTRAL[name]:
            return args[0]
        result = super().step(op, *args)
        if not isinstance(result, mx.array):
            return result
        if name == "constant" and op.attributes["value"].is_splat:
            constant = op.attributes["value"].get_splat_value().value
        elif name in (*_VIEWS, "convert"):
            constant = self._origin(args[0]).constant
        elif name == "reduce" and [*op.attributes["dimensions"]] == [args[0].ndim - 1]:
            is_sum = short_name(op.regions[0].blocks[0].operations[0]) == "add"
            name, operands = "sum" if is_sum else name, args[:1]
        self._origins[id(result)] = _Origin(result, name, operands, constant)
        return self._fused(result) if name in ("add", "multiply") else result


@dataclasses.dataclass(frozen=True)
class PatchedLayerNorm(Workload):
    """`nnx.LayerNorm` as the plugin patches it, with parameters of x's type."""

    @property
    def label(self) -> str:
        return super().label.replace(self.operation, "nnx.LayerNorm")

    @property
    def wide_dtype(self) -> str:
        return self.dtype

    def _in_xla(self, x: jax.Array, *args: jax.Array) -> jax.Array:
        return plugin_norm("layer_norm", 1e-5, x, *args)
