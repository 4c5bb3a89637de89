"""The public functions."""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import ParamSpec, TypeVar, cast

import jax
from jax import lax

from .._checks import Checker
from .arguments import CallResults, Crossing, Function, PureCall, Static
from .costs import Limits, expected_limits
from .nnx_state import is_nnx_object, update_context
from .report import table
from .search import Search
from .snapshots import CanChange, snapshot_of_function

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_Packed = tuple[Static[CallResults], Sequence[jax.Array]]

# Outside `jax.jit`, a function is compiled for this many sets of arguments that are not arrays. A
# number that changes with each call would otherwise cost a compilation, and its memory, each time.
_MOST_PROGRAMS = 8


def _require_function(check: Checker, function: object) -> None:
    if not callable(function):
        raise check.type_error(f"function must be callable; got {type(function).__name__}")


def _search(
    check: Checker,
    function: Function,
    limits: Limits | None,
    static: Static[PureCall],
    arrays: Sequence[jax.Array],
) -> tuple[Search, Static[CallResults]]:
    def traced(arrays: Sequence[jax.Array]) -> _Packed:
        return Static.split(static.joined(arrays).run(check, function))

    program, (of_results, _) = jax.make_jaxpr(traced, return_shape=True)(arrays)
    return Search(program, limits), of_results


def _accelerated(
    check: Checker,
    function: Function,
    limits: Limits | None,
    static: Static[PureCall],
    arrays: Sequence[jax.Array],
) -> _Packed:
    search, of_results = _search(check, function, limits, static, arrays)
    return of_results, search.replay().function()(*arrays)


def _is_under_another_interpreter(arguments: object) -> bool:
    """Interpreters such as `jet` and quax have rules for JAX's operations, but none for ours."""
    kinds = {type(leaf) for leaf in jax.tree.leaves(arguments, is_nnx_object)}
    tracers = (kind for kind in kinds if issubclass(kind, jax.core.Tracer))
    return any(not kind.__module__.startswith("jax._") for kind in tracers)


def _is_being_staged() -> bool:
    """Under `jax.jit`, and in the body of a loop, even an operation on no arrays is traced."""
    return isinstance(lax.iota("int32", 0), jax.core.Tracer)


class _Accelerated:
    def __init__(self, check: Checker, function: Function) -> None:
        self._check, self._function = check, function
        self._traced = functools.partial(_accelerated, check, function)
        self._compiled = jax.jit(self._traced, static_argnums=(0, 1))
        self._keys: set[Hashable] = set()
        self._has_warned = False

    def _key_for(self, call: Crossing) -> Static[PureCall] | str:
        """Gives the call's cache key, or the reason why no compiled program can serve it."""
        try:
            more = None if call.has_function else snapshot_of_function(self._function)
            static = call.static.with_key(more)
        except CanChange as error:
            return f"{error} could change between calls"
        if static.key not in self._keys and len(self._keys) >= _MOST_PROGRAMS:
            return f"its non-array arguments have had over {_MOST_PROGRAMS} different values"
        self._keys.add(static.key)
        return static

    def __call__(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        is_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if is_disabled or _is_under_another_interpreter((self._function, args, kwargs)):
            return self._function(*args, **kwargs)
        limits = expected_limits(self._check.backend(None))
        with update_context():
            call = Crossing(self._function, args, kwargs)
            # An outer trace is compiled and cached as a whole, so there nothing is remembered.
            is_staged = _is_being_staged()
            static = call.static if is_staged else self._key_for(call)
            if not isinstance(static, str):
                run = self._traced if is_staged else self._compiled
                of_results, arrays = run(limits, static, call.arrays)
                return call.finish(of_results.joined(arrays))
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"jaxmps.accelerate: some calls run as written, because {static}. Call the "
                "function under jax.jit, or pass what changes as an array or an nnx object.",
                RuntimeWarning,
                stacklevel=3,
            )
        return self._function(*args, **kwargs)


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
    run = _Accelerated(check, function)

    @functools.wraps(function, updated=())
    def accelerated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return cast(_Result, run(args, kwargs))

    return accelerated


def explain(function: Callable[..., object], /, *args: object, **kwargs: object) -> str:
    """A table of what `accelerate` would replace in this call, what it would leave, and why.

    Nothing is computed or changed, and arrays may be given as `jax.ShapeDtypeStruct`s. The table is
    for people to read: its wording may change.
    """
    check = Checker("explain")
    _require_function(check, function)
    limits = expected_limits(check.backend(None))
    with update_context():
        call = Crossing(function, args, kwargs)
        return table(_search(check, function, limits, call.static, call.arrays)[0].findings)
