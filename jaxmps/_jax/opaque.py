"""The primitive for a call whose kernel we know nothing about: no reference, and no derivative."""

import abc
import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, mlir

from .._backends.backend import Backend, CompileError
from .._backends.choice import Request, lower_on_backend, user_kernel_backend
from .primitive import (
    Lowered,
    define_batching,
    lower_by_platform,
    new_primitive,
    operand_types,
    result_type,
)
from .workarounds import show_to_checkify


class OpaqueCall(abc.ABC):
    """A hashable description of one call."""

    request: Request

    @property
    @abc.abstractmethod
    def title(self) -> str:
        """What warnings call it."""

    @abc.abstractmethod
    def result_types(self) -> list[jax.ShapeDtypeStruct]: ...

    @abc.abstractmethod
    def run(self, backend: Backend, *operands: jax.Array) -> list[jax.Array]: ...

    @abc.abstractmethod
    def no_backend_error(self) -> Exception: ...

    @abc.abstractmethod
    def no_derivative_error(self) -> Exception: ...

    @abc.abstractmethod
    def compile_error(self, backend: Backend, log: str) -> Exception: ...

    def __call__(self, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        # JAX takes a call's device and mesh from its operands, so it needs one.
        return show_to_checkify(_opaque_p.bind(*(inputs or [jnp.zeros((), jnp.uint8)]), call=self))


_opaque_p = new_primitive("jaxmps_metal_kernel", lambda *_, call: call.title)


@_opaque_p.def_abstract_eval
def _result_types(*operands: ShapedArray, call: OpaqueCall) -> list[ShapedArray]:
    return [result_type(operands, result.shape, result.dtype) for result in call.result_types()]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], call: OpaqueCall
) -> list[jax.Array]:
    """One launch per element, so that mapped arrays stay aligned and the others are shared."""
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}
    return jax.lax.map(lambda one: call([one.get(i, x) for i, x in enumerate(operands)]), mapped)


def _refuse_derivative(primals: object, tangents: object, call: OpaqueCall) -> NoReturn:
    raise call.no_derivative_error()


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: OpaqueCall, platform: str | None
) -> Lowered:
    def lower(backend: Backend) -> Lowered:
        return mlir.lower_fun(functools.partial(call.run, backend))(ctx, *operands)

    backend = user_kernel_backend(call.request, platform, [*operand_types(ctx), *ctx.avals_out])
    if backend is None:
        raise call.no_backend_error()
    try:
        return lower_on_backend(call.title, backend, call.request, lower)
    except CompileError as refusal:
        raise call.compile_error(backend, refusal.reason) from None


define_batching(_opaque_p, _batch)
ad.primitive_jvps[_opaque_p] = _refuse_derivative
lower_by_platform(_opaque_p, _lower)
