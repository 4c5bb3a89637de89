"""Explicit meshes beside shard_map, vmap and higher derivatives, and under the layers."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import oracle
import pytest
from harness import assert_close, custom_calls_in, normal, on, wide
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from meshes import collectives_in, make_mesh, put, put_by_size
from subjects import DISTINCT, IMAGE_LAYERS, assert_trees_close, subjects_of_shape

import jaxmps

pytestmark = pytest.mark.slow

SHAPE = BATCH, LENGTH, CHANNELS = 4, 32, 16
SUBJECTS = subjects_of_shape(*SHAPE)
MESH = make_mesh(AxisType.Explicit, a=2, b=2)
SHARD = np.prod(SHAPE) // MESH.size


@pytest.fixture(autouse=True)
def _on_cpu():
    with on("cpu"):
        yield


def case(name):
    subject, rng = SUBJECTS[name], np.random.default_rng(0)
    arrays = subject.arrays(rng)
    return subject, arrays, subject.cotangent(rng, arrays)


def run(function, *arguments, has_kernels=True, most=SHARD):
    compiled = jax.jit(function).lower(*arguments).compile()
    assert bool(custom_calls_in(compiled.as_text())) == has_kernels
    assert not [c for c in collectives_in(compiled.as_text()) if c.size >= most]
    return compiled(*arguments)


def run_in_shard_map(function, *arguments):
    """Before jax 0.11, JAX itself gathers the explicit axis on the way into such a shard_map."""
    compiled = jax.jit(function).lower(*arguments).compile()
    assert custom_calls_in(compiled.as_text())
    large = {(c.kind, c.size) for c in collectives_in(compiled.as_text()) if c.size >= 2 * SHARD}
    # Images have one more axis than the other arrays, and a layer may change their size.
    halves = {max(2 * SHARD, np.size(x) // 2) for x in jax.tree.leaves(arguments)}
    allowed = {("all-gather", half) for half in halves if jax.__version_info__ < (0, 11)}
    assert large <= allowed
    return compiled(*arguments)


def specs_by_size(tree, size):
    return jax.tree.map(lambda x: P(*("a" if n == size else None for n in np.shape(x))), tree)


@pytest.mark.parametrize(
    ("name", "other", "check_vma", "mesh"),
    [
        *((name, CHANNELS if name in IMAGE_LAYERS else LENGTH, True, MESH) for name in DISTINCT),
        ("batch_norm", CHANNELS, False, MESH),
        ("head", CHANNELS, False, MESH),
        ("class_indices", CHANNELS, True, MESH),
        ("group_norm", None, True, MESH),
        ("batch_norm", LENGTH, True, make_mesh(AxisType.Explicit, a=2, b=2, c=2)),
    ],
)
def test_grad_inside_a_shard_map_over_one_axis(name, other, check_vma, mesh):
    subject, arrays, cotangent = case(name)

    def local(arrays):
        if name == "batch_norm":
            return subject(arrays, axis_name="a")
        if name in ("class_indices", "head"):
            counted = lax.psum((arrays["labels"] != -1).sum(), "a")
            return lax.psum(subject(arrays, reduction="sum"), "a") / counted
        value = subject(arrays)
        return value if value.ndim else lax.pmean(value, "a")

    def both(arrays, fixed, cotangent):
        mapped = jax.shard_map(
            local,
            mesh=mesh,
            in_specs=(specs_by_size(arrays | fixed, BATCH),),
            out_specs=specs_by_size(cotangent, BATCH),
            axis_names={"a"},
            check_vma=check_vma,
        )
        value, pullback = jax.vjp(lambda arrays: mapped(arrays | fixed), arrays)
        return value, pullback(cotangent)[0]

    arguments = put_by_size((arrays, subject.fixed, cotangent), mesh, {BATCH: "a", other: "b"})
    subject.check(run_in_shard_map(both, *arguments), arrays, cotangent)


@pytest.mark.parametrize("name", ["cross_entropy", "head"])
def test_axis_name_for_the_classes_beside_explicit_rows(name):
    subject, arrays, cotangent = case(name)

    def both(arrays, fixed, cotangent):
        mapped = jax.shard_map(
            lambda arrays: subject(arrays, axis_name="a"),
            mesh=MESH,
            in_specs=(specs_by_size(arrays | fixed, CHANNELS),),
            out_specs=P(),
            axis_names={"a"},
        )
        value, pullback = jax.vjp(lambda arrays: mapped(arrays | fixed), arrays)
        return value, pullback(cotangent)[0]

    arguments = put_by_size((arrays, subject.fixed, cotangent), MESH, {CHANNELS: "a", BATCH: "b"})
    subject.check(run_in_shard_map(both, *arguments), arrays, cotangent)


@pytest.mark.parametrize("name", ["batch_norm", "class_indices", "head", "add_layer_norm"])
def test_a_mesh_of_both_types(name):
    subject, arrays, cotangent = case(name)
    mesh = make_mesh((AxisType.Auto, AxisType.Explicit), a=2, b=2)
    other = LENGTH if name == "add_layer_norm" else CHANNELS
    arguments = put_by_size((arrays, subject.fixed, cotangent), mesh, {BATCH: "a", other: "b"})
    actual = run(lambda a, fixed, c: subject.value_and_gradients(a, c, **fixed), *arguments)
    subject.check(actual, arrays, cotangent)


def assert_as_on_one_device(function, arguments, sharded, **options):
    """The tests of one device compare these functions with the oracle."""
    assert_trees_close(run(function, *sharded, **options), jax.jit(function)(*arguments))


@pytest.mark.parametrize("name", ["batch_norm", "class_indices", "head", "add_layer_norm"])
def test_tangents_and_second_derivatives(x64, rng, name):
    subject, arrays, cotangent = case(name)

    def function(arrays, direction, cotangent):
        both = functools.partial(subject.value_and_gradients, cotangent=cotangent)
        return jax.jvp(both, (arrays,), (direction,))[1]

    arguments = wide((arrays, subject.arrays(rng), cotangent))
    sharded = put_by_size(arguments, MESH, {LENGTH: "a", CHANNELS: "b"})
    assert_trees_close(jax.jit(function)(*sharded), jax.jit(function)(*arguments))


def test_operands_that_disagree_follow_the_first(rng):
    arguments = [normal(rng, shape) for shape in (SHAPE, SHAPE, CHANNELS)]
    specs = [("a", "b"), (None, None, "a"), ("b",)]
    sharded = [put(x, MESH, *spec) for x, spec in zip(arguments, specs, strict=True)]

    def function(*arrays):
        (y, total), pullback = jax.vjp(jaxmps.add_rms_norm, *arrays)
        return y, jaxmps.multiply(*arrays[:2]), pullback((total, y))

    assert_as_on_one_device(function, arguments, sharded, most=np.inf)
    results = jax.tree.leaves(jax.eval_shape(function, *sharded))
    expected = [sharded[0], sharded[0], *sharded]
    assert [r.sharding.spec for r in results] == [jax.typeof(x).sharding.spec for x in expected]


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("spec", [("a",), ("a", "b")], ids=str)
def test_a_broadcast_over_a_short_axis(rng, spec, backend):
    a, b = normal(rng, (8, 4)), normal(rng, (8, 1))

    def gradient(a, b):
        return jax.vjp(functools.partial(jaxmps.multiply, a, backend=backend), b)[1](a)

    found = jax.jit(gradient)(put(a, MESH, *spec), put(b, MESH, "a"))
    assert_trees_close(found, ((wide(a) ** 2).sum(1, keepdims=True),))


@pytest.mark.parametrize("kernel_spec", [(None, "b"), ("a",), (None, "a")], ids=str)
def test_a_head_under_vmap_over_a_sharded_axis(kernel_spec):
    """The mapped axis is hidden from the call, and may be the one that splits the kernel."""
    subject, arrays, _ = case("head")
    hidden, labels = np.tile(arrays["hidden"], 2), subject.fixed["labels"].clip(0)
    arguments = hidden, np.tile(arrays["kernel"], (2, 1)), labels
    specs = [("a",), kernel_spec, ("a",)]
    sharded = [put(x, MESH, *spec) for x, spec in zip(arguments, specs, strict=True)]

    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def function(hidden, kernel, labels):
        return jax.vmap(lambda h, t: jaxmps.linear_cross_entropy(h, kernel, t))(
            hidden, labels
        ).sum()

    assert_as_on_one_device(function, arguments, sharded)


LINEN = {
    "group norm of tokens": (dict(num_groups=4, reduction_axes=-1), (None, "a")),
    "group norm of tokens, both split": (dict(num_groups=4, reduction_axes=-1), ("b", "a")),
    "group norm": (dict(num_groups=4), (None, "a", "b")),
    "instance norm": ({}, ("b", "a")),
    "batch norm of two axes": (dict(use_running_average=False, axis=(0, 2)), ("b", None, "a")),
    "batch norm, frozen": (dict(use_running_average=True, axis=(0, 2)), (None, "b", "a")),
    "layer norm of two axes": (dict(reduction_axes=(0, 2), feature_axes=(0, 2)), (None, "a", "b")),
    "layer norm of the first axis": (dict(reduction_axes=0), (None, "a", "b")),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen(rng, name):
    options, spec = LINEN[name]
    kind = name.split()[0].title() + "Norm"
    x, dy = normal(rng, SHAPE), normal(rng, SHAPE)
    variables = getattr(nn, kind)(**options).init(jax.random.key(0), x)
    variables = jax.tree.map(lambda a: np.float32(rng.uniform(0.5, 2, a.shape)), variables)

    def passes(module, variables, x, dy):
        layer = functools.partial(getattr(module, kind)(**options).apply, mutable="batch_stats")
        y, pullback, state = jax.vjp(layer, variables, x, has_aux=True)
        return y, state, pullback(dy)

    x_sharded = put(x, MESH, *spec)
    actual = run(
        functools.partial(passes, jaxmps.linen),
        variables,
        x_sharded,
        put(dy, MESH, *spec),
        has_kernels=name != "layer norm of two axes",
    )
    assert actual[0].sharding.is_equivalent_to(x_sharded.sharding, 3)
    with jax.enable_x64(True):
        expected = passes(nn, *jax.tree.map(np.float64, (variables, x, dy)))
    assert_trees_close(actual, expected)


def test_equinox_under_vmap(rng):
    norm, state = eqx.nn.make_with_state(jaxmps.equinox.BatchNorm)(LENGTH, "batch", mode="batch")

    def function(layers, x, state):
        y, new = jax.vmap(layers[0], (0, None), (0, None), "batch")(x, state)
        return (jax.vmap(jax.vmap(layers[1]))(y) * x).mean(), new.get(norm.batch_state_index)

    layers, x = (norm, jaxmps.equinox.LayerNorm(CHANNELS)), normal(rng, SHAPE)

    def gradients(x, state):
        gradient = eqx.filter_grad(lambda varied: function(*varied, state), has_aux=True)
        return jax.tree.leaves(gradient((layers, x)))

    sharded = put(x, MESH, "a", "b"), put_by_size(state, MESH, {})
    assert_as_on_one_device(gradients, [x, state], sharded)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", dict(window_shape=2)),
        ("pad", dict(padding=[(1, 0), (0, 0)])),
        ("depthwise_conv", dict(weights=np.ones((2, 2, 1, 4), "float32"), padding="VALID")),
    ],
)
def test_rows_that_the_mesh_no_longer_divides_become_whole(rng, name, options):
    x = normal(rng, (2, 8, 3, 4))

    def both(x):
        y, pullback = jax.vjp(lambda x: getattr(jaxmps, name)(x, **options), x)
        return y, *pullback(y)

    y, dx = jax.jit(both)(put(x, MESH, "a", "b"))
    assert y.sharding.spec == P("a", None, None, None)
    assert dx.sharding.spec == P("a", "b", None, None)
    expected, gradients = getattr(oracle, name)(wide(x), **options)
    assert_close(y, expected)
    assert_close(dx, gradients(expected)["x"])
