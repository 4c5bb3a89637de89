"""A result that takes an operand's memory."""

import jax
import numpy as np
import pytest
from harness import assert_close, normal, on, run, wide

from jaxmps._backends.choice import BACKENDS
from jaxmps._backends.ffi import SIMULATOR
from jaxmps._jax.call import Call
from jaxmps._jax.operation import Target
from jaxmps._ops.elementwise import ElementwiseFormula, Operands, launch_formula
from jaxmps._user_kernels.call import add_launch
from jaxmps._user_kernels.entries import load
from jaxmps._user_kernels.source import Definition, Input, Output


def scale_in_place(backend):
    def scale(x, factors):
        call = Call(Target(BACKENDS[backend]), "float32")
        operands = Operands(**call.operands(dict(first=x, second=factors)))
        out = call.output_in_place("out", operands.first)
        launch_formula(
            call, ElementwiseFormula("multiply", {}), x.shape, operands, [("value", out)]
        )
        return call.run(out)

    return scale


@pytest.mark.parametrize("shape", [(300, 64), (301, 63)])
def test_a_donated_operand_becomes_the_result(kernel_backend, rng, shape):
    if kernel_backend == "metal":
        pytest.skip("Metal forbids buffers to overlap")
    x, factors = normal(rng, shape), normal(rng, (1, shape[1]))
    scale = jax.jit(scale_in_place(kernel_backend), donate_argnums=0)
    donated = jax.numpy.array(x) + 0
    compiled = scale.lower(donated, factors).compile()
    assert "output_to_operand_aliasing" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes == 0
    address = donated.unsafe_buffer_pointer()
    result = compiled(donated, factors)
    assert result.unsafe_buffer_pointer() == address
    assert_close(result, wide(x) * factors)


def test_an_operand_that_is_still_needed_keeps_its_value(kernel_backend, rng):
    x, factors = normal(rng, (2, 9, 8))

    def both(x, factors):
        doubled = 2 * x
        return scale_in_place(kernel_backend)(doubled, factors) - doubled

    assert_close(run(both, x, factors, backend=kernel_backend), 2 * wide(x) * (wide(factors) - 1))


def test_each_item_gets_its_own_copy_to_overwrite(kernel_backend, rng):
    x, factors = normal(rng, (9, 8)), normal(rng, (3, 1, 8))
    mapped = jax.vmap(scale_in_place(kernel_backend), (None, 0))
    assert_close(run(mapped, x, factors, backend=kernel_backend), wide(x) * factors)


def test_the_simulator_finds_a_kernel_that_is_wrong_in_place():
    source = "const uint i = thread_position_in_grid.x; to[i] = from[69 - i];"
    inputs, outputs = (Input("from", "float32", 1, False),), (Output("to", "float32"),)
    definition = Definition("reverse", source, "", inputs, outputs)
    load(SIMULATOR, definition.encoded)

    def reverse(x, in_place):
        call = Call(Target(SIMULATOR), "float32")
        given = call.operand("x", x)
        out = call.output_in_place("out", given) if in_place else call.output("out", x.shape)
        add_launch(call, definition, {"from": given, "to": out}, (70, 1, 1), (32, 1, 1))
        return call.run(out)

    x, reverse = np.arange(70, dtype=np.float32), jax.jit(reverse, static_argnums=1)
    with on("simulator"):
        np.testing.assert_array_equal(reverse(x, False), x[::-1])
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="depends on the order"):
            np.asarray(reverse(x, True))
