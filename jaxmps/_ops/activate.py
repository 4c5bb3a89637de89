"""An activation with its bias and multiplier. See native/kernels/elementwise/activate.metal."""

import dataclasses
import functools
import math
from collections.abc import Callable, Set
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._backends.choice import Request
from .._checks import Checker, compute_dtype
from .._jax.arrays import present
from .._jax.call import Call
from .._jax.derivatives import apply
from .._jax.operation import Gradients, Operation, Target
from .._jax.partition import Partition, Split
from .._jax.pieces import Pieces
from .._jax.pointwise import with_derivatives
from .._jax.sharding import replicated, shards_along, spec_of
from .._msl.params import Fields
from .._plan.builder import dtype_option, launch_sums
from .._plan.geometry.choice import MAX_COLUMNS, choose_walk, pack_size_for
from .._plan.geometry.walk import Extent, Purpose, Walk, describe_broadcast
from .._plan.plan import Buffer
from .activation import Activation, activated, parse_activation

_BIASES = ("bias", "multiplier_bias")
# The names for a multiplier that is half of x. Each one's index is that of the activated half.
HALVES = ("second_half", "first_half")

# Keyed by the kernels' argument names.
_Arrays = dict[str, jax.Array]
_Plan = Callable[["_ActivateCall"], dict[str, Buffer]]


class ActivateInputs(NamedTuple):
    """All have x's rank. The biases have the compute dtype, and vary only along the last axis."""

    x: jax.Array
    multiplier: jax.Array | None = None
    bias: jax.Array | None = None
    multiplier_bias: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Activate(Operation[ActivateInputs, jax.Array, None]):
    """`activation(x + bias) * (multiplier + multiplier_bias)`."""

    FLOPS = (10, 16)

    activation: str
    negative_slope: float
    real: np.dtype  # the dtype of the arithmetic
    dtype: np.dtype  # the dtype of y
    has_bias: bool
    # If it is set, each row of x has two halves: this one is activated, and the other multiplies.
    activated_half: int | None = None

    @property
    def name(self) -> str:
        """The policy may leave an activation to XLA if it has no bias and is cheap to compute."""
        is_simple = not self.has_bias and self.activation != "gelu_exact"
        return "simple activation" if is_simple else "activate"

    def partition(self, inputs: ActivateInputs) -> Partition:
        split = Split(*spec_of(inputs.x))
        splits_halves = self.activated_half is not None and shards_along(inputs.x, -1) > 1
        return Partition(split, split, split, kernels_fit=not splits_halves)

    def fold_vmap_axis(self, item: ActivateInputs, unmapped: Set[str]) -> Self | None:
        return self if unmapped == present(item._asdict()).keys() & {*_BIASES} else None

    def reference(self, inputs: ActivateInputs) -> tuple[jax.Array, None]:
        x, multiplier = inputs.x, inputs.multiplier
        if (half := self.activated_half) is not None:
            halves = jnp.split(x, 2, -1)
            x, multiplier = halves[half], halves[1 - half]

        def biased(array: jax.Array, bias: jax.Array | None) -> jax.Array:
            return array.astype(self.real) if bias is None else array.astype(self.real) + bias

        y = activated(self.activation, self.negative_slope, biased(x, inputs.bias))
        if multiplier is not None:
            factor = biased(multiplier, inputs.multiplier_bias)
            y = with_derivatives(lambda y, factor: (y * factor, factor, y), y, factor)
        return y.astype(self.dtype), None

    def _run(self, target: Target, arrays: _Arrays, plan: _Plan) -> _Arrays:
        def run(target: Target, piece: _Arrays) -> _Arrays:
            call = _ActivateCall(target, self, piece)
            return call.run(plan(call))

        positions = arrays["x"].shape[:-1]
        pieces = Pieces.of(target, positions, tuple(map(target.piece_count, positions)), arrays)
        return {
            name: pieces.join(x, arrays[name].shape if name in _BIASES else None)
            for name, x in pieces.map(run, arrays).items()
        }

    def forward(self, target: Target, inputs: ActivateInputs, save: bool) -> tuple[jax.Array, None]:
        return self._run(target, present(inputs._asdict()), _ActivateCall.forward)["y"], None

    def backward(
        self,
        target: Target,
        inputs: ActivateInputs,
        saved: None,
        cotangents: jax.Array,
        wanted: Set[str],
    ) -> Gradients:
        arrays = present(dict(inputs._asdict(), dy=cotangents))
        return self._run(target, arrays, lambda call: call.backward(wanted))


class _ActivateCall(Call):
    """One custom call. The arrays have the kernels' names."""

    def __init__(self, target: Target, operation: Activate, arrays: _Arrays) -> None:
        super().__init__(target, operation.real)
        self.operation, self.given = operation, self.operands(arrays)
        self.biases = [name for name in _BIASES if name in arrays]
        self.has_halves = operation.activated_half is not None
        *positions, width = arrays["x"].shape
        self.shape = (*positions, width // 2 if self.has_halves else width)  # of y

    def _walk(self, purpose: Purpose) -> Walk:
        extent = Extent(1, 1, math.prod(self.shape))
        if self.biases or self.has_halves:
            extent = Extent.around(self.shape, len(self.shape) - 1)
        pack_size = pack_size_for(map(self.given.get, ("x", "multiplier", "dy")))
        return choose_walk(self.setting, extent, pack_size, purpose, may_fold=not self.has_halves)

    def _launch(self, kernel: str, walk: Walk, written: dict[str, Buffer], sums: bool) -> None:
        operation, given = self.operation, self.given
        any_bias = given[self.biases[0]] if self.biases else None
        broadcast_kind, bias = describe_broadcast(any_bias, self.shape, walk.variant)
        options: Fields = dict(
            activation=operation.activation,
            planar=walk.planar,
            halves={None: "separate", 0: "x_first", 1: "x_second"}[operation.activated_half],
            x_dtype=dtype_option(given["x"]),
            multiplier_dtype=dtype_option(given.get("x" if self.has_halves else "multiplier")),
            y_dtype=dtype_option(given.get("dy") or written["y"]),
            has_bias="bias" in given,
            has_multiplier_bias="multiplier_bias" in given,
            bias_broadcast=broadcast_kind,
            sums=sums,
        )
        params: Fields = dict(
            options=options, walk=walk.params, bias=bias, negative_slope=operation.negative_slope
        )
        self.launch(kernel, walk.grid, params, given | written, walk.threadgroup_reals(1) * sums)

    def forward(self) -> dict[str, Buffer]:
        y = dict(y=self.output("y", self.shape, self.operation.dtype))
        self._launch("activation_forward", self._walk(Purpose.MAP), y, sums=False)
        return y

    def backward(self, wanted: Set[str]) -> dict[str, Buffer]:
        """The factors' gradients are always written, and the biases' if either is wanted."""
        summed = [] if wanted.isdisjoint(self.biases) else self.biases
        walk = self._walk(Purpose.REDUCE if summed else Purpose.MAP)
        out = {
            name: self.output(f"d{name}", like.shape, like.dtype)
            for name, like in self.given.items()
            if name in ("x", "multiplier", *summed)
        }
        partials = {name: self.scratch(f"d{name}_partials", walk.partials_shape) for name in summed}
        written = {f"d{name}": buffer for name, buffer in (out | partials).items()}
        self._launch("activation_backward", walk, written, sums=bool(summed))
        if summed:
            pairs = [(partials[name], out[name]) for name in summed]
            launch_sums(self, pairs, reads_whole_sectors=True)
        return out


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_activation(operation: Activate, backend: Request, inputs: ActivateInputs) -> jax.Array:
    """Takes biases that are scalars or vectors. With halves, `bias` spans the whole of x's rows."""
    x, half = inputs.x, operation.activated_half
    biases = {name: getattr(inputs, name) for name in _BIASES}
    biases = jax.tree.map(
        lambda bias: jnp.broadcast_to(bias.astype(operation.real).ravel(), x.shape[-1:] or (1,)),
        biases,
    )
    if half is not None and inputs.bias is not None:
        halves = jnp.split(replicated(biases["bias"]), 2)
        biases = dict(bias=halves[half], multiplier_bias=halves[1 - half])
    # The kernel finds the halves by walking down columns, which these widths do not allow.
    if half is not None and not 2 < x.shape[-1] < MAX_COLUMNS:
        halves = jnp.split(x, 2, -1)
        inputs = inputs._replace(x=halves[half], multiplier=halves[1 - half])
        operation = dataclasses.replace(operation, activated_half=None)
    rank = max(x.ndim, 1)
    inputs = jax.tree.map(
        lambda array: jnp.expand_dims(array, range(rank - array.ndim)), inputs._replace(**biases)
    )
    y = apply(operation, inputs, backend)
    return y if x.ndim else y[0]


def activate(
    x: ArrayLike,
    activation: Activation,
    *,
    bias: ArrayLike | None = None,
    multiplier: ArrayLike | Literal["first_half", "second_half"] | None = None,
    backend: str | None = None,
) -> jax.Array:
    """`activation(x + bias) * multiplier`, as between the dense layers of a transformer.

    The backward pass keeps only the inputs, and sums the bias's gradient as it goes.

    Args:
        x: Of any shape.
        activation: As in `batch_norm`. With a multiplier, "silu" gives SwiGLU and "gelu" GeGLU.
        bias: A scalar, or a vector along x's last axis.
        multiplier: An array of x's shape. Or "first_half" or "second_half", if x's last axis holds
            both factors: that half of `x + bias` then multiplies the activation of the other.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.

    Returns:
        An array of x's shape, or of half its width. It has the promoted type of x and multiplier.
    """
    check = Checker("activate")
    x, half, factor = check.floating("x", x), None, None
    if isinstance(multiplier, str):
        half = HALVES.index(check.choice("multiplier, if it is a string,", multiplier, HALVES))
        if not x.shape or x.shape[-1] % 2:
            raise check.value_error(
                f"x's last axis must have an even size for multiplier={multiplier!r}; "
                f"got shape {x.shape}"
            )
    elif multiplier is not None:
        factor = check.same_shape("multiplier", check.floating("multiplier", multiplier), x.shape)
    if bias is not None:
        bias = check.floating("bias", bias)
        if bias.ndim > x.ndim or bias.shape not in (
            (1,) * bias.ndim,
            (1,) * (bias.ndim - 1) + x.shape[-1:],
        ):
            raise check.value_error(
                f"bias must be a scalar or have shape {x.shape[-1:]}, along the last axis of x of "
                f"shape {x.shape}; got shape {bias.shape}"
            )
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(x, x if factor is None else factor)
    real = compute_dtype(dtype, bias)
    # A weakly typed factor takes the other's dtype.
    x, factor = jax.tree.map(lambda a: a.astype(dtype if a.weak_type else a.dtype), (x, factor))
    operation = Activate(*parse_activation(check, activation), real, dtype, bias is not None, half)
    return apply_activation(operation, check.backend(backend), ActivateInputs(x, factor, bias))
