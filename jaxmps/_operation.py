"""The JAX rules that every operation shares: three primitives, which an `Operation` parameterises.

    forward(inputs) -> outputs, saved                 runs the forward kernels
    tangent(inputs, saved, tangents) -> tangents      linear; runs as plain JAX
    backward(inputs, saved, cotangents) -> gradients  the transpose of tangent; runs the kernels

So reverse mode uses the hand-written kernels, and forward mode works too. Higher derivatives come
from the reference.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ._runtime.backends import REFERENCE, choose_backend, lower_on_backend
from ._runtime.native import PLATFORMS
from ._runtime.primitive import batched_primitive, result_type
from ._runtime.target import Target
from ._sharding import vary_together


class Operation(abc.ABC):
    """A hashable description of a function of one item. Its methods take pytrees of arrays.

    An absent input, a zero tangent or cotangent, and a gradient that is not wanted are all None.
    """

    FAMILY: ClassVar[str]  # what warnings call it

    @abc.abstractmethod
    def reference(self, inputs: Any) -> tuple[Any, Any]:
        """The outputs, and what the backward kernels need saved, in plain JAX."""

    def resume(self, inputs: Any, saved: Any) -> Any:
        """The reference's outputs, for differentiating. A saved value is no constant, so an
        override that uses one must supply its derivatives."""
        return self.reference(inputs)[0]

    @abc.abstractmethod
    def forward(self, target: Target, inputs: Any, save: bool) -> tuple[Any, Any]:
        """The same from kernels. What is saved is ignored unless `save` is set."""

    @abc.abstractmethod
    def backward(
        self, target: Target, inputs: Any, saved: Any, cotangents: Any, wanted: Any
    ) -> Any:
        """The gradients, from kernels. `wanted` has the form of `inputs`, with bools or None."""


def _structure(tree: Any) -> Any:
    """jaxlib's type stubs give a tree's structure no methods."""
    return jax.tree.structure(tree)


def _is_none(value: Any) -> bool:
    return value is None


def _is_differentiable(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def _where(flags: Any, tree: Any) -> Any:
    """The tree with None wherever `flags`, which has its form, has None or False."""
    return jax.tree.map(
        lambda flag, x: None if flag is None or flag is False else x, flags, tree, is_leaf=_is_none
    )


def _overlay(base: Any, changes: Any) -> Any:
    return jax.tree.map(
        lambda new, old: old if new is None else new, changes, base, is_leaf=_is_none
    )


def _floating_outputs(operation: Operation, inputs: Any, saved: Any, changes: Any) -> Any:
    outputs = operation.resume(_overlay(inputs, changes), saved)
    outputs = jax.tree.map(lambda y: y if _is_differentiable(y) else None, outputs)
    return vary_together((outputs, inputs))[0]


@dataclasses.dataclass(frozen=True)
class _Forward:
    operation: Operation
    save: bool

    def reference(self, inputs: Any) -> Any:
        outputs, saved = self.operation.reference(inputs)
        return outputs, saved if self.save else None

    def kernels(self, target: Target, inputs: Any) -> Any:
        outputs, saved = self.operation.forward(target, inputs, self.save)
        return outputs, saved if self.save else None


@dataclasses.dataclass(frozen=True)
class _Tangent:
    operation: Operation

    def reference(self, inputs: Any, saved: Any, tangents: Any) -> Any:
        function = functools.partial(_floating_outputs, self.operation, inputs, saved)
        return jax.jvp(function, (_where(tangents, inputs),), (tangents,))[1]


@dataclasses.dataclass(frozen=True)
class _Backward:
    operation: Operation
    wanted: tuple[bool, ...]  # for each leaf of the inputs

    def reference(self, inputs: Any, saved: Any, cotangents: Any) -> Any:
        def function(varied: Any) -> Any:
            return _where(cotangents, _floating_outputs(self.operation, inputs, saved, varied))

        wanted = _structure(inputs).unflatten(self.wanted)
        return jax.vjp(function, _where(wanted, inputs))[1](cotangents)[0]

    def kernels(self, target: Target, inputs: Any, saved: Any, cotangents: Any) -> Any:
        wanted = _structure(inputs).unflatten(self.wanted)
        return _where(wanted, self.operation.backward(target, inputs, saved, cotangents, wanted))


@dataclasses.dataclass(frozen=True)
class _Call:
    """A stage, with the structure of its arguments and the backend that was asked for."""

    stage: Any
    arguments: Any
    backend: str | None

    def reference(self, batch_rank: int, *leaves: jax.Array) -> Any:
        function = self.stage.reference
        for _ in range(batch_rank):
            function = jax.vmap(function)
        return function(*self.arguments.unflatten(leaves))

    def kernels(self, target: Target, batch_rank: int, *leaves: jax.Array) -> Any:
        if batch_rank == 0:
            return self.stage.kernels(target, *self.arguments.unflatten(leaves))
        item_target = target.mapped(leaves[0].shape[0])
        return jax.vmap(functools.partial(self.kernels, item_target, batch_rank - 1))(*leaves)

    def results(self, batch_rank: int, operands: Sequence[Any]) -> Any:
        """The shapes and types of one item's results."""
        return _item_results(self, tuple((x.shape[batch_rank:], x.dtype) for x in operands))


@functools.lru_cache(maxsize=4096)
def _item_results(call: _Call, operands: tuple[Any, ...]) -> Any:
    types = [jax.ShapeDtypeStruct(*operand) for operand in operands]
    return jax.eval_shape(functools.partial(call.reference, 0), *types)


def _bind(stage: Any, arguments: Any, backend: str | None, batch_rank: int = 0) -> Any:
    leaves, structure = jax.tree.flatten(vary_together(arguments))
    call = _Call(stage, structure, backend)
    results = _PRIMITIVES[type(stage)].bind(*leaves, call=call, batch_rank=batch_rank)
    return _structure(call.results(batch_rank, leaves)).unflatten(results)


def apply(operation: Operation, inputs: Any, backend: str | None) -> Any:
    """The operation's outputs, differentiable to any order."""
    return _bind(_Forward(operation, False), (inputs,), backend)[0]


def apply_and_save(operation: Operation, inputs: Any, backend: str | None) -> tuple[Any, Any]:
    """For a JVP rule that spans several operations: the outputs, and what `tangent` needs."""
    return _bind(_Forward(operation, True), (inputs,), backend)


def tangent(
    operation: Operation, inputs: Any, saved: Any, tangents: Any, backend: str | None
) -> Any:
    """The tangents of the floating outputs. Reverse mode turns this into the backward kernels."""
    return _bind(_Tangent(operation), (inputs, saved, tangents), backend)


def _without_zeros(values: Sequence[Any]) -> list[Any]:
    return [None if type(value) is ad.Zero else value for value in values]


def _with_zeros(primals: Any, tangents: Any) -> list[Any]:
    """One tangent for each leaf of `primals`, symbolic where `tangents` has None."""
    leaves, structure = jax.tree.leaves(primals), _structure(primals)
    return [
        ad.Zero(jax.typeof(primal).to_tangent_aval()) if t is None else t
        for primal, t in zip(leaves, structure.flatten_up_to(tangents), strict=True)
    ]


def _forward_jvp(primals: Any, tangents: Any, *, call: _Call, batch_rank: int) -> Any:
    operation = call.stage.operation
    (inputs,) = call.arguments.unflatten(primals)
    (input_tangents,) = call.arguments.unflatten(_without_zeros(tangents))
    outputs, saved = _bind(_Forward(operation, True), (inputs,), call.backend, batch_rank)
    arguments = (inputs, saved, input_tangents)
    output_tangents = _bind(_Tangent(operation), arguments, call.backend, batch_rank)
    results = (outputs, saved if call.stage.save else None)
    no_tangents = jax.tree.map(lambda _: None, results[1])
    return jax.tree.leaves(results), _with_zeros(results, (output_tangents, no_tangents))


def _reference_jvp(primals: Any, tangents: Any, *, call: _Call, batch_rank: int) -> Any:
    tangents = _without_zeros(tangents)
    varied = _where(tangents, list(primals))

    def function(changes: Any) -> Any:
        results = call.reference(batch_rank, *_overlay(list(primals), changes))
        return jax.tree.leaves(vary_together((results, primals))[0])

    results = _PRIMITIVES[type(call.stage)].bind(*primals, call=call, batch_rank=batch_rank)
    return results, jax.jvp(function, (varied,), (tangents,))[1]


def _transpose(cotangents: Any, *operands: Any, call: _Call, batch_rank: int) -> list[Any]:
    """The tangent and backward stages are each other's transposes."""
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(operands)
    types = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
    given = _structure(call.results(batch_rank, types)).unflatten(_without_zeros(cotangents))
    inputs, saved, _ = call.arguments.unflatten(operands)
    *_, is_wanted = call.arguments.unflatten(map(ad.is_undefined_primal, operands))
    stage: Any = _Tangent(call.stage.operation)
    if isinstance(call.stage, _Tangent):
        per_input = _structure(inputs).flatten_up_to(is_wanted)
        stage = _Backward(call.stage.operation, tuple(map(bool, per_input)))
    found = _bind(stage, (inputs, saved, given), call.backend, batch_rank)
    wanted = iter(jax.tree.leaves(_where(is_wanted, found)))
    return [next(wanted) if ad.is_undefined_primal(x) else None for x in operands]


def _result_types(*operands: Any, call: _Call, batch_rank: int) -> list[Any]:
    batch = operands[0].shape[:batch_rank]
    results = jax.tree.leaves(call.results(batch_rank, operands))
    return [result_type(operands, (*batch, *r.shape), r.dtype) for r in results]


def _automatic_devices(context: Any) -> int:
    """How many devices XLA may spread a call over; shard_map's own axes are already split."""
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def _lower(ctx: Any, *operands: Any, call: _Call, batch_rank: int, platform: str | None) -> Any:
    # A tangent runs as plain JAX, so it is no reason to start a GPU.
    arrays = [] if isinstance(call.stage, _Tangent) else [*ctx.avals_in, *ctx.avals_out]
    lower = functools.partial(_lower_for, ctx, operands, call, batch_rank)
    backend = choose_backend(call.backend, platform, arrays)
    return lower_on_backend(call.stage.operation.FAMILY, backend, call.backend is None, lower)


def _lower_for(ctx: Any, operands: Any, call: _Call, batch_rank: int, backend: str) -> Any:
    # With an empty array there is nothing to launch, and the results are constants.
    is_empty = any(0 in aval.shape for aval in ctx.avals_in)
    if backend == REFERENCE or is_empty or isinstance(call.stage, _Tangent):
        function = functools.partial(call.reference, batch_rank)
    else:
        target = Target(backend, _automatic_devices(ctx.module_context.axis_context))
        function = functools.partial(call.kernels, target, batch_rank)
    return mlir.lower_fun(lambda *leaves: jax.tree.leaves(function(*leaves)))(ctx, *operands)


def _define(name: str, jvp: Any) -> Primitive:
    primitive = batched_primitive(name)
    primitive.def_abstract_eval(_result_types)
    ad.primitive_jvps[primitive] = jvp
    for platform in {None, *(platform for platform, _ in PLATFORMS.values())}:
        mlir.register_lowering(primitive, functools.partial(_lower, platform=platform), platform)
    return primitive


_PRIMITIVES: dict[type, Primitive] = {
    _Forward: _define("jaxmps_forward", _forward_jvp),
    _Tangent: _define("jaxmps_tangent", _reference_jvp),
    _Backward: _define("jaxmps_backward", _reference_jvp),
}
ad.primitive_transposes[_PRIMITIVES[_Tangent]] = _transpose
ad.primitive_transposes[_PRIMITIVES[_Backward]] = _transpose
