"""An accelerated function needs no more memory, communication or work than the original."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerated import GATHERS, assert_unchanged, outcomes
from frameworks import assert_trees_close
from harness import custom_calls_in, normal, on
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import collectives_in, make_mesh, put

import jaxmps

pytestmark = pytest.mark.slow

by_indices = optax.softmax_cross_entropy_with_integer_labels


@pytest.fixture(autouse=True)
def on_the_cpu():
    with on("cpu"):
        yield


def compiled_both_ways(function, *args, **options):
    """The original's gradient, and then ours."""
    steps = (
        jax.jit(jax.value_and_grad(f), **options) for f in (function, jaxmps.accelerate(function))
    )
    return [step.lower(*args).compile() for step in steps]


def memory(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def gathers(compiled):
    found = collectives_in(compiled.as_text())
    return sum(collective.size for collective in found if collective.kind != "all-reduce")


def through(layer):
    def function(x):
        variables = layer.init(jax.random.key(0), jnp.ones((1, *x.shape[1:])))
        return jnp.sin(layer.apply(variables, x, mutable=True)[0]).sum()

    return function


# Each with the axis that the mesh splits.
SPLITS = {
    "layer norm by width": (through(nn.LayerNorm()), 3),
    "RMS norm by width": (through(nn.RMSNorm()), 3),
    "group norm by pixels": (through(nn.GroupNorm(8)), 1),
    "instance norm by pixels": (through(nn.InstanceNorm()), 2),
    "batch norm by channels": (through(nn.BatchNorm(False)), 3),
    "batch norm by pixels": (through(nn.BatchNorm(False)), 1),
    "few classes": (lambda x: optax.softmax_cross_entropy(x, jnp.ones_like(x).cumsum(0)).mean(), 3),
}


@pytest.mark.parametrize("mesh_is", ["Auto", "only in in_shardings", "Explicit"])
@pytest.mark.parametrize("name", SPLITS)
def test_nothing_more_is_gathered(name, mesh_is):
    function, axis = SPLITS[name]
    kind = AxisType.Explicit if mesh_is == "Explicit" else AxisType.Auto
    sharding = NamedSharding(make_mesh(kind), P(*[None] * axis, "data"))
    x = jax.ShapeDtypeStruct((8, 64, 128, 64), "float32")
    if mesh_is == "only in in_shardings":
        theirs, ours = compiled_both_ways(function, x, in_shardings=sharding)
    else:
        with jax.set_mesh(sharding.mesh):
            x = x.update(sharding=sharding)
            theirs, ours = compiled_both_ways(function, x)
            assert (outcomes(function, x) == {GATHERS: 1}) == (mesh_is == "Auto")
    assert gathers(ours) <= gathers(theirs)
    # Statistics and partial sums may take a little, but a gather would take twelve times this.
    assert memory(ours) <= memory(theirs) + x.size // 4


@pytest.mark.parametrize("name", ["layer norm by width", "group norm by pixels"])
def test_an_explicit_mesh_keeps_the_kernels_on_a_split_batch(name):
    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        x = jax.ShapeDtypeStruct(
            (8, 64, 64, 64), "float32", sharding=NamedSharding(mesh, P("data"))
        )
        _, ours = compiled_both_ways(SPLITS[name][0], x)
    assert len(custom_calls_in(ours.as_text())) == 2 and gathers(ours) == 0


@pytest.mark.parametrize("is_visible", [True, False])
def test_a_data_parallel_head_stays_fused(is_visible):
    def function(weights, hidden, labels):
        return by_indices(hidden @ weights, labels).mean()

    shardings = [NamedSharding(make_mesh(), spec) for spec in (P(), P("data"), P("data"))]
    types = [((32, 4099), "float32"), ((8192, 32), "float32"), ((8192,), "int32")]
    args = [
        jax.ShapeDtypeStruct(*own, sharding=sharding if is_visible else None)
        for own, sharding in zip(types, shardings, strict=True)
    ]
    theirs, ours = compiled_both_ways(function, *args, in_shardings=shardings)
    assert custom_calls_in(ours.as_text()) and gathers(ours) == 0
    assert memory(ours) < memory(theirs) / 2


def test_split_classes_keep_the_gradient_of_a_label_out_of_range(on_cpus, rng):
    labels, logits = np.array([0, 300, 512, -600]), normal(rng, (4, 512), "float64")

    def function(logits):
        return by_indices(logits, labels)

    assert_unchanged(function, put(logits, make_mesh(), None, "data"), backend="cpu")


BESIDE_THE_LOSS = {
    "z-loss": lambda z, y: 1e-4 * (jax.nn.logsumexp(z, -1) ** 2).mean(),
    "entropy": lambda z, y: (jax.nn.softmax(z) * jax.nn.log_softmax(z)).sum(-1).mean(),
    "another cross entropy": lambda z, y: by_indices(z, y[::-1]).mean(),
    "accuracy": lambda z, y: (z.argmax(-1) == y).mean(),
}


@pytest.mark.parametrize("name", BESIDE_THE_LOSS)
def test_the_logits_are_not_kept_twice(name):
    def function(weights, hidden, labels):
        logits = hidden @ weights
        return by_indices(logits, labels).mean() + BESIDE_THE_LOSS[name](logits, labels)

    types = [((32, 32768), "float32"), ((2048, 32), "float32"), ((2048,), "int32")]
    theirs, ours = compiled_both_ways(function, *(jax.ShapeDtypeStruct(*t) for t in types))
    assert memory(ours) <= memory(theirs) + 2**20
    assert bool(custom_calls_in(ours.as_text())) == (name in ("accuracy", "z-loss"))


def test_a_head_with_fewer_rows_than_features_keeps_its_matmul():
    def function(weights, hidden):
        return by_indices(hidden @ weights, jnp.zeros(len(hidden), int)).mean()

    args = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 32768), (1024, 4096)])
    theirs, ours = compiled_both_ways(function, *args)
    assert memory(ours) <= memory(theirs) + 2**20


def penalty(function):
    return jax.grad(lambda x: jnp.square(jax.grad(function)(x)).sum())


DERIVATIVES = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "jacfwd": lambda f: lambda x: jax.jacfwd(lambda scale: f(scale * x))(1.0),
    "Hessian-vector product": lambda f: lambda x: jax.jvp(jax.grad(f), (x,), (x,)),
    "gradient penalty": penalty,
    "gradient of a jvp": lambda f: jax.grad(lambda x: jax.jvp(f, (x,), (x,))[1]),
}
FUNCTIONS = {
    "head": lambda x: by_indices(x @ x[0, 0].T, jnp.ones(x.shape[:-1], int)).mean(),
    "group norm": through(nn.GroupNorm(2)),
}
WRAPPERS = {
    "bare": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda x: jax.lax.map(f, jnp.stack([x, -x])).sum(),
}


@pytest.mark.parametrize(
    ("name", "derivative", "wrapper"),
    [(name, derivative, "bare") for name in FUNCTIONS for derivative in DERIVATIVES]
    + [("group norm", "gradient penalty", wrapper) for wrapper in [*WRAPPERS][1:]],
)
def test_only_a_first_gradient_takes_the_kernels(on_cpus, rng, name, derivative, wrapper):
    function, x = FUNCTIONS[name], normal(rng, (2, 3, 4, 6), "float64")
    fast = WRAPPERS[wrapper](jaxmps.accelerate(function))
    assert custom_calls_in(jax.jit(jax.grad(fast)).lower(x).compile().as_text())
    ours = jax.jit(DERIVATIVES[derivative](fast)).lower(x).compile()
    assert not custom_calls_in(ours.as_text())
    assert_trees_close(ours(x), jax.jit(DERIVATIVES[derivative](WRAPPERS[wrapper](function)))(x))


def test_a_head_whose_width_is_split_keeps_its_matmul(on_cpus):
    def function(hidden, weights):
        logits = jnp.dot(hidden, weights, out_sharding=P())
        return by_indices(logits, jnp.zeros(8, int)).mean()

    with jax.set_mesh(mesh := make_mesh(AxisType.Explicit)):
        args = put(np.ones((8, 8)), mesh, None, "data"), put(np.ones((8, 8)), mesh, "data")
        (outcome,) = outcomes(function, *args)
    assert outcome.endswith("without the matmul: the mesh splits an axis that it sums over")


@pytest.mark.parametrize("wrapper", [*WRAPPERS][1:])
def test_no_unused_kernel_survives_on_a_mesh_that_tracing_did_not_see(wrapper):
    function = WRAPPERS[wrapper](jaxmps.accelerate(SPLITS["layer norm by width"][0]))
    step = jax.jit(jax.grad(function), in_shardings=NamedSharding(make_mesh(), P(None, "data")))
    compiled = step.lower(jax.ShapeDtypeStruct((512, 512), "float32")).compile()
    assert not custom_calls_in(compiled.as_text()) and gathers(compiled) == 0
