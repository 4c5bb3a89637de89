"""The public functions."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import jax

from .._checks import Checker
from .arguments import Function, Packed, PureCall, with_state
from .costs import Limits, expected_limits
from .report import table
from .search import Search

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_Returned = Packed[tuple[object, object]]


def _require_function(check: Checker, function: object) -> None:
    if not callable(function):
        raise check.type_error(f"function must be callable; got {type(function).__name__}")


def _search(
    function: Function, limits: Limits | None, call: Packed[PureCall]
) -> tuple[Search, _Returned]:
    """And the types of the results."""

    def traced(call: Packed[PureCall]) -> _Returned:
        return Packed.of(call.unpacked().run(function))

    program, types = jax.make_jaxpr(traced, return_shape=True)(call)
    return Search(program, limits), types


def _accelerated(function: Function, limits: Limits | None, call: Packed[PureCall]) -> _Returned:
    search, types = _search(function, limits, call)
    results = search.replay().function()(*jax.tree.leaves(call))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def accelerate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The same function, with its norms and cross entropies replaced by jaxmps's where that pays.

    Apply it inside `jax.grad`: `jax.jit(jax.grad(jaxmps.accelerate(loss)))`. Values, gradients,
    the state of flax.nnx objects and random keys are the function's own, to rounding. `explain`
    shows what is replaced.

    Args:
        function: It is traced as by `jax.jit`, except that arguments and results other than arrays,
            such as flags and Python numbers, are passed as they are.
    """
    check = Checker("accelerate")
    _require_function(check, function)
    uncached = functools.partial(_accelerated, function)
    compiled = jax.jit(uncached, static_argnums=0, inline=True)

    @functools.wraps(function, updated=())
    def accelerated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        pure, write_back = PureCall.of((with_state(function), args, kwargs))
        call = Packed.of(pure)
        run = compiled if call.can_be_remembered else uncached
        result, changes = run(expected_limits(check.backend(None)), call).unpacked()
        write_back(changes)
        return cast(_Result, result)

    return accelerated


def explain(function: Callable[..., object], /, *args: object, **kwargs: object) -> str:
    """A table of what `accelerate` would replace in this call, what it would leave, and why.

    Nothing is computed or changed, and arrays may be given as `jax.ShapeDtypeStruct`s. The table is
    for people to read: its wording may change.
    """
    check = Checker("explain")
    _require_function(check, function)
    call = Packed.of(PureCall.of((with_state(function), args, kwargs))[0])
    return table(_search(function, expected_limits(check.backend(None)), call)[0].findings)
