"""The JAX rules that every operation shares: three primitives, which an `Operation` parameterises.

    forward(inputs) -> outputs, saved                 runs the forward kernels
    tangent(inputs, saved, tangents) -> tangents      linear; runs as plain JAX
    backward(inputs, saved, cotangents) -> gradients  the transpose of tangent; runs the kernels

So reverse mode uses the hand-written kernels, and forward mode works too. Higher derivatives come
from the reference. In every pytree here, a zero tangent or cotangent is None.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from .._backends.backend import Backend
from .._backends.choice import Request, choose_backend, lower_on_backend
from .._backends.cpu import CPU
from .cost import declare_cost
from .operation import Inputs, Operation, Outputs, Saved
from .partition import batch_spec, item_types, on_shards, split_as
from .primitive import (
    Lowered,
    Shaped,
    batch_shape,
    batched_primitive,
    lower_by_platform,
    map_items,
    operand_types,
    result_type,
    watched,
)
from .sharding import (
    call_with_auto_axes,
    mesh_of,
    shard_count,
    sharded_like,
    spec_of,
    vary_together,
)
from .target import Target

_Tree = TypeVar("_Tree")
_Tangents = Sequence[jax.Array | ad.Zero]


def _structure(tree: object) -> Any:
    """jaxlib's type stubs give a tree's structure no methods."""
    return jax.tree.structure(tree)


def _is_none(value: object) -> bool:
    return value is None


def _where(flags: object, tree: _Tree) -> _Tree:
    """The tree with None wherever `flags`, which has its form, has None or False."""
    return jax.tree.map(
        lambda flag, x: None if flag is None or flag is False else x, flags, tree, is_leaf=_is_none
    )


def _overlay(base: _Tree, changes: _Tree) -> _Tree:
    return jax.tree.map(
        lambda new, old: old if new is None else new, changes, base, is_leaf=_is_none
    )


def _floating(tree: _Tree) -> _Tree:
    return jax.tree.map(lambda y: y if jnp.issubdtype(y.dtype, jnp.inexact) else None, tree)


def _floating_outputs(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, saved: Saved, changes: Inputs
) -> Outputs:
    outputs = operation.resume(_overlay(inputs, changes), saved)
    return vary_together((_floating(outputs), inputs))[0]


@functools.lru_cache(maxsize=4096)
def _reference_types(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs
) -> tuple[Outputs, Saved]:
    """The other stages' types follow from these. Tracing their derivatives would take longer."""
    bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
    types = jax.eval_shape(operation.reference, bare)
    if not (mesh := mesh_of(inputs)).explicit_axes:
        return types
    return split_as(operation.partition(inputs)[1:3], types, mesh)


@dataclasses.dataclass(frozen=True)
class _Forward:
    operation: Operation[Any, Any, Any]
    save: bool

    def types(self, inputs: Hashable) -> object:
        outputs, saved = _reference_types(self.operation, inputs)
        return outputs, saved if self.save else None

    def wanted_names(self, inputs: object) -> set[str]:
        return set()

    def reference(self, inputs: object) -> object:
        outputs, saved = self.operation.reference(inputs)
        return outputs, saved if self.save else None

    def kernels(self, target: Target, inputs: object) -> object:
        outputs, saved = self.operation.forward(target, inputs, self.save)
        return outputs, saved if self.save else None


@dataclasses.dataclass(frozen=True)
class _Tangent:
    operation: Operation[Any, Any, Any]

    def types(self, inputs: Hashable, *_: object) -> object:
        return _floating(_reference_types(self.operation, inputs)[0])

    def reference(self, inputs: Inputs, saved: object, tangents: Inputs) -> object:
        function = functools.partial(_floating_outputs, self.operation, inputs, saved)
        return jax.jvp(function, (_where(tangents, inputs),), (tangents,))[1]


@dataclasses.dataclass(frozen=True)
class _Backward:
    operation: Operation[Any, Any, Any]
    wanted: tuple[bool, ...]  # for each leaf of the inputs

    def types(self, inputs: Hashable, *_: object) -> object:
        return _where(_structure(inputs).unflatten(self.wanted), inputs)

    def reference(self, inputs: Inputs, saved: object, cotangents: object) -> object:
        def function(varied: Inputs) -> object:
            return _where(cotangents, _floating_outputs(self.operation, inputs, saved, varied))

        wanted = _structure(inputs).unflatten(self.wanted)
        return jax.vjp(function, _where(wanted, inputs))[1](cotangents)[0]

    def kernels(self, target: Target, inputs: Inputs, saved: object, cotangents: object) -> object:
        wanted = self.wanted_names(inputs)
        found = self.operation.backward(target, inputs, saved, cotangents, wanted)
        return inputs._make(found[name] if name in wanted else None for name in inputs._fields)

    def wanted_names(self, inputs: object) -> set[str]:
        flags = _structure(inputs).unflatten(self.wanted)
        return {name for name, flag in flags._asdict().items() if flag}


_Stage = _Forward | _Tangent | _Backward


@dataclasses.dataclass(frozen=True)
class _Call:
    """A stage, with the structure of its arguments and the backend that was asked for."""

    stage: _Stage
    arguments: Any
    request: Request

    def reference(self, batch_rank: int, *leaves: jax.Array) -> object:
        if batch_rank == 0:
            return self.stage.reference(*self.arguments.unflatten(leaves))
        return map_items(functools.partial(self.reference, batch_rank - 1), leaves)

    def kernels(self, target: Target, batch_rank: int, *leaves: jax.Array) -> object:
        assert not isinstance(self.stage, _Tangent)
        if batch_rank == 0:
            return self.stage.kernels(target, *self.arguments.unflatten(leaves))
        item_target = target.mapped(*batch_shape(leaves, 1))
        return map_items(functools.partial(self.kernels, item_target, batch_rank - 1), leaves)

    def kernels_on_shards(self, target: Target, batch_rank: int, *leaves: jax.Array) -> object:
        """On an explicit mesh."""
        mesh, batch = mesh_of(leaves), batch_spec(leaves, batch_rank)
        given = self.arguments.unflatten(item_types(leaves, batch_rank))
        inputs, outputs, saved, across = self.stage.operation.partition(given[0])
        arguments = split_as((inputs, saved, outputs)[: len(given)], given, mesh)
        in_specs, out_specs = (
            [batch + spec_of(x) for x in jax.tree.leaves(types)]
            for types in (arguments, self.stage.types(*arguments))
        )
        local = dataclasses.replace(
            target,
            devices=target.devices // shard_count(mesh, mesh.explicit_axes),
            across=tuple(name for name in across if mesh.shape[name] > 1),
        )
        function = functools.partial(self.kernels, local, batch_rank)
        return on_shards(function, leaves, in_specs, out_specs, across)

    def fits_shards(self, batch_rank: int, operands: Sequence[Shaped]) -> bool:
        assert not isinstance(self.stage, _Tangent)
        inputs, *_ = self.arguments.unflatten(item_types(operands, batch_rank))
        return self.stage.operation.fits_shards(inputs, self.stage.wanted_names(inputs))

    def results(self, batch_rank: int, operands: Sequence[Shaped]) -> object:
        """The shapes, dtypes and shardings of one item's results."""
        return self.stage.types(*self.arguments.unflatten(item_types(operands, batch_rank)))


def _bind(stage: _Stage, arguments: object, request: Request, batch_rank: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(vary_together(arguments))
    call = _Call(stage, structure, request)
    results = _PRIMITIVES[type(stage)].bind(*leaves, call=call, batch_rank=batch_rank)
    return _structure(call.results(batch_rank, leaves)).unflatten(results)


def apply(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, backend: Request
) -> Outputs:
    """The operation's outputs, differentiable to any order."""
    return watched(_bind(_Forward(operation, False), (inputs,), backend)[0])


def apply_and_save(
    operation: Operation[Inputs, Outputs, Saved], inputs: Inputs, backend: Request
) -> tuple[Outputs, Saved]:
    """For a JVP rule that spans several operations: the outputs, and what `tangent` needs."""
    outputs, saved = _bind(_Forward(operation, True), (inputs,), backend)
    return watched(outputs), saved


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
    return _bind(_Tangent(operation), (inputs, saved, by_position), backend)


def _without_zeros(values: _Tangents) -> list[jax.Array | None]:
    return [None if isinstance(value, ad.Zero) else value for value in values]


def _with_zeros(primals: object, tangents: object) -> _Tangents:
    """One tangent for each leaf of `primals`, symbolic where `tangents` has None."""
    leaves, structure = jax.tree.leaves(primals), _structure(primals)
    return [
        ad.Zero(jax.typeof(primal).to_tangent_aval()) if t is None else t
        for primal, t in zip(leaves, structure.flatten_up_to(tangents), strict=True)
    ]


def _forward_jvp(
    primals: Sequence[jax.Array], tangents: _Tangents, *, call: _Call, batch_rank: int
) -> tuple[list[jax.Array], _Tangents]:
    assert isinstance(call.stage, _Forward)
    operation = call.stage.operation
    (inputs,) = call.arguments.unflatten(primals)
    (input_tangents,) = call.arguments.unflatten(_without_zeros(tangents))
    if not call.stage.save:
        varied = {name for name, t in input_tangents._asdict().items() if t is not None}
        operation = operation.anticipating(varied)
    outputs, saved = _bind(_Forward(operation, True), (inputs,), call.request, batch_rank)
    inputs, input_tangents = operation.linearized(inputs, outputs, input_tangents)
    arguments = (inputs, saved, input_tangents)
    output_tangents = _bind(_Tangent(operation), arguments, call.request, batch_rank)
    results = (outputs, saved if call.stage.save else None)
    no_tangents = jax.tree.map(lambda _: None, results[1])
    return jax.tree.leaves(results), _with_zeros(results, (output_tangents, no_tangents))


def _reference_jvp(
    primals: Sequence[jax.Array], tangents: _Tangents, *, call: _Call, batch_rank: int
) -> tuple[list[jax.Array], _Tangents]:
    def derivative(operands: tuple[list[jax.Array], list[jax.Array | None]]) -> list[jax.Array]:
        primals, nonzero = operands

        def function(changes: list[jax.Array]) -> list[jax.Array]:
            results = call.reference(batch_rank, *_overlay(primals, changes))
            return jax.tree.leaves(vary_together((results, primals))[0])

        return jax.jvp(function, (_where(nonzero, primals),), (nonzero,))[1]

    results = _PRIMITIVES[type(call.stage)].bind(*primals, call=call, batch_rank=batch_rank)
    operands = list(primals), _without_zeros(tangents)
    return results, call_with_auto_axes(derivative, operands, results, recompute=True)


def _sum_items(cotangent: jax.Array, operand: ShapedArray) -> jax.Array:
    """An operand that items share gets the sum of their cotangents."""
    pairs = enumerate(zip(cotangent.shape, operand.shape, strict=True))
    axes = [axis for axis, (size, own) in pairs if size != own]
    # Unlike lax's, this sum widens half precision.
    return sharded_like(cotangent.sum(axes, keepdims=True) if axes else cotangent, operand)


def _transpose(
    cotangents: _Tangents, *operands: jax.Array | ad.UndefinedPrimal, call: _Call, batch_rank: int
) -> list[jax.Array | None]:
    """The tangent and backward stages are each other's transposes."""
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    types = [x.aval if isinstance(x, ad.UndefinedPrimal) else x for x in operands]
    given = _structure(call.results(batch_rank, types)).unflatten(_without_zeros(cotangents))
    inputs, saved, _ = call.arguments.unflatten(operands)
    *_, is_wanted = call.arguments.unflatten(map(ad.is_undefined_primal, operands))
    stage: _Stage = _Tangent(call.stage.operation)
    if isinstance(call.stage, _Tangent):
        per_input = _structure(inputs).flatten_up_to(is_wanted)
        stage = _Backward(call.stage.operation, tuple(map(bool, per_input)))
    found = _bind(stage, (inputs, saved, given), call.request, batch_rank)
    wanted = iter(jax.tree.leaves(watched(_where(is_wanted, found))))
    return [
        _sum_items(next(wanted), x.aval) if isinstance(x, ad.UndefinedPrimal) else None
        for x in operands
    ]


def _transpose_forward(
    cotangents: _Tangents, *operands: jax.Array | ad.UndefinedPrimal, call: _Call, batch_rank: int
) -> list[jax.Array | None]:
    """The transpose of a linear function is its backward pass, at any point."""
    (unknown,) = call.arguments.unflatten(map(ad.is_undefined_primal, operands))
    names = [name for name, flag in unknown._asdict().items() if flag]
    if not call.stage.operation.is_linear_in(set(names)):
        raise ValueError(
            f"{call.stage.operation.title} cannot be transposed: it is not linear in "
            f"{' and '.join(names)}. For its derivative, use jax.vjp."
        )
    zeros = [
        ad.instantiate_zeros(ad.Zero(x.aval)) if isinstance(x, ad.UndefinedPrimal) else None
        for x in operands
    ]
    given = _without_zeros(cotangents)

    def function(varied: list[Any]) -> list[jax.Array | None]:
        arrays = _overlay(list(operands), varied)
        return _where(given, _PRIMITIVES[_Forward].bind(*arrays, call=call, batch_rank=batch_rank))

    return jax.vjp(function, zeros)[1](given)[0]


def _absorb(is_mapped: Sequence[bool], call: _Call) -> dict[str, Hashable] | None:
    """Only the forward stage can: under vmap, the backward stage owes each index its gradients."""
    if not isinstance(call.stage, _Forward):
        return None
    (flags,) = call.arguments.unflatten(is_mapped)
    mapped = {name for name, flag in flags._asdict().items() if flag}
    unmapped = {name for name, flag in flags._asdict().items() if flag is False}
    if (operation := call.stage.operation.absorbing(mapped, unmapped)) is None:
        return None
    return dict(call=dataclasses.replace(call, stage=_Forward(operation, call.stage.save)))


def _describe(*operands: jax.Array, call: _Call, batch_rank: int) -> str:
    """For the error under `jax.debug_nans`."""
    operation = call.stage.operation
    batch = batch_shape(operands, batch_rank)
    arrays = [np.broadcast_to(x, batch + x.shape[batch_rank:]) for x in operands]
    items = (call.arguments.unflatten([x[i] for x in arrays])[0] for i in np.ndindex(batch))
    causes = next(filter(None, map(operation.causes_of_nan, items)), [])
    stage = "" if isinstance(call.stage, _Forward) else "the derivative of "
    return " ".join([f"{stage}{operation.title}.", *causes])


def _result_types(*operands: ShapedArray, call: _Call, batch_rank: int) -> list[ShapedArray]:
    batch = batch_shape(operands, batch_rank)
    results = jax.tree.leaves(call.results(batch_rank, operands))
    spec = batch_spec(operands, batch_rank)
    return [result_type(operands, (*batch, *r.shape), r.dtype, spec + spec_of(r)) for r in results]


def _automatic_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA may spread a call over; shard_map's own axes are already split."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.ir.Value,
    call: _Call,
    batch_rank: int,
    platform: str | None,
) -> Lowered:
    is_explicit = bool(mesh_of(operand_types(ctx)).explicit_axes)

    def lower(function: Callable[..., object]) -> Lowered:
        def run(*leaves: jax.Array) -> list[jax.Array]:
            pairs = zip(jax.tree.leaves(function(*leaves)), ctx.avals_out, strict=True)
            return [sharded_like(result, aval) for result, aval in pairs]

        return mlir.lower_fun(run)(ctx, *operands)

    def reference(*leaves: jax.Array) -> list[jax.Array]:
        return call_with_auto_axes(
            lambda leaves: jax.tree.leaves(call.reference(batch_rank, *leaves)),
            leaves,
            ctx.avals_out,
        )

    def lower_kernels(backend: Backend | None) -> Lowered:
        target = Target(backend, _automatic_devices(ctx), is_on_cpu=platform == CPU.platform)
        kernels = call.kernels_on_shards if is_explicit else call.kernels
        return lower(functools.partial(kernels, target, batch_rank))

    # A tangent runs as plain JAX, so it is no reason to start a GPU.
    is_tangent = isinstance(call.stage, _Tangent)
    arrays = [] if is_tangent else [*operand_types(ctx), *ctx.avals_out]
    backend = choose_backend(call.request, platform, arrays)
    # With an empty array there is nothing to launch, and the results are constants.
    is_empty = any(0 in aval.shape for aval in operand_types(ctx))
    if is_tangent or is_empty or (backend is None and not call.stage.operation.IS_COMPOSITE):
        return lower(reference)
    if is_explicit and not call.fits_shards(batch_rank, operand_types(ctx)):
        return lower(reference)
    if backend is None:
        return lower_kernels(None)
    forward_flops, backward_flops = call.stage.operation.FLOPS
    declare_cost(ctx, arrays, forward_flops if isinstance(call.stage, _Forward) else backward_flops)
    return lower_on_backend(call.stage.operation.FAMILY, backend, call.request, lower_kernels)


def _define(name: str, jvp: Callable[..., tuple[list[jax.Array], _Tangents]]) -> Primitive:
    primitive = batched_primitive(name, _describe, _absorb)
    primitive.def_abstract_eval(_result_types)
    ad.primitive_jvps[primitive] = jvp
    lower_by_platform(primitive, _lower)
    return primitive


_PRIMITIVES: dict[type, Primitive] = {
    _Forward: _define("jaxmps_forward", _forward_jvp),
    _Tangent: _define("jaxmps_tangent", _reference_jvp),
    _Backward: _define("jaxmps_backward", _reference_jvp),
}
ad.primitive_transposes[_PRIMITIVES[_Forward]] = _transpose_forward
ad.primitive_transposes[_PRIMITIVES[_Tangent]] = _transpose
ad.primitive_transposes[_PRIMITIVES[_Backward]] = _transpose
