"""LayerNorm and RMSNorm against the frameworks' own, in float64 so that any difference shows."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import linen as nn
from flax import nnx
from frameworks import STEPS, assert_same_passes, assert_trees_close, randomized, types_of
from harness import assert_close, normal, run, wide
from plans import each_device, plans_of

import jaxmps

each_name = pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
SHAPE = (4, 3, 5, 6)
THEIRS = dict(linen=nn, nnx=nnx, equinox=eqx.nn)


def functional(framework, is_ours, name, x, features, **options):
    """The layer's initial parameters, and the layer as a function of those and a batch."""
    layer = getattr(getattr(jaxmps, framework) if is_ours else THEIRS[framework], name)
    if framework == "linen":
        return jax.jit(layer(**options).init)(jax.random.key(0), x), layer(**options).apply
    if framework == "nnx":
        graph, params = nnx.split(layer(features, **options, rngs=nnx.Rngs(0)))
        return params, lambda params, x, **more: nnx.merge(graph, params)(x, **more)
    leaves, structure = jax.tree.flatten(layer(features, **options))

    def apply(leaves, x):
        mapped = structure.unflatten(leaves)
        for _ in range(x.ndim - len(mapped.shape)):
            mapped = jax.vmap(mapped)
        return mapped(x)

    return leaves, apply


@pytest.mark.parametrize(
    ("framework", "name", "features", "options", "mask"),
    [
        ("linen", "LayerNorm", None, dict(epsilon=0.1), (4, 1, 5, 6)),
        ("linen", "RMSNorm", None, dict(feature_axes=(-2, -1)), None),
        ("linen", "LayerNorm", None, dict(reduction_axes=(1, 3), feature_axes=2), None),
        ("linen", "LayerNorm", None, dict(reduction_axes=1, use_scale=False), None),
        ("nnx", "LayerNorm", 30, dict(feature_axes=(2, 3), use_bias=False), None),
        ("nnx", "RMSNorm", 6, dict(reduction_axes=(2, 3)), (5, 6)),
        ("nnx", "RMSNorm", 6, dict(promote_dtype=lambda a, dtype: (a[0] + 1, a[1] / 2)), None),
        ("equinox", "LayerNorm", (5, 6), dict(eps=0.1, use_bias=False), None),
        ("equinox", "RMSNorm", 6, {}, None),
    ],
)
def test_arguments_mean_what_they_do_in_the_framework(
    native_backend, x64, rng, framework, name, features, options, mask
):
    x = normal(rng, SHAPE, "float64", mean=1)
    more = dict(mask=rng.random(mask) < 0.85) if mask else {}
    own, ours = functional(framework, True, name, x, features, **options, activation=jax.nn.silu)
    params, theirs = functional(framework, False, name, x, features, **options)
    assert jax.tree.structure(own) == jax.tree.structure(params)
    assert_trees_close(own, params)
    functions = (
        lambda *a: (ours(*a, **more), None),
        lambda *a: (jax.nn.silu(theirs(*a, **more)), None),
    )
    assert_same_passes(rng, *functions, (wide(randomized(rng, params)), x), native_backend)


@each_name
@pytest.mark.parametrize("framework", THEIRS)
def test_result_types_are_the_frameworks(framework, name):
    def types(is_ours, x, options):
        def call(x):
            params, apply = functional(framework, is_ours, name, x, 6, **options)
            return params, apply(params, x)

        return types_of(jax.eval_shape(call, x))

    choices = [{}, dict(dtype=jnp.bfloat16)]
    choices += [dict(param_dtype=jnp.bfloat16)] * (framework != "equinox")
    for dtype, options in itertools.product(["float32", "bfloat16"], choices):
        x = jax.ShapeDtypeStruct((2, 6), dtype)
        assert types(True, x, options) == types(False, x, options), (dtype, options)


@each_name
def test_axis_name_spans_shards_by_count(rng, name):
    x, dy, mask = (
        normal(rng, (3, 4, 6), mean=2),
        normal(rng, (3, 4, 6)),
        rng.random((3, 4, 6)) < 0.6,
    )
    layer = getattr(jaxmps.linen, name)(epsilon=1e-5, use_scale=False, axis_name="features")
    variables = {"params": dict(bias=np.zeros(6, np.float32))} if name == "LayerNorm" else {}
    mapped = jax.vmap(lambda x, mask: layer.apply(variables, x, mask=mask), axis_name="features")
    y, pullback = jax.vjp(jax.jit(lambda x: mapped(x, mask)), x)
    expected = oracle.RowNorm(wide(x), centred=name == "LayerNorm", axis=(0, 2), mask=mask)
    assert_close(y, expected.y)
    assert_close(pullback(dy)[0], expected.gradients(wide(dy))["x"])


@each_device
def test_equinox_under_two_vmaps_makes_the_plans_of_one_call(device):
    x = jax.ShapeDtypeStruct((8, 128, 256), "float32")
    params, apply = functional("equinox", True, "LayerNorm", x, 256)
    mapped, whole = (
        plans_of(device, jax.grad(lambda *a, f=f: f(*a).sum(), (0, 1)), params, x)
        for f in (apply, lambda params, x: jaxmps.layer_norm(x, *params))
    )
    assert mapped == whole


@pytest.mark.parametrize(
    ("framework", "message"),
    [
        ("nnx", r"nnx.LayerNorm: the layer's scale has shape \(5,\), but x, of shape \(2, 6\)"),
        ("equinox", r"equinox.LayerNorm: x must be one token, of shape \(5,\); got shape \(6,\)"),
    ],
)
def test_the_wrong_width(framework, message):
    params, apply = functional(framework, True, "LayerNorm", None, 5)
    with pytest.raises(ValueError, match=message):
        apply(params, np.ones((2, 6), np.float32))


@pytest.mark.parametrize("framework", THEIRS)
@pytest.mark.slow
def test_twenty_steps_of_a_transformer(native_backend, x64, rng, framework):
    """A block with both norms, which learns that each token follows from the one before."""
    width, classes = 16, 11
    tokens = (rng.integers(classes, size=(STEPS, 4, 1)) + 3 * np.arange(7)) % classes
    shapes = dict(embedding=(classes, width), mix=(width, 3 * width), dense=(width, width))
    matrices = {name: normal(rng, shape, "float64", 0, 0.3) for name, shape in shapes.items()}

    def trained(is_ours):
        layer = functools.partial(
            functional, framework, is_ours, x=np.ones((1, width)), features=width
        )
        (first, layer_norm), (second, rms_norm) = layer("LayerNorm"), layer("RMSNorm")

        def objective(params, tokens):
            # Not a gather, whose gradient a GPU sums in no fixed order.
            x = jax.nn.one_hot(tokens[:, :-1], classes) @ params["embedding"]
            q, k, v = jnp.split(layer_norm(params["first"], x) @ params["mix"], 3, -1)
            x += jax.nn.softmax(q @ k.mT / 4, where=np.tri(6, dtype=bool)[None]) @ v
            hidden = jnp.tanh(rms_norm(params["second"], x) @ params["dense"])
            kernel, labels = params["embedding"].T, tokens[:, 1:]
            if is_ours:
                return jaxmps.linear_cross_entropy(hidden, kernel, labels)
            return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels).mean()

        def step(params, tokens):
            loss, gradients = jax.value_and_grad(objective)(params, tokens)
            # Steps large enough to overshoot would magnify the last bits thousands of times.
            return jax.tree.map(lambda p, g: p - 0.07 * g, params, gradients), loss

        params = wide(dict(matrices, first=first, second=second))
        backend = native_backend if is_ours else "reference"
        return run(lambda p: jax.lax.scan(step, p, tokens), params, backend=backend, calls=5)

    ours, theirs = trained(True), trained(False)
    assert_trees_close(ours, theirs)
    assert ours[1][-1] < ours[1][0] / 2
