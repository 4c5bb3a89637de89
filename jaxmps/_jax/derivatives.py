"""The JAX rules that every operation shares: three primitives, which an `Operation` parameterises.

    forward(inputs) -> outputs, saved                 runs the forward kernels
    tangent(inputs, saved, tangents) -> tangents      linear; runs as plain JAX
    backward(inputs, saved, cotangents) -> gradients  the transpose of tangent; runs the kernels

So reverse mode uses the hand-written kernels, and forward mode works too. Higher derivatives come
from the reference. In every pytree here, a zero tangent or cotangent is None.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._backends.choice import Request
from .arrays import Pytree, summed_to
from .operation import Inputs, Operation, Outputs, Saved
from .partition import batch_spec
from .primitive import batch_shape, batched_primitive, lower_by_platform, result_type
from .sharding import call_with_auto_axes, sharded_like, spec_of, vary_together
from .stages import (
    AnyStage,
    Backward,
    Forward,
    Results,
    Stage,
    Tangent,
    lower_stage,
    only_where,
    overlay,
)
from .workarounds import show_to_checkify

_Tangents = Sequence[jax.Array | ad.Zero]
# An operand of a transposed call. It is undefined if the call is linear in it.
_Operand = jax.Array | ad.UndefinedPrimal


def _bind(
    stage: Stage[Inputs, Outputs, Saved, Results],
    *arguments: Inputs | Outputs | Saved,
    batch_rank: int = 0,
) -> Results:
    leaves, structure = jax.tree.flatten(vary_together(arguments))
    stage = dataclasses.replace(stage, structure=structure)
    results = _PRIMITIVES[type(stage)].bind(*leaves, stage=stage, batch_rank=batch_rank)
    return jax.tree.unflatten(jax.tree.structure(stage.item_results(batch_rank, leaves)), results)


def apply(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, backend: Request
) -> Outputs:
    """The operation's outputs, differentiable to any order."""
    return show_to_checkify(_bind(Forward(operation, backend, save=False), inputs)[0])


def apply_and_save(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, backend: Request
) -> tuple[Outputs, Saved]:
    """For a JVP rule that spans several operations: the outputs, and what `tangent` needs."""
    outputs, saved = _bind(Forward(operation, backend, save=True), inputs)
    return show_to_checkify(outputs), saved


def tangent(
    operation: Operation[Inputs, Outputs, Saved],
    inputs: Inputs,
    saved: Saved,
    tangents: Mapping[str, jax.Array | None],
    backend: Request,
) -> Outputs:
    """The tangents of the floating outputs, from those of the named inputs.

    Reverse mode turns this into the backward kernels.
    """
    by_position = inputs._make(map(tangents.get, inputs._fields))
    return _bind(Tangent(operation, backend), inputs, saved, by_position)


def _without_zeros(values: _Tangents) -> list[jax.Array | None]:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _with_zeros(primals: Pytree[jax.Array], tangents: Pytree[jax.Array]) -> _Tangents:
    """One tangent for each leaf of `primals`, symbolic where `tangents` has None."""
    zeros = jax.tree.map(lambda x: ad.Zero(jax.typeof(x).to_tangent_aval()), primals)
    return jax.tree.leaves(overlay(zeros, tangents), lambda node: isinstance(node, ad.Zero))


def _names(stage: AnyStage, flags: Iterable[bool]) -> frozenset[str]:
    """Given a flag for each operand, names the flagged fields of the stage's last argument."""
    fields = jax.tree.unflatten(stage.structure, flags)[-1]._asdict()
    return frozenset(name for name, flag in fields.items() if flag)


def _forward_jvp(
    primals: Sequence[jax.Array], tangents: _Tangents, *, stage: Forward, batch_rank: int
) -> tuple[list[jax.Array], _Tangents]:
    operation, request = stage.operation, stage.request
    (inputs,) = jax.tree.unflatten(stage.structure, primals)
    (dinputs,) = jax.tree.unflatten(stage.structure, _without_zeros(tangents))
    if not stage.save:
        varied = _names(stage, (not isinstance(t, ad.Zero) for t in tangents))
        operation = operation.for_gradients(varied)
    outputs, saved = _bind(Forward(operation, request, save=True), inputs, batch_rank=batch_rank)
    inputs, dinputs = operation.linearized(inputs, outputs, dinputs)
    doutputs = _bind(Tangent(operation, request), inputs, saved, dinputs, batch_rank=batch_rank)
    results = (outputs, saved if stage.save else None)
    return jax.tree.leaves(results), _with_zeros(results, (doutputs, None))


def _reference_jvp(
    primals: Sequence[jax.Array], tangents: _Tangents, *, stage: AnyStage, batch_rank: int
) -> tuple[list[jax.Array], _Tangents]:
    def derivative(operands: tuple[list[jax.Array], list[jax.Array | None]]) -> list[jax.Array]:
        primals, nonzero = operands

        def function(changes: list[jax.Array]) -> list[jax.Array]:
            results = stage.on_items(stage.reference, batch_rank, *overlay(primals, changes))
            return jax.tree.leaves(vary_together((results, primals))[0])

        return jax.jvp(function, (only_where(nonzero, primals),), (nonzero,))[1]

    results = _PRIMITIVES[type(stage)].bind(*primals, stage=stage, batch_rank=batch_rank)
    operands = list(primals), _without_zeros(tangents)
    return results, call_with_auto_axes(derivative, operands, results, recompute=True)


def _zeros_if_undefined(x: _Operand) -> jax.Array:
    return ad.instantiate_zeros(ad.Zero(x.aval)) if isinstance(x, ad.UndefinedPrimal) else x


def _transpose(
    cotangents: _Tangents, *operands: _Operand, stage: Tangent | Backward, batch_rank: int
) -> list[jax.Array | None]:
    """The tangent and backward stages are each other's transposes."""
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    types = [x.aval if isinstance(x, ad.UndefinedPrimal) else x for x in operands]
    structure = jax.tree.structure(stage.item_results(batch_rank, types))
    given = jax.tree.unflatten(structure, _without_zeros(cotangents))
    inputs, saved, _ = jax.tree.unflatten(stage.structure, operands)
    # A tangent among the inputs only stands in for their type: see `Operation.linearized`.
    inputs = jax.tree.map(_zeros_if_undefined, inputs, is_leaf=ad.is_undefined_primal)
    fixed = len(jax.tree.leaves((inputs, saved)))
    is_linear = [False] * fixed + [*map(ad.is_undefined_primal, operands[fixed:])]
    transposed: Stage = Tangent(stage.operation, stage.request)
    if isinstance(stage, Tangent):
        transposed = Backward(stage.operation, stage.request, _names(stage, is_linear))
    found = _bind(transposed, inputs, saved, given, batch_rank=batch_rank)
    *_, is_wanted = jax.tree.unflatten(stage.structure, is_linear)
    wanted = iter(jax.tree.leaves(show_to_checkify(only_where(is_wanted, found))))
    # An operand that items share gets the sum of their cotangents.
    return [
        sharded_like(summed_to(next(wanted), aval.shape), aval) if flag else None
        for aval, flag in zip(types, is_linear, strict=True)
    ]


def _transpose_forward(
    cotangents: _Tangents, *operands: _Operand, stage: Forward, batch_rank: int
) -> list[jax.Array | None]:
    """The transpose of a linear function is its backward pass, at any point."""
    names = _names(stage, map(ad.is_undefined_primal, operands))
    if not stage.operation.is_linear_in(names):
        raise ValueError(
            f"jaxmps's {stage.operation.name} cannot be transposed: it is not linear in "
            f"{' and '.join(sorted(names))}. For its derivative, use jax.vjp."
        )
    zeros = [_zeros_if_undefined(x) if ad.is_undefined_primal(x) else None for x in operands]
    given = _without_zeros(cotangents)

    def function(changes: list[_Operand]) -> list[jax.Array | None]:
        arrays = overlay(list(operands), changes)
        results = _PRIMITIVES[Forward].bind(*arrays, stage=stage, batch_rank=batch_rank)
        return only_where(given, results)

    return jax.vjp(function, zeros)[1](given)[0]


def _fold_vmap_axis(
    operands: Sequence[jax.Array], is_mapped: Sequence[bool], stage: AnyStage
) -> dict[str, Hashable] | None:
    """Only the forward stage can fold it, since each index of a vmap needs its own gradients."""
    if not isinstance(stage, Forward):
        return None
    unmapped = _names(stage, (not flag for flag in is_mapped))
    operation = stage.operation.fold_vmap_axis(stage.item_inputs(1, operands), unmapped)
    return dict(stage=dataclasses.replace(stage, operation=operation)) if operation else None


def _describe(*operands: jax.Array, stage: AnyStage, batch_rank: int) -> str:
    """Names the operation and the likely causes, for the error under `jax.debug_nans`."""
    batch = batch_shape(operands, batch_rank)
    arrays = [np.broadcast_to(x, batch + x.shape[batch_rank:]) for x in operands]
    items = (jax.tree.unflatten(stage.structure, [x[i] for x in arrays]) for i in np.ndindex(batch))
    causes = next(filter(None, (stage.operation.causes_of_nan(item[0]) for item in items)), [])
    prefix = "" if isinstance(stage, Forward) else "the derivative of "
    return " ".join([f"{prefix}jaxmps's {stage.operation.name}.", *causes])


def _result_types(*operands: ShapedArray, stage: AnyStage, batch_rank: int) -> list[ShapedArray]:
    batch = batch_shape(operands, batch_rank)
    results = jax.tree.leaves(stage.item_results(batch_rank, operands))
    spec = batch_spec(operands, batch_rank)
    return [result_type(operands, (*batch, *r.shape), r.dtype, spec + spec_of(r)) for r in results]


def _define(name: str, jvp: Callable[..., tuple[list[jax.Array], _Tangents]]) -> Primitive:
    primitive = batched_primitive(name, _describe, _fold_vmap_axis)
    primitive.def_abstract_eval(_result_types)
    ad.primitive_jvps[primitive] = jvp
    lower_by_platform(primitive, lower_stage)
    return primitive


_PRIMITIVES: dict[type, Primitive] = {
    Forward: _define("jaxmps_forward", _forward_jvp),
    Tangent: _define("jaxmps_tangent", _reference_jvp),
    Backward: _define("jaxmps_backward", _reference_jvp),
}
ad.primitive_transposes[_PRIMITIVES[Forward]] = _transpose_forward
ad.primitive_transposes[_PRIMITIVES[Tangent]] = _transpose
ad.primitive_transposes[_PRIMITIVES[Backward]] = _transpose
