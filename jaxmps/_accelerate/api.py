"""The public `accelerate` and `explain`.

`accelerate` traces a function (arguments.py), turns the jaxpr into a graph (graph.py), finds the
*sites* that a jaxmps function could compute (search.py), and evaluates the graph again with those
sites replaced (replay.py). `explain` stops after the search, and prints what it found.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import ParamSpec, TypeVar, cast

import jax
from jax import lax

from .._checks import Checker
from .._policy import DEVICE_RULES, Rules, expected_rules
from .arguments import (
    CallResults,
    NotCacheableError,
    PackedCall,
    PureCall,
    Static,
    snapshot_of_function,
    trace,
)
from .gradients import advice_on_gradient
from .memory import temporary_memory
from .mutations import CallParts, Function
from .nnx_state import is_nnx_object, update_context
from .report import table
from .search import Search

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


# Outside `jax.jit`, a function is compiled for at most this many sets of non-array arguments.
# Otherwise a Python number that changes with each call would cost a compilation every time.
_MAX_PROGRAMS = 8


# Unlike an ordinary context variable, this is part of `jax.jit`'s cache key.
_assumed_device = jax.make_user_context(None)


def _rules(check: Checker) -> Rules | None:
    device = _assumed_device.value
    return DEVICE_RULES[device] if device else expected_rules(check.backend(None))


def _require_function(check: Checker, function: object) -> None:
    if not callable(function):
        raise check.type_error(f"function must be callable; got {type(function).__name__}")


def _is_under_another_interpreter(arguments: CallParts) -> bool:
    """Interpreters such as `jet` and quax have rules for JAX's operations, but none for ours."""
    kinds = {type(leaf) for leaf in jax.tree.leaves(arguments, is_nnx_object)}
    tracers = (kind for kind in kinds if issubclass(kind, jax.core.Tracer))
    return any(not kind.__module__.startswith("jax._") for kind in tracers)


def _is_being_staged() -> bool:
    """Whether we are under `jax.jit` or in a loop body, where even constants are traced."""
    return isinstance(lax.iota("int32", 0), jax.core.Tracer)


class _Accelerated:
    def __init__(self, check: Checker, function: Function) -> None:
        self._advice: str | None = None  # set if the function turns out to take its own gradient

        def _accelerated(
            rules: Rules | None, static: Static[PureCall], arrays: Sequence[jax.Array]
        ) -> tuple[Static[CallResults], Sequence[jax.Array]]:
            program, results = trace(check, function, static, arrays)
            search = Search(program, rules)
            self._advice = self._advice or advice_on_gradient(search.graph)
            return results, search.replay().function()(*arrays)

        self._check, self._function = check, function
        self._traced, self._compiled = _accelerated, jax.jit(_accelerated, static_argnums=(0, 1))
        self._keys: set[Hashable] = set()
        self._warned: set[str] = set()

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(f"jaxmps.accelerate: {message}", RuntimeWarning, stacklevel=4)

    def _key_for(self, call: PackedCall) -> Static[PureCall] | str:
        """Returns the call's cache key, or the reason why the call cannot be cached."""
        try:
            more = None if call.has_function else snapshot_of_function(self._function)
            static = call.static.with_key(more)
        except NotCacheableError as error:
            return f"{error} could change between calls"
        if static.key not in self._keys and len(self._keys) >= _MAX_PROGRAMS:
            return f"its non-array arguments have had over {_MAX_PROGRAMS} different values"
        self._keys.add(static.key)
        return static

    def __call__(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        is_disabled = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if is_disabled or _is_under_another_interpreter((self._function, args, kwargs)):
            return self._function(*args, **kwargs)
        rules = _rules(self._check)
        with update_context():
            call = PackedCall(self._function, args, kwargs)
            # Under an outer `jit`, that `jit` does the compiling and caching.
            is_staged = _is_being_staged()
            static = call.static if is_staged else self._key_for(call)
            if not isinstance(static, str):
                run = self._traced if is_staged else self._compiled
                results, arrays = run(rules, static, call.arrays)
                if self._advice:
                    self._warn_once("gradient", self._advice)
                return call.finish(results.with_arrays(arrays))
        self._warn_once(
            "cache",
            f"some calls run as written, because {static}. Call the function under jax.jit, or "
            "pass what changes as an array or an nnx object.",
        )
        return self._function(*args, **kwargs)


def accelerate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Returns the function with faster norms, activations, cross entropies and image layers.

    Apply it inside `jax.grad`: `jax.jit(jax.grad(jaxmps.accelerate(loss)))`. Values, gradients,
    the state of flax.nnx objects and random keys are the same as the original's, up to
    rounding. `explain` shows what is replaced.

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


def _with_axes(names: Sequence[str], function: Callable[..., _Result]) -> Callable[..., _Result]:
    """Binds each named axis, with a size of 1."""
    for name in names:
        function = jax.vmap(function, in_axes=None, axis_name=name, axis_size=1)
    return function


def explain(
    function: Callable[..., object],
    /,
    *args: object,
    measure_memory: bool = False,
    **kwargs: object,
) -> str:
    """Returns a table of what `accelerate` would and would not replace in this call, and why.

    Nothing is computed or changed, and arrays may be given as `jax.ShapeDtypeStruct`s. If the
    function uses a named axis of a `pmap`, `shard_map` or `vmap`, pass one device's arrays. The
    table is for people to read: its wording may change.

    Args:
        measure_memory: Whether to end with the temporary memory of the function and its gradient,
            without and with `accelerate`. This compiles both, for JAX's default device.
    """
    check = Checker("explain")
    _require_function(check, function)
    rules = _rules(check)
    lines: list[str] = []
    names: list[str] = []

    def describe(call: PackedCall) -> None:
        program, _ = trace(check, function, call.static, call.arrays)
        search = Search(program, rules)
        lines.append(table(search.findings))
        if advice := advice_on_gradient(search.graph):
            lines.append(f"Note: {advice}")
        if measure_memory:
            bind = functools.partial(_with_axes, names)
            lines.append(temporary_memory(program, search.replay(), call, bind))

    while not lines:
        try:
            with update_context():
                call = PackedCall(function, args, kwargs)
                jax.eval_shape(_with_axes(names, functools.partial(describe, call)))
        except NameError as error:
            # Only JAX's error tells which named axes the function expects.
            unbound = re.search(r"unbound axis name: ([^\s.]+)", str(error))
            if not unbound or unbound[1] in names:
                raise
            names.append(unbound[1])
    return "\n".join(lines)


@contextlib.contextmanager
def assume_device(device: str) -> Iterator[None]:
    """Within this context, `explain` and `accelerate` choose their sites as on that device.

    So a laptop can show what a GPU would get. The program still runs where JAX puts it.

    Args:
        device: "cpu", "cuda", "metal" or "mps", which stands for the released jax-mps.
    """
    with _assumed_device(Checker("assume_device").choice("device", device, DEVICE_RULES)):
        yield
