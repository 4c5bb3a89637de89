"""Under vmap, what is not mapped is passed once, and every kernel finds it."""

import functools
import re

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, normal, on, run, wide
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from plans import each_device, plans_of, with_gradient

import jaxmps

ITEMS = 3


def norm(function, shape, axis, groups=None):
    channels = shape[axis]
    options = dict(channel_axis=axis, activation="relu", mask=np.arange(shape[-1]) != 1)
    shapes = dict(x=shape, residual=shape, gamma=(channels,), beta=(channels,))
    if function is jaxmps.batch_norm_inference:
        shapes |= dict(mean=(channels,), variance=(channels,))
        del options["mask"]

    def expected(**arrays):
        found = oracle.Norm(**arrays, groups=groups, epsilon=1e-5, **options)
        return found.y, found.gradients

    return shapes, lambda **arrays: jax.tree.leaves(function(**arrays, **options))[0], expected


def loss(kind, shape, weights, reduction="none"):
    options = dict(kind=kind, reduction=reduction)
    shapes = dict(predictions=shape, labels=shape, weights=weights)
    return shapes, *(functools.partial(f, **options) for f in (jaxmps.loss, oracle.loss))


SOFTMAX = "softmax_cross_entropy"
CASES = {
    "batch norm": norm(jaxmps.batch_norm, (5, 8), 1),
    "inference": norm(jaxmps.batch_norm_inference, (2, 3, 8), 1),
    "whole planes": norm(jaxmps.instance_norm, (1, 3, 16), 1, groups=3),
    "group norm": norm(functools.partial(jaxmps.group_norm, num_groups=2), (1, 5, 6), 2, groups=2),
    "short rows": loss(SOFTMAX, (7, 5), (1, 5)),
    "long rows": loss(SOFTMAX, (2, 1027), (2,), "sum"),
    "elementwise": loss("huber", (4, 6), (6,)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mapped", ["the first", "all but the first", "the cotangent"])
def test_values_and_gradients(kernel_backend, rng, name, mapped):
    shapes, function, expected = CASES[name]
    first, *others = shapes
    names = {"the first": [first], "all but the first": others, "the cotangent": []}[mapped]
    axes = {key: 0 if key in names else None for key in shapes}

    def draw(key, shape):
        shape = (ITEMS, *shape) if key in names else shape
        return (
            normal(rng, shape)
            if key in ("x", "residual")
            else np.float32(rng.uniform(0.2, 1, shape))
        )

    def item(i):
        return {key: array[i] if key in names else array for key, array in wide(arrays).items()}

    def both(arrays, cotangent):
        value, pullback = jax.vjp(lambda a: function(**a, backend=kernel_backend), arrays)
        return value, pullback(cotangent)[0]

    arrays = {key: draw(key, shape) for key, shape in shapes.items()}
    shape = np.shape(expected(**item(0))[0])
    cotangents = normal(rng, shape if mapped == "the first" else (ITEMS, *shape))
    in_axes = (axes, None if mapped == "the first" else 0)
    values, gradients = run(
        jax.vmap(both, in_axes), arrays, cotangents, backend=kernel_backend, calls=2
    )
    for i in range(ITEMS):
        value, gradients_for = expected(**item(i))
        assert_close(values[i], value)
        wanted = gradients_for(wide(cotangents if mapped == "the first" else cotangents[i]))
        for key in shapes:
            assert_close(gradients[key][i], wanted[key], key, scale=10.0)


@pytest.mark.parametrize("classes", [5, 1027])
def test_class_indices_that_items_share(kernel_backend, rng, classes):
    logits, labels = normal(rng, (ITEMS, 7, classes)), np.int32(rng.integers(0, classes, 7))
    each = jax.value_and_grad(
        lambda y: jaxmps.loss(y, labels, kind=SOFTMAX, backend=kernel_backend)
    )
    values, gradients = run(jax.vmap(each), logits, backend=kernel_backend, calls=2)
    for i in range(ITEMS):
        value, gradients_for = oracle.loss(wide(logits[i]), labels, kind=SOFTMAX, reduction="mean")
        assert_close(values[i], value)
        assert_close(gradients[i], gradients_for(1.0)["predictions"], scale=0.1)


NORMS = {
    "batch_norm": lambda *arrays: jaxmps.batch_norm(*arrays)[0],
    "instance_norm": jaxmps.instance_norm,
    "group_norm": functools.partial(jaxmps.group_norm, num_groups=4),
}
TYPES = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 2, 3, 24), (24,), (24,)]]


def over_items(name):
    return with_gradient(jax.vmap(NORMS[name], (0, None, None)))


@each_device
@pytest.mark.parametrize("name", NORMS)
def test_gamma_is_shared_in_both_passes(device, name):
    planned = plans_of(device, over_items(name), *TYPES)
    assert len(planned) == 2
    for plan, items in planned:
        assert items >= 4096
        assert {buffer.name for buffer in plan.inputs if buffer.shared} == {"gamma", "beta"}


def operand_shapes(compiled):
    calls = re.findall(r'"jaxmps_\w+", operand_layout_constraints=\{(.*?\})\}', compiled.as_text())
    return [[tuple(map(int, s.split(","))) for s in re.findall(r"\[([\d,]+)\]", c)] for c in calls]


@pytest.mark.parametrize("name", NORMS)
def test_the_compiled_program_makes_no_copy_of_gamma(native_backend, monkeypatch, name):
    monkeypatch.setenv("JAXMPS_BACKEND", native_backend)
    compiled = jax.jit(over_items(name)).lower(*TYPES).compile()
    forward, backward = operand_shapes(compiled)
    for shapes in forward, backward:
        assert sum(np.prod(shape) == 24 for shape in shapes) == 2


@pytest.mark.parametrize("shardy", [True, False], ids=["Shardy", "GSPMD"])
def test_sharded_items_need_one_copy_on_each_device(rng, shardy, request):
    before = jax.config.jax_use_shardy_partitioner
    request.addfinalizer(lambda: jax.config.update("jax_use_shardy_partitioner", before))
    jax.config.update("jax_use_shardy_partitioner", shardy)
    x, gamma, dy = normal(rng, (64, 5, 24)), normal(rng, 24), normal(rng, (64, 5, 24))
    split = NamedSharding(Mesh(jax.devices("cpu")[:4], ("data",)), P("data"))

    def both(x, gamma, dy):
        y, pullback = jax.vjp(functools.partial(jaxmps.instance_norm, backend="cpu"), x, gamma)
        return y, *pullback(dy)

    with on("cpu"):
        arguments = jax.device_put(x, split), gamma, jax.device_put(dy, split)
        compiled = jax.jit(both).lower(*arguments).compile()
        y, dx, dgamma = compiled(*arguments)
    assert "all-gather" not in compiled.as_text()
    assert sorted(operand_shapes(compiled)[0]) == [(1, 24), (1, 24), (16, 5, 24)]
    expected = oracle.Norm(wide(x), wide(gamma), np.zeros(24), groups=24)
    gradients = expected.gradients(wide(dy))
    for actual, wanted in [(y, expected.y), (dx, gradients["x"]), (dgamma, gradients["gamma"])]:
        assert_close(actual, wanted, scale=10.0)
