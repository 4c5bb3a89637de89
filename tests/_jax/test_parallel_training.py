"""What large models need: a transformer split three ways, its head, and few collectives."""

import dataclasses
import functools

import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, custom_calls_in, normal, on, wide
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import KINDS, collectives_in, make_mesh, put, put_by_size
from subjects import subjects_of_shape
from transformer import Model, check_training, losses_on_one_device

import jaxmps

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_cpu():
    with on("cpu"):
        yield


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_transformer_trains_with_data_sequence_and_vocabulary_split(kind):
    mesh = make_mesh(kind, data=2, sequence=2, vocabulary=2)
    losses, compiled = check_training(mesh)
    assert_close(losses, losses_on_one_device())
    assert temporary_bytes(compiled) <= temporary_bytes(Model(mesh, is_ours=False).train()[1])


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("spec", [("data",), (None, "data"), (None, None, "data")], ids=str)
def test_split_logits_are_neither_gathered_nor_copied(kind, spec):
    mesh = make_mesh(kind)
    logits = put(np.zeros((4, 16, 8000), np.float32), mesh, *spec)
    labels = put(np.zeros((4, 16), np.int32), mesh, *spec[:2])
    compiled = jax.jit(jax.value_and_grad(jaxmps.cross_entropy)).lower(logits, labels).compile()
    assert temporary_bytes(compiled) < logits.nbytes / mesh.size / 20


@pytest.mark.parametrize("name", ["layer_norm", "layer_norm by example", "mean_squared_error"])
def test_an_automatic_mesh_costs_data_parallel_rows_no_copy(name):
    x = put(np.zeros((8, 64, 64, 128), np.float32), make_mesh(), "data")
    other = {"layer_norm": x[0, 0, 0], "layer_norm by example": x[:, :1, :1]}.get(name, x)
    function = jaxmps.layer_norm if "norm" in name else functools.partial(jaxmps.loss, kind=name)

    def both(x, other):
        value, pullback = jax.vjp(function, x, other)
        return value, pullback(value)

    assert temporary_bytes(jax.jit(both).lower(x, other).compile()) < x.nbytes / 4 / 10


HEADS = {
    "rows": (("a", "b"), ()),
    "both": ((None, "a"), (None, "b")),
    "FSDP": ((("a", "b"),), (("a", "b"),)),
    "FSDP and classes": (("a",), ("a", "b")),
}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("name", HEADS)
def test_a_head_of_many_blocks_moves_its_kernel_once(rng, name, kind):
    mesh, (rows, of_kernel) = make_mesh(kind, a=2, b=2), HEADS[name]
    hidden, kernel = normal(rng, (4, 1100, 4)), normal(rng, (4, 192))
    labels = rng.integers(0, 192, (4, 1100), np.int32)
    arguments = put(hidden, mesh, *rows), put(kernel, mesh, *of_kernel), put(labels, mesh, *rows)
    both = jax.jit(jax.value_and_grad(jaxmps.linear_cross_entropy, (0, 1)))
    compiled = both.lower(*arguments).compile()
    value, (by_hidden, by_kernel) = compiled(*arguments)

    expected, _, gradients = oracle.linear_cross_entropy(wide(hidden), wide(kernel), labels)
    assert_close(value, expected)
    assert_close(by_hidden, gradients(1.0)["hidden"], scale=0.0)
    assert_close(by_kernel, gradients(1.0)["kernel"], scale=0.0)
    assert by_hidden.sharding.is_equivalent_to(arguments[0].sharding, 3)
    assert custom_calls_in(compiled.as_text())

    own_classes = 96 if name in ("both", "FSDP and classes") else 192
    found = collectives_in(compiled.as_text())
    moves = [(c.kind, c.shapes, c.is_in_loop) for c in found if c.kind != "all-reduce"]
    assert moves == [("all-gather", [(4, own_classes)], False)] * ("FSDP" in name)
    # On an Auto mesh, XLA's CPU compiler leaves the sum of the weights' gradient in the loop.
    sums = {c.is_in_loop for c in found if c.kind == "all-reduce" and (4, own_classes) in c.shapes}
    assert sums == {kind == AxisType.Auto}, found


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_split_head_as_a_gpu_runs_it(rng, kind):
    """In one loop of three products, whose classes are filled up."""
    subject = subjects_of_shape(4, 30, 18)["head"]
    subject = dataclasses.replace(
        subject,
        function=functools.partial(subject.function, label_smoothing=0.1, backend="simulator"),
        oracle=functools.partial(subject.oracle, label_smoothing=0.1),
    )
    arrays = subject.arrays(rng)
    cotangent = subject.cotangent(rng, arrays)
    sharded = put_by_size(arrays, make_mesh(kind, a=2, b=2), {30: "a", 18: "b"})
    lowered = jax.jit(subject.value_and_gradients).lower(sharded, cotangent)
    assert lowered.as_text().count("stablehlo.dot_general") == 3
    assert "tensor<3x64xf32>" in lowered.as_text()
    subject.check(lowered.compile()(sharded, cotangent), arrays, cotangent)


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_a_split_sequence_that_loses_its_last_position(rng, name):
    mesh = make_mesh()
    hidden, kernel = normal(rng, (2, 32, 4)), normal(rng, (4, 1024))
    labels = rng.integers(0, 1024, (2, 31), np.int32)

    def loss(hidden):
        if name == "cross_entropy":
            return jaxmps.cross_entropy((hidden @ kernel)[:, :-1], labels)
        return jaxmps.linear_cross_entropy(hidden[:, :-1], kernel, labels)

    sharded = put(hidden, mesh, None, "data")
    compiled = jax.jit(jax.value_and_grad(loss)).lower(sharded).compile()
    value, gradient = compiled(sharded)
    expected, _, gradients = oracle.linear_cross_entropy(wide(hidden[:, :-1]), wide(kernel), labels)
    assert_close(value, expected)
    assert_close(np.asarray(gradient)[:, :-1], gradients(1.0)["hidden"], scale=0.0)
    assert {c.kind for c in collectives_in(compiled.as_text())} == {"all-reduce"}


@pytest.mark.parametrize("spec", [("data",), (None, "data")], ids=str)
def test_an_uneven_split_is_still_right(rng, spec):
    x, gamma, dy = normal(rng, (6, 10, 16)), normal(rng, 16), normal(rng, (6, 10, 16))
    uneven = jax.NamedSharding(make_mesh(), P(*spec))

    def norm(x, gamma):
        return jaxmps.rms_norm(jax.lax.with_sharding_constraint(x, uneven), gamma)

    dx, dgamma = jax.jit(lambda *arrays: jax.vjp(norm, *arrays)[1](dy))(x, gamma)
    expected = oracle.RowNorm(wide(x), gamma=wide(gamma), centred=False).gradients(wide(dy))
    assert_close(dx, expected["x"])
    assert_close(dgamma, expected["gamma"])


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("route", ["jit", "shard_map", "vmap"])
def test_data_parallel_batch_norm_makes_one_collective_in_each_pass(rng, kind, route):
    """Its shards have very different counts, and means far from 0."""
    mesh = make_mesh(kind)
    x, gamma, dy = normal(rng, (8, 5, 3), mean=30), normal(rng, 3), normal(rng, (8, 5, 3))
    mask = np.arange(5)[:, None] < np.int32([0, 0, 1, 0, 5, 5, 2, 3])[:, None, None]

    def norm(x, gamma, mask):
        return jaxmps.batch_norm(x, gamma, mask=mask, axis_name=None if route == "jit" else "data")

    function = {
        "jit": norm,
        "shard_map": jax.shard_map(
            norm, mesh=mesh, in_specs=(P("data"), P(), P("data")), out_specs=(P("data"), P())
        ),
        "vmap": jax.vmap(norm, (0, None, 0), (0, None), "data"),
    }[route]

    def both(x, gamma, mask, dy):
        y, pullback, moments = jax.vjp(lambda *a: function(*a, mask), x, gamma, has_aux=True)
        return y, moments, pullback(dy)

    arguments = put_by_size((x, gamma, mask, dy), mesh, {8: "data"})
    forward = jax.jit(function).lower(*arguments[:3]).compile()
    compiled = jax.jit(both).lower(*arguments).compile()
    assert [len(collectives_in(c.as_text())) for c in (forward, compiled)] == [1, 2]
    y, moments, (dx, dgamma) = compiled(*arguments)
    expected = oracle.Norm(wide(x), wide(gamma), mask=mask)
    assert (moments.count == mask.sum()).all()
    assert_close(y, expected.y)
    assert_close(dx, expected.gradients(wide(dy))["x"])
    assert_close(dgamma, expected.gradients(wide(dy))["gamma"])
