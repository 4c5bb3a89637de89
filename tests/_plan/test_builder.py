"""Plans as data: what the builder records, and what it refuses."""

import dataclasses

import numpy as np
import pytest

from jaxmps._ops.elementwise import ElementwiseFormula, Operands, launch_formula
from jaxmps._plan.builder import PlanBuilder, launch_sums
from jaxmps._plan.device import APPLE_GPU, Setting
from jaxmps._plan.plan import Grid


@pytest.fixture
def builder():
    return PlanBuilder(Setting(APPLE_GPU, np.dtype("float32")))


def multiply(builder, first, second, out):
    operands = Operands(first, second)
    launch_formula(
        builder, ElementwiseFormula("multiply", {}), out.shape, operands, [("value", out)]
    )


def product(in_place=False):
    builder = PlanBuilder(Setting(APPLE_GPU, np.dtype("float32")))
    a, b, _ = (builder.input(name, [64], "float32") for name in ("a", "b", "unused"))
    out = builder.output_in_place("out", a) if in_place else builder.output("out", [64])
    multiply(builder, a, b, out)
    return builder.build()


def test_a_plan_is_a_frozen_value():
    plan = product()
    assert plan == product() != product(in_place=True) and hash(plan) == hash(product())
    (launch,) = plan.launches
    assert [buffer.name for buffer in plan.buffers] == ["a", "b", "out"]
    assert (launch.reads, launch.writes) == ((("first", "a"), ("second", "b")), (("left", "out"),))
    with pytest.raises(dataclasses.FrozenInstanceError):
        launch.kernel = "other"
    with pytest.raises(TypeError):
        launch.params["options"]["formula"] = "add"


def shared_in(plan):
    return [buffer.name for buffer in plan.buffers if buffer.shared]


def test_an_input_is_shared_only_if_nothing_needs_a_copy_per_item(builder):
    assert shared_in(product().sharing(["a", "b"])) == ["a", "b"]
    assert shared_in(product(in_place=True).sharing(["a", "b"])) == ["b"]
    # This kernel declares no sharing.
    launch_sums(builder, [(builder.input("x", (1, 9, 1, 1), "float32"), builder.output("y", ()))])
    assert shared_in(builder.build().sharing(["x"])) == []


def test_names_are_made_unique(builder):
    assert len({builder.scratch("partials", [1]).name for _ in range(3)}) == 3


def test_an_input_is_never_written(builder):
    x = builder.input("x", [8], "float32")
    with pytest.raises(ValueError, match="writes x, which is an input"):
        multiply(builder, x, x, x)


def test_an_overwritten_input_is_never_read(builder):
    x = builder.input("x", [8], "float32")
    multiply(builder, x, x, builder.output_in_place("y", x))
    with pytest.raises(ValueError, match="reads x, which may have been overwritten"):
        multiply(builder, x, x, builder.output("z", [8]))
    with pytest.raises(ValueError, match="can alias only an input that nothing else does"):
        builder.output_in_place("w", x)


@pytest.mark.parametrize(("threads", "reals"), [(512, 0), (256, 4097)])
def test_a_launch_beyond_the_device(builder, threads, reals):
    with pytest.raises(ValueError, match=r"beyond Device\(name='Apple GPU'"):
        builder.launch("fill", Grid(builder.setting.variant(), 1, threads, 1), {}, {}, reals)


def test_a_misspelt_buffer(builder):
    grid = Grid(builder.setting.variant(), 1, 1, 1)
    with pytest.raises(TypeError, match=r"no buffers named \['bufer'\]"):
        builder.launch("fill", grid, {}, {"bufer": builder.output("y", [1])})
