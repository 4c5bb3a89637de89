"""Delays the choice between the original code and its replacement until we know how it is used.

The replacement has backward kernels, which only a first derivative in reverse mode runs. Forward
mode and higher derivatives are faster with the original, as the user wrote it. A call is traced
before any of that is known, so one primitive holds both versions, and each transformation narrows
the choice:

    no transformation        whichever version is faster without a derivative
    JVP                      the JVP of the original, for now
    JVP, then partial eval   the replacement, since this is how reverse mode begins
    any further JVP          the original

`jax.custom_jvp` cannot do this: its rule is not told whether it serves reverse mode.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import AbstractValue, ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from .._jax.primitive import Axis, Lowered, refuse_jet
from .._jax.stages import auto_mesh_size

_Arrays = Sequence[jax.Array]
Version = Callable[..., _Arrays]


@dataclasses.dataclass(frozen=True, eq=False)
class _Choice:
    """Versions of one function, which give the same results from the same operands."""

    evaluated: Version  # runs if the call is lowered with no further transformation
    original: Version
    # Whether the kernels avoid gathering the operands on an Auto mesh of that many devices.
    keeps_splits: Callable[[int], bool]
    replacement: Version | None = None  # None once the call has been differentiated
    reverse_mode: Version | None = None  # set for a JVP, until partial evaluation splits it
    fixed: frozenset[int] = frozenset()  # the operands that only the original can differentiate

    def __repr__(self) -> str:
        return "jaxmps.accelerate"

    def transformed(self, transform: Callable[[Version], Version]) -> "_Choice":
        replacement, reverse_mode = (
            version and transform(version) for version in (self.replacement, self.reverse_mode)
        )
        evaluated, original = transform(self.evaluated), transform(self.original)
        return _Choice(
            evaluated, original, self.keeps_splits, replacement, reverse_mode, self.fixed
        )


_choice_p = core.Primitive("jaxmps_choice_by_use")
# Used instead when `reverse_mode` is set. Only this primitive has partial evaluation rules.
_jvp_p = core.Primitive("jaxmps_choice_of_jvp")


def _bind(operands: _Arrays, choice: _Choice) -> list[jax.Array]:
    return (_jvp_p if choice.reverse_mode else _choice_p).bind(*operands, choice=choice)


def choice_by_use(
    operands: _Arrays,
    original: Version,
    replacement: Version,
    needs_gradient: bool,
    keeps_splits: Callable[[int], bool],
    fixed: frozenset[int],
) -> list[jax.Array]:
    """Calls one of two versions, which must be pure, agree in types, and close over no tracer.

    `needs_gradient` says that the replacement is faster only if it is differentiated.
    """
    # Trace both now, since JAX's configuration may have changed by the time that one is chosen.
    original, replacement = (
        core.jaxpr_as_fun(jax.make_jaxpr(version)(*operands)) for version in (original, replacement)
    )
    # This is dead code, which is never compiled. It lets `checkify` see the original operations.
    original(*lax.stop_gradient(operands))
    evaluated = original if needs_gradient else replacement
    return _bind(operands, _Choice(evaluated, original, keeps_splits, replacement, fixed=fixed))


def _with_respect_to(version: Version, operands: _Arrays, varied: Sequence[int]) -> Version:
    """Returns the version as a function of only the operands at the `varied` indices."""

    def function(*arrays: jax.Array) -> _Arrays:
        given = dict(zip(varied, arrays, strict=True))
        return version(*(given.get(place, operand) for place, operand in enumerate(operands)))

    return function


def _floats(arrays: _Arrays) -> list[jax.Array]:
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]


def _jvp(
    primals: _Arrays, tangents: Sequence[jax.Array | ad.Zero], choice: _Choice
) -> tuple[_Arrays, Sequence[jax.Array | ad.Zero]]:
    given = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}
    varied, count = [*given], len(primals)

    def original_jvp(*operands: jax.Array) -> list[jax.Array]:
        """Maps primals and tangents to the results, and the tangents of the float results."""
        function = _with_respect_to(choice.original, operands[:count], varied)
        results, tangents = jax.jvp(function, [operands[i] for i in varied], [*operands[count:]])
        return [*results, *_floats(tangents)]

    def reverse_mode(*operands: jax.Array) -> list[jax.Array]:
        """The same JVP from the kernels. Both halves keep the original, for second derivatives."""
        assert choice.replacement
        primals = operands[:count]
        function = _with_respect_to(choice.replacement, primals, varied)
        results, linear = jax.linearize(function, *(primals[i] for i in varied))
        residuals, structure = jax.tree.flatten(linear)
        own, outputs = len(operands), len(results)

        def kernel_tangents(*arrays: jax.Array) -> list[jax.Array]:
            return _floats(jax.tree.unflatten(structure, arrays[own:])(*arrays[count:own]))

        keeps = choice.keeps_splits
        of_results = _Choice(lambda *a: a[count:], lambda *a: choice.original(*a[:count]), keeps)
        of_tangents = _Choice(kernel_tangents, lambda *a: original_jvp(*a[:own])[outputs:], keeps)
        return _bind([*primals, *results], of_results) + _bind([*operands, *residuals], of_tangents)

    operands = [*primals, *given.values()]
    of_jvp = _Choice(original_jvp, original_jvp, choice.keeps_splits, reverse_mode=reverse_mode)
    has_kernels = choice.replacement and choice.fixed.isdisjoint(varied)
    found = _bind(operands, of_jvp) if has_kernels else original_jvp(*operands)
    # `found` has the results, followed by one tangent for each float result.
    outputs = len(found) - len(_floats(found)) // 2
    results, rest = found[:outputs], iter(found[outputs:])
    return results, [
        next(rest) if _floats([y]) else ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results
    ]


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: jax.Array, choice: _Choice
) -> list[jax.Array | None]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(operands) if i not in linear}
    given = {i: ct for i, ct in enumerate(cotangents) if not isinstance(ct, ad.Zero)}
    # The versions outlive this call, so they close over indices and types, but no arrays.
    known_places, used, count = [*known], [*given], len(operands)

    def transposed(version: Version) -> Version:
        def gradients(*arrays: jax.Array) -> _Arrays:
            def used_results(*tangents: jax.Array) -> list[jax.Array]:
                every = dict(zip([*linear, *known_places], (*tangents, *arrays), strict=False))
                results = version(*(every[place] for place in range(count)))
                return [results[place] for place in used]

            pull_back = jax.linear_transpose(used_results, *linear.values())
            return pull_back([*arrays[len(known_places) :]])

        return gradients

    if not given:
        return [None] * count
    found = _bind([*known.values(), *given.values()], choice.transformed(transposed))
    return [*map(dict(zip(linear, found, strict=True)).get, range(count))]


def _split(trace: jax.core.Trace, *operands: jax.Array, choice: _Choice) -> _Arrays:
    assert choice.reverse_mode
    with core.set_current_trace(trace):
        return choice.reverse_mode(*operands)


def _split_in_checkpoint(
    policy: Callable[..., bool],
    unknown: Sequence[bool],
    instantiated: Sequence[bool],
    equation: core.JaxprEqn,
) -> tuple[
    core.JaxprEqn | None, core.JaxprEqn | None, Sequence[bool], Sequence[bool], list[core.Var]
]:
    """`jax.checkpoint` has its own partial evaluation. This delegates to its rule for `jit`."""
    function = jax.jit(equation.params["choice"].reverse_mode)
    with equation.ctx.manager:
        (call,) = jax.make_jaxpr(function)(*(atom.aval for atom in equation.invars)).eqns
    call = equation.replace(primitive=call.primitive, params=call.params)
    rule = partial_eval.partial_eval_jaxpr_custom_rules[call.primitive]
    return rule(policy, unknown, instantiated, call)


def _batched_results(
    vmap: Callable[[Version], Version], version: Version, operands: _Arrays
) -> list[bool]:
    """Returns, for each of the version's results, whether vmap batches it."""
    flags: list[bool] = []
    probe = jax.custom_batching.custom_vmap(lambda results: results)

    @probe.def_vmap
    def note(size: int, mapped: list[list[bool]], results: _Arrays) -> tuple[_Arrays, list[bool]]:
        flags.extend(mapped[0])
        return results, mapped[0]

    results = jax.eval_shape(vmap(lambda *arrays: probe([*version(*arrays)])), *operands)
    return flags or [False] * len(results)


def _batch(
    axis: Axis, operands: _Arrays, places: Sequence[int | None], choice: _Choice
) -> tuple[list[jax.Array], list[int | None]]:
    """Batches only the results that the original batches, since `jax.jacfwd` relies on that."""
    vmap = functools.partial(
        jax.vmap, in_axes=tuple(places), axis_name=axis.name, axis_size=axis.size
    )
    are_mapped = _batched_results(vmap, choice.original, operands)

    def mapped(version: Version) -> Version:
        def results(*arrays: jax.Array) -> list[jax.Array]:
            is_known = all(are_mapped) or version is choice.original
            own = are_mapped if is_known else _batched_results(vmap, version, arrays)
            out_axes = [0 if any(pair) else None for pair in zip(are_mapped, own, strict=True)]
            found = vmap(lambda *arrays: [*version(*arrays)], out_axes=out_axes)(*arrays)
            # A kernel batches all its results if any operand is batched. Drop the extra copies.
            triples = zip(found, own, are_mapped, strict=True)
            return [y[0] if is_own and not wanted else y for y, is_own, wanted in triples]

        return results

    return _bind(operands, choice.transformed(mapped)), [0 if m else None for m in are_mapped]


def _result_types(
    *operands: ShapedArray, choice: _Choice
) -> tuple[Sequence[AbstractValue], core.Effects]:
    """Returns the effects too, since JAX counts the use of a named axis as one."""
    program = jax.make_jaxpr(choice.evaluated)(*operands)
    return program.out_avals, program.effects


def _lower(ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, choice: _Choice) -> Lowered:
    # A mesh that appears only in `jax.jit`'s `in_shardings` or `out_shardings` is first seen here.
    devices = auto_mesh_size(ctx)
    version = choice.evaluated if devices == 1 or choice.keeps_splits(devices) else choice.original
    return mlir.lower_fun(version)(ctx, *operands)


for _primitive in (_choice_p, _jvp_p):
    _primitive.multiple_results = True
    _primitive.def_impl(lambda *operands, choice: [*choice.evaluated(*operands)])
    _primitive.def_effectful_abstract_eval(_result_types)
    ad.primitive_jvps[_primitive] = _jvp
    batching.fancy_primitive_batchers[_primitive] = _batch
    mlir.register_lowering(_primitive, _lower)
    refuse_jet(_primitive)
ad.primitive_transposes[_choice_p] = _transpose
partial_eval.custom_partial_eval_rules[_jvp_p] = _split
partial_eval.partial_eval_jaxpr_custom_rules[_jvp_p] = _split_in_checkpoint  # type: ignore[assignment]
