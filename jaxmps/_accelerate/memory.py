"""Measures for `explain` how much temporary memory `accelerate` saves."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from .arguments import PackedCall
from .graph import Program
from .replay import Replay

_Function = Callable[..., Sequence[jax.Array]]


def _is_float(array: jax.Array) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jnp.floating)


def _with_gradient(function: _Function, varied: Sequence[int]) -> _Function:
    """Differentiates the first result, if it is one number. The others are like `has_aux`'s."""

    def step(*arrays: jax.Array) -> Sequence[jax.Array]:
        def loss(own: dict[int, jax.Array]) -> tuple[jax.Array, Sequence[jax.Array]]:
            results = function(*(own.get(place, array) for place, array in enumerate(arrays)))
            return results[0], results

        return jax.tree.leaves(jax.grad(loss, has_aux=True)({i: arrays[i] for i in varied}))

    return step


def temporary_memory(
    program: Program, replay: Replay, call: PackedCall, bind: Callable[[_Function], _Function]
) -> str:
    """Returns a sentence. `bind` gives a function the named axes that the program needs."""
    assert isinstance(program, ClosedJaxpr)
    given = call.static.with_arrays(call.arrays)
    learned = {*map(id, jax.tree.leaves((given.function, given.args[:1], given.state)))}
    varied = [i for i, x in enumerate(call.arrays) if id(x) in learned and _is_float(x)]
    is_loss = any(v.shape == () and _is_float(v) for v in replay.graph.results[:1])  # type: ignore[arg-type]

    def mebibytes(function: _Function) -> str:
        step = bind(_with_gradient(function, varied) if is_loss else function)
        memory = jax.jit(step).lower(*call.arrays).compile().memory_analysis()
        # jax-mps reports none.
        return f"{memory.temp_size_in_bytes / 2**20:,.1f} MiB" if memory else "unknown"

    before, after = map(mebibytes, (jaxpr_as_fun(program), replay.function()))
    subject = "the function and its gradient" if is_loss else "the function"
    device = jax.default_backend()
    return f"Temporary memory of {subject}, on {device}: {before} as written, {after} accelerated."
