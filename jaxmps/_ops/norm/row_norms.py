"""Layer and RMS norm: their operation, and the four public functions."""

import dataclasses
import math
from collections.abc import Callable, Sequence, Set
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ..._backends.choice import Request
from ..._checks import Checker
from ..._jax.arrays import present, required, summed_to, total
from ..._jax.derivatives import apply
from ..._jax.operation import Gradients, Operation, Target
from ..._jax.partition import Partition, Split
from ..._jax.pieces import Pieces
from ..._jax.sharding import sharded_like, shards_along, spec_of
from ..._plan.plan import Buffer
from ..activation import Activation
from ..axes import Folding
from . import row_reference as reference
from .moments import Across
from .plugin_norms import fused_norm
from .row_launches import RowNormCall
from .spec import (
    ROW_PARAMETERS,
    RowInputs,
    RowKeywords,
    RowNormSpec,
    RowOutputs,
    RowStatistics,
    parse_rows,
)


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
        parameters = [p for name in ROW_PARAMETERS if (p := getattr(inputs, name)) is not None]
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
        return self.spec.activation == "identity" and names <= {"gamma", "beta"}

    def fold_vmap_axis(self, item: RowInputs, unmapped: Set[str]) -> Self | None:
        has_many_epsilons = item.epsilon is not None and "epsilon" not in unmapped
        return None if has_many_epsilons or unmapped & {"x", "branch"} else self

    def linearized(
        self, inputs: RowInputs, outputs: RowOutputs, tangents: RowInputs
    ) -> tuple[RowInputs, RowInputs]:
        """Takes the total in place of x. Only the scale's gradient needs the branch's values."""
        if outputs.total is None or inputs.branch is None:
            return inputs, tangents
        x = outputs.total
        added: list[jax.Array | None] = [tangents.x]
        if inputs.branch_scale is None and inputs.branch_mask is None:
            # x and the branch have the same gradient, so one array serves both.
            added.append(tangents.branch)
            inputs, tangents = inputs._replace(branch=None), tangents._replace(branch=None)
        elif tangents.branch_scale is None and tangents.branch is not None:
            inputs = inputs._replace(branch=tangents.branch)
        terms = [
            jnp.broadcast_arrays(sharded_like(t.astype(x.dtype), x), x)[0]
            for t in added
            if t is not None
        ]
        return inputs._replace(x=x), tangents._replace(x=total(terms) if terms else None)  # type: ignore[arg-type]

    def partition(self, inputs: RowInputs) -> Partition:
        split = Split(*spec_of(inputs.x))
        return Partition(split, split, split, kernels_fit=shards_along(inputs.x, -1) == 1)

    def reference(self, inputs: RowInputs) -> tuple[RowOutputs, RowStatistics]:
        statistics = reference.measure(self.spec, inputs)
        return reference.normalize(self.spec, inputs, statistics), statistics

    def _from_total(self, inputs: RowInputs, saved: RowStatistics) -> RowOutputs:
        return reference.normalize(self.spec, reference.from_total(inputs), saved, uses=1)

    def resume(self, inputs: RowInputs, saved: RowStatistics) -> RowOutputs:
        y, total = self._from_total(inputs, saved)
        return RowOutputs(y, None if total is None else total.astype(inputs.x.dtype))

    def with_plugin_calls(self, is_mapped: bool, is_differentiated: bool) -> "RowNorm | None":
        """The plugin's calls take one gamma and one beta, and sum their gradients over all rows."""
        return None if is_mapped else _PluginRowNorm(self.spec)

    def _run_piece(self, target: Target, arrays: _Arrays, plan: _Plan) -> _Arrays:
        layout = RowLayout.of(RowInputs._make(map(arrays.get, RowInputs._fields)))
        folds = dict.fromkeys(ROW_PARAMETERS, layout.parameter)
        folds |= dict(mask=layout.mask, branch_mask=layout.mask)
        folds |= dict(epsilon=lambda array: array.reshape(1, 1))
        folds |= dict.fromkeys(RowStatistics._fields, layout.per_row)
        folded = {name: folds.get(name, layout.elements)(x) for name, x in arrays.items()}
        shared = {name: x[0] for name, x in folded.items() if len(x) == 1}

        def run(own: _Arrays) -> _Arrays:
            call = RowNormCall(target.mapped(layout.items), self.spec, shared | own)
            return call.run(plan(call))

        def unfold(name: str, x: jax.Array) -> jax.Array:
            if name in ROW_PARAMETERS:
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
            name: pieces.join(x, arrays[name].shape if name in ROW_PARAMETERS else None)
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

            def total_from(varied: _Arrays) -> jax.Array:
                return reference.from_total(inputs._replace(**varied)).x.astype(inputs.x.dtype)

            _, pullback = jax.vjp(total_from, {name: getattr(inputs, name) for name in wanted})
            return pullback(dtotal)[0]
        given = dict(inputs._asdict(), **saved._asdict(), dy=dy, epsilon=None)
        given["dtotal"] = None if wanted <= {"gamma", "beta"} else dtotal
        return self._run(target, present(given), lambda call: call.backward(wanted))


class _PluginRowNorm(RowNorm):
    """Uses jax-mps's calls, unless there is a mask or an array for epsilon. MLX then skips the
    unused statistics.
    """

    def reference(self, inputs: RowInputs) -> tuple[RowOutputs, RowStatistics]:
        outputs, statistics = super().reference(inputs)
        return self._fused(inputs, reference.total_of(inputs)) or outputs, statistics

    def _from_total(self, inputs: RowInputs, saved: RowStatistics) -> RowOutputs:
        # If the branch has a bias, scale or mask, the saved x is already the total.
        stored = inputs.x if inputs.has_branch_parts else reference.total_of(inputs)
        fused = self._fused(reference.from_total(inputs), stored)
        return fused or super()._from_total(inputs, saved)

    def _fused(self, inputs: RowInputs, stored: jax.Array) -> RowOutputs | None:
        if inputs.mask is not None or inputs.epsilon is not None:
            return None
        options = stored, inputs.gamma, inputs.beta, self.spec.centred, self.spec.epsilon
        return reference.finish(self.spec, inputs, lambda x: fused_norm(x, *options))


def normalize_along(
    spec: RowNormSpec,
    axes: tuple[int, ...],
    backend: Request,
    inputs: RowInputs,
    across: Across = None,
) -> RowOutputs:
    """Moves `axes` to the end, and normalises. Rows that span named axes run as plain JAX."""
    rows = Folding.of(inputs.x, axes, inputs.x.ndim - len(axes))
    inputs = jax.tree.map(rows.fold, inputs)
    parameters = jax.tree.map(
        lambda array: jnp.broadcast_to(array, (*array.shape[:-1], rows.size)),
        {name: getattr(inputs, name) for name in ROW_PARAMETERS},
    )
    inputs = inputs._replace(**parameters)
    if across:
        inputs = sharded_like(inputs, inputs.x)
        statistics = reference.measure(spec, inputs, across)
        return jax.tree.map(rows.unfold, reference.normalize(spec, inputs, statistics, across))
    return jax.tree.map(rows.unfold, apply(RowNorm(spec), inputs, backend))


row_norm = jax.jit(normalize_along, static_argnums=(0, 1, 2))


def _normalize(
    name: str,
    x: ArrayLike,
    axis: int | Sequence[int],
    keywords: RowKeywords,
    epsilon: jax.Array | None = None,
    **others: ArrayLike | None,
) -> RowOutputs:
    """The body of the public function `name`. For an array `epsilon`, see `RowInputs`."""
    check = Checker(name)
    x = check.floating("x", x)
    if not x.shape:
        raise check.value_error("x must have at least 1 axis; got a scalar")
    given = axis if isinstance(axis, tuple | list | range) else (axis,)
    axes = tuple(sorted(check.axis("axis", one, x.shape) for one in given))
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise check.value_error(
            f"axis must be one axis or several adjacent ones; got {axis} for x of shape {x.shape}"
        )
    spec, inputs = parse_rows(check, name.endswith("layer_norm"), x, others, axes, keywords)
    if epsilon is not None:
        inputs = inputs._replace(epsilon=epsilon.astype(spec.real).reshape((1,) * x.ndim))
    return row_norm(spec, axes, check.backend(keywords.backend), inputs)


def with_traced_epsilon(
    name: str,
    x: jax.Array,
    axis: Sequence[int],
    epsilon: jax.Array,
    activation: Activation,
    dtype: DTypeLike,
    backend: str | None,
    **others: jax.Array | None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """For `accelerate`: the public function `name`, with an epsilon that has no derivative."""
    keywords = RowKeywords(0.0, 0.0, activation, None, dtype, backend)
    y, total = _normalize(name, x, axis, keywords, epsilon, **others)
    return y if total is None else (y, total)


def layer_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Normalises each row, such as a token's features, by its own mean and variance.

    `y = activation((gamma + gamma_offset) * (x - mean) / sqrt(variance + epsilon) + beta)`

    Args:
        x: One or more axes.
        gamma: Broadcasts to x, as do (D,), (heads, D) and (B, 1, D). A vector goes along `axis`.
            With None the scale is 1, whatever the offset.
        beta: Likewise; by default 0.
        axis: The axis of a row, or several adjacent ones. Any but the last cost a transposition.
        epsilon: Added to the variance, inside the root. flax's layers default to 1e-6.
        gamma_offset: Added to gamma in at least float32; 1 for a model that scales by 1 + gamma.
        activation: As in `batch_norm`.
        mask: Broadcasts to x. False leaves an element out of the statistics, whatever it holds;
            it is still normalised, as in flax.
        dtype: The result's dtype; by default x's.
        backend: One of `jaxmps.backends()`; by default JAXMPS_BACKEND, or else the best here.
    """
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    return _normalize("layer_norm", x, axis, options, gamma=gamma, beta=beta).y


def rms_norm(
    x: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> jax.Array:
    """Divides each row by its root mean square. The arguments are those of `layer_norm`.

    `y = activation((gamma + gamma_offset) * x / sqrt(mean(x**2) + epsilon) + beta)`
    """
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    return _normalize("rms_norm", x, axis, options, gamma=gamma, beta=beta).y


def add_layer_norm(
    x: ArrayLike,
    branch: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    branch_bias: ArrayLike | None = None,
    branch_scale: ArrayLike | None = None,
    branch_mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`total = x + branch`, then `layer_norm(total)`, in one pass over memory.

    `branch` has x's shape. The total is rounded to its dtype before it is normalised, so the
    results equal those of the two separate steps. With all three optional parts of the branch,

    `total = x + where(branch_mask, branch_scale * (branch + branch_bias), 0)`

    Args:
        branch_bias: Broadcasts to x as gamma does. It is the bias of the dense layer before.
        branch_scale: Likewise: LayerScale, a gate of shape (B, 1, D), or dropout's `1 / keep`.
        branch_mask: Booleans that broadcast to x, as for dropout or drop-path. Where it is False,
            the branch adds nothing to any result or gradient, even if it holds NaN.

    Returns:
        `y` and `total`. The total has the promoted type of x and branch, and by default so has y.
    """
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    parts = dict(branch_bias=branch_bias, branch_scale=branch_scale, branch_mask=branch_mask)
    arrays = dict(parts, branch=branch, gamma=gamma, beta=beta)
    y, total = _normalize("add_layer_norm", x, axis, options, None, **arrays)
    return y, required(total)


def add_rms_norm(
    x: ArrayLike,
    branch: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-5,
    gamma_offset: float = 0.0,
    activation: Activation = None,
    mask: ArrayLike | None = None,
    branch_bias: ArrayLike | None = None,
    branch_scale: ArrayLike | None = None,
    branch_mask: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`total = x + branch`, then `rms_norm(total)`. It returns both, as `add_layer_norm` does."""
    options = RowKeywords(epsilon, gamma_offset, activation, mask, dtype, backend)
    parts = dict(branch_bias=branch_bias, branch_scale=branch_scale, branch_mask=branch_mask)
    arrays = dict(parts, branch=branch, gamma=gamma, beta=beta)
    y, total = _normalize("add_rms_norm", x, axis, options, None, **arrays)
    return y, required(total)
