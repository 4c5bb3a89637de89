"""The JAX rules that every operation shares: three primitives, which an `Operation` parameterises.

    forward(inputs) -> outputs, saved                 runs the forward kernels
    tangent(inputs, saved, tangents) -> tangents      linear; runs as plain JAX
    backward(inputs, saved, cotangents) -> gradients  the transpose of tangent; runs the kernels

So reverse mode uses the hand-written kernels, and forward mode works too. Higher derivatives come
from the reference. In every pytree here, a zero tangent or cotangent is None.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from .._backends.choice import Request
from .arrays import summed_to
from .operation import Inputs, Operation, Outputs, Saved
from .partition import batch_spec, item_types
from .primitive import batch_shape, batched_primitive, lower_by_platform, result_type
from .sharding import call_with_auto_axes, sharded_like, spec_of, vary_together
from .stages import (
    Backward,
    Forward,
    Stage,
    StageCall,
    Tangent,
    lower_stage,
    only_where,
    overlay,
    structure_of,
)
from .workarounds import show_to_checkify

_Tangents = Sequence[jax.Array | ad.Zero]


def _bind(stage: Stage, arguments: object, request: Request, batch_rank: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(vary_together(arguments))
    call = StageCall(stage, structure, request)
    results = _PRIMITIVES[type(stage)].bind(*leaves, call=call, batch_rank=batch_rank)
    return structure_of(call.results(batch_rank, leaves)).unflatten(results)


def apply(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, backend: Request
) -> Outputs:
    """The operation's outputs, differentiable to any order."""
    return show_to_checkify(_bind(Forward(operation, False), (inputs,), backend)[0])


def apply_and_save(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, backend: Request
) -> tuple[Outputs, Saved]:
    """For a JVP rule that spans several operations: the outputs, and what `tangent` needs."""
    outputs, saved = _bind(Forward(operation, True), (inputs,), backend)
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
    return _bind(Tangent(operation), (inputs, saved, by_position), backend)


def _without_zeros(values: _Tangents) -> list[jax.Array | None]:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _with_zeros(primals: object, tangents: object) -> _Tangents:
    """One tangent for each leaf of `primals`, symbolic where `tangents` has None."""
    leaves, structure = jax.tree.leaves(primals), structure_of(primals)
    return [
        ad.Zero(jax.typeof(primal).to_tangent_aval()) if t is None else t
        for primal, t in zip(leaves, structure.flatten_up_to(tangents), strict=True)
    ]


def _forward_jvp(
    primals: Sequence[jax.Array], tangents: _Tangents, *, call: StageCall, batch_rank: int
) -> tuple[list[jax.Array], _Tangents]:
    assert isinstance(call.stage, Forward)
    operation = call.stage.operation
    (inputs,) = call.arguments.unflatten(primals)
    (input_tangents,) = call.arguments.unflatten(_without_zeros(tangents))
    if not call.stage.save:
        varied = {name for name, t in input_tangents._asdict().items() if t is not None}
        operation = operation.for_gradients(varied)
    outputs, saved = _bind(Forward(operation, True), (inputs,), call.request, batch_rank)
    inputs, input_tangents = operation.linearized(inputs, outputs, input_tangents)
    arguments = (inputs, saved, input_tangents)
    output_tangents = _bind(Tangent(operation), arguments, call.request, batch_rank)
    results = (outputs, saved if call.stage.save else None)
    no_tangents = jax.tree.map(lambda _: None, results[1])
    return jax.tree.leaves(results), _with_zeros(results, (output_tangents, no_tangents))


def _reference_jvp(
    primals: Sequence[jax.Array], tangents: _Tangents, *, call: StageCall, batch_rank: int
) -> tuple[list[jax.Array], _Tangents]:
    def derivative(operands: tuple[list[jax.Array], list[jax.Array | None]]) -> list[jax.Array]:
        primals, nonzero = operands

        def function(changes: list[jax.Array]) -> list[jax.Array]:
            results = call.reference(batch_rank, *overlay(primals, changes))
            return jax.tree.leaves(vary_together((results, primals))[0])

        return jax.jvp(function, (only_where(nonzero, primals),), (nonzero,))[1]

    results = _PRIMITIVES[type(call.stage)].bind(*primals, call=call, batch_rank=batch_rank)
    operands = list(primals), _without_zeros(tangents)
    return results, call_with_auto_axes(derivative, operands, results, recompute=True)


def _transpose(
    cotangents: _Tangents,
    *operands: jax.Array | ad.UndefinedPrimal,
    call: StageCall,
    batch_rank: int,
) -> list[jax.Array | None]:
    """The tangent and backward stages are each other's transposes."""
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    types = [x.aval if isinstance(x, ad.UndefinedPrimal) else x for x in operands]
    given = structure_of(call.results(batch_rank, types)).unflatten(_without_zeros(cotangents))
    inputs, saved, _ = call.arguments.unflatten(operands)
    *_, is_wanted = call.arguments.unflatten(map(ad.is_undefined_primal, operands))
    stage: Stage = Tangent(call.stage.operation)
    if isinstance(call.stage, Tangent):
        per_input = structure_of(inputs).flatten_up_to(is_wanted)
        stage = Backward(call.stage.operation, tuple(map(bool, per_input)))
    found = _bind(stage, (inputs, saved, given), call.request, batch_rank)
    wanted = iter(jax.tree.leaves(show_to_checkify(only_where(is_wanted, found))))
    # An operand that items share gets the sum of their cotangents.
    return [
        sharded_like(summed_to(next(wanted), x.aval.shape), x.aval)
        if isinstance(x, ad.UndefinedPrimal)
        else None
        for x in operands
    ]


def _transpose_forward(
    cotangents: _Tangents,
    *operands: jax.Array | ad.UndefinedPrimal,
    call: StageCall,
    batch_rank: int,
) -> list[jax.Array | None]:
    """The transpose of a linear function is its backward pass, at any point."""
    (unknown,) = call.arguments.unflatten(map(ad.is_undefined_primal, operands))
    names = [name for name, flag in unknown._asdict().items() if flag]
    if not call.stage.operation.is_linear_in(set(names)):
        raise ValueError(
            f"jaxmps's {call.stage.operation.name} cannot be transposed: it is not linear in "
            f"{' and '.join(names)}. For its derivative, use jax.vjp."
        )
    zeros = [
        ad.instantiate_zeros(ad.Zero(x.aval)) if isinstance(x, ad.UndefinedPrimal) else None
        for x in operands
    ]
    given = _without_zeros(cotangents)

    def function(varied: list[Any]) -> list[jax.Array | None]:
        arrays = overlay(list(operands), varied)
        return only_where(
            given, _PRIMITIVES[Forward].bind(*arrays, call=call, batch_rank=batch_rank)
        )

    return jax.vjp(function, zeros)[1](given)[0]


def _fold_vmap_axis(
    operands: Sequence[jax.Array], is_mapped: Sequence[bool], call: StageCall
) -> dict[str, Hashable] | None:
    """Only the forward stage can: under vmap, the backward stage owes each index its gradients."""
    if not isinstance(call.stage, Forward):
        return None
    (flags,) = call.arguments.unflatten(is_mapped)
    (item,) = call.arguments.unflatten(item_types(operands, 1))
    unmapped = {name for name, flag in flags._asdict().items() if flag is False}
    if (operation := call.stage.operation.fold_vmap_axis(item, unmapped)) is None:
        return None
    return dict(call=call.of(operation))


def _describe(*operands: jax.Array, call: StageCall, batch_rank: int) -> str:
    """For the error under `jax.debug_nans`."""
    operation = call.stage.operation
    batch = batch_shape(operands, batch_rank)
    arrays = [np.broadcast_to(x, batch + x.shape[batch_rank:]) for x in operands]
    items = (call.arguments.unflatten([x[i] for x in arrays])[0] for i in np.ndindex(batch))
    causes = next(filter(None, map(operation.causes_of_nan, items)), [])
    stage = "" if isinstance(call.stage, Forward) else "the derivative of "
    return " ".join([f"{stage}jaxmps's {operation.name}.", *causes])


def _result_types(*operands: ShapedArray, call: StageCall, batch_rank: int) -> list[ShapedArray]:
    batch = batch_shape(operands, batch_rank)
    results = jax.tree.leaves(call.results(batch_rank, operands))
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
