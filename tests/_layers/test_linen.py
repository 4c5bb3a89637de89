"""jaxmps.linen against flax's own layers, in float64 so that any difference shows."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import serialization
from frameworks import (
    assert_same_passes,
    assert_trees_close,
    batches,
    randomized,
    train,
    types_of,
)
from harness import assert_close, custom_calls_in, normal, run, wide
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from jaxmps import linen as fused

pytestmark = pytest.mark.slow

TRAINING, FROZEN = dict(use_running_average=False), dict(use_running_average=True)
LAYERS = [
    ("BatchNorm", TRAINING),
    ("BatchNorm", FROZEN),
    ("InstanceNorm", {}),
    ("GroupNorm", dict(num_groups=2)),
]
SHAPE = (4, 3, 5, 6)


def random_variables(rng, layer, x):
    return wide(randomized(rng, jax.eval_shape(layer.init, jax.random.key(0), x)))


def applying(layer, **keywords):
    return lambda variables, x: layer.apply(variables, x, mutable=["batch_stats"], **keywords)


def fused_block(name, options):
    """`silu(norm(x) + 2 * x)` in one layer."""
    layer = getattr(fused, name)(**options, activation="silu")
    return lambda variables, x, mask: applying(layer, mask=mask, residual=2 * x)(variables, x)


def flax_block(name, options):
    def block(variables, x, mask):
        y, state = applying(getattr(nn, name)(**options), mask=mask)(variables, x)
        return nn.silu(y + 2 * x), state

    return block


@pytest.mark.parametrize("name", fused.__all__)
def test_constructors_keep_flaxs_fields_and_defaults(name):
    def fields(module):
        return [(f.name, f.default) for f in dataclasses.fields(getattr(module, name))]

    ours = [field for field in fields(fused) if field[0] not in ("activation", "backend")]
    assert ours == fields(nn)


@pytest.mark.parametrize(
    "name, options, shape, mask_shape",
    [
        ("BatchNorm", dict(TRAINING, axis=1, momentum=0.7, epsilon=0.1), SHAPE, (4, 1, 5, 1)),
        ("BatchNorm", dict(TRAINING, axis=(-1, 1), use_scale=False), SHAPE, (4, 1, 5, 6)),
        ("BatchNorm", dict(FROZEN, axis=(2, 3), use_bias=False), SHAPE, None),
        ("InstanceNorm", dict(feature_axes=1), SHAPE, (5, 6)),
        ("InstanceNorm", dict(feature_axes=(1, 3), epsilon=0.1), SHAPE, None),
        ("GroupNorm", dict(num_groups=None, group_size=2), SHAPE, SHAPE),
        ("GroupNorm", dict(num_groups=2, reduction_axes=(1, 3)), SHAPE, (4, 3, 1, 6)),
        ("GroupNorm", dict(num_groups=3, reduction_axes=(0, 1, 2, 3)), SHAPE, None),
        ("GroupNorm", dict(num_groups=2, reduction_axes=-1), (3, 5, 8), None),
    ],
)
def test_arguments_mean_what_they_do_in_flax(
    native_backend, x64, rng, name, options, shape, mask_shape
):
    x = normal(rng, shape, "float64", mean=1)
    mask = mask_shape and rng.random(mask_shape) < 0.85
    ours, theirs = (getattr(module, name)(**options) for module in (fused, nn))
    variables = random_variables(rng, theirs, x)
    assert types_of(random_variables(rng, ours, x)) == types_of(variables)
    ours, theirs = (partial(block(name, options), mask=mask) for block in (fused_block, flax_block))
    assert_same_passes(rng, ours, theirs, (variables, x), native_backend)


@given(st.data())
def test_any_feature_axes_and_mask_match_numpy(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 3), min_size=2, max_size=5)))
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    x = normal(rng, shape)
    mask = rng.random([data.draw(st.sampled_from([1, size])) for size in shape]) < 0.7

    others = tuple(set(range(len(shape))) - set(axes))
    kept = np.ma.masked_array(wide(x), ~np.broadcast_to(mask, shape))
    mean, var = (np.ma.filled(f(others, keepdims=True), 0) for f in (kept.mean, kept.var))
    layer = fused.BatchNorm(False, axes, 0.0, 1.0, use_scale=False, use_bias=False)
    y, state = jax.jit(applying(layer, mask=mask))(
        {"batch_stats": dict(mean=mean.squeeze(others), var=mean.squeeze(others))}, x
    )
    assert_close(y, (x - mean) / np.sqrt(var + 1))
    assert_close(state["batch_stats"]["var"], var.squeeze(others))


@pytest.mark.parametrize("name, options", LAYERS)
def test_result_and_variable_types_are_flaxs(name, options):
    def types(module, x, **settings):
        layer = getattr(module, name)(**options, **settings)

        def call(x):
            variables = layer.init(jax.random.key(0), x)
            return variables, applying(layer)(variables, x)

        return types_of(jax.eval_shape(call, jax.ShapeDtypeStruct((2, 3, 4), x)))

    for x, settings in itertools.product(
        ["bfloat16", "float32", "uint8"],
        [
            {},
            dict(dtype=jnp.float16),
            dict(use_scale=False, use_bias=False),
            dict(param_dtype=jnp.bfloat16),
            dict(param_dtype=jnp.bfloat16, force_float32_reductions=False),
        ],
    ):
        assert types(fused, x, **settings) == types(nn, x, **settings), (x, settings)


def key_bits(key, shape, dtype):
    """An initialiser that shows which key it was given."""
    return jnp.full(shape, jax.random.key_data(key)[0] % 1000, dtype)


class Model(nn.Module):
    is_fused: bool

    @nn.compact
    def __call__(self, x, training):
        def dense(width):
            ones = nn.initializers.ones
            return nn.Dense(width, use_bias=False, param_dtype=x.dtype, kernel_init=ones)

        def norm(name, x, activation, residual=None, **options):
            options |= dict(scale_init=key_bits, bias_init=key_bits, param_dtype=x.dtype)
            x = dense(8)(x)
            if self.is_fused:
                return getattr(fused, name)(activation=activation, **options)(x, residual=residual)
            y = getattr(nn, name)(**options)(x)
            return getattr(jax.nn, activation)(y if residual is None else y + residual)

        mode = dict(use_running_average=not training, momentum=0.9)
        x = norm("BatchNorm", x, "relu", **mode)
        y = norm("InstanceNorm", x, "gelu")
        y = norm("GroupNorm", y, "silu", x, num_groups=2)
        y = norm("BatchNorm", y, "relu", x, **mode)
        return dense(3)(y.mean(1))


def test_checkpoints_load_both_ways(native_backend, rng):
    x = normal(rng, (4, 5, 3))
    models = Model(is_fused=True), Model(is_fused=False)
    fresh = [model.init(jax.random.key(1), x, False) for model in models]
    assert serialization.to_bytes(fresh[0]) == serialization.to_bytes(fresh[1])

    predict = [jax.jit(model.apply, static_argnums=2) for model in models]
    with jax.default_matmul_precision("highest"):
        for source, target in [(0, 1), (1, 0)]:
            saved = randomized(rng, fresh[source])
            loaded = serialization.from_bytes(fresh[target], serialization.to_bytes(saved))
            assert_close(predict[target](loaded, x, False), predict[source](saved, x, False))


def test_twenty_training_steps_match(native_backend, x64, rng):
    data = batches(rng, (8, 5, 3), classes=3)
    shapes = jax.eval_shape(lambda: Model(False).init(jax.random.key(0), data[0][0], True))
    params = jax.tree.map(lambda a: normal(rng, a.shape, "float64"), shapes["params"])
    state = wide(randomized(rng, {"batch_stats": shapes["batch_stats"]}))

    def trained(model, backend):
        def apply(params, state, x):
            return model.apply({"params": params, **state}, x, True, mutable=["batch_stats"])

        return train(apply, params, state, data, backend)

    assert_trees_close(trained(Model(True), native_backend), trained(Model(False), "reference"))


@pytest.mark.parametrize("mode", [TRAINING, FROZEN])
def test_batch_norm_of_single_vectors_under_vmap(native_backend, x64, rng, mode):
    x, options = normal(rng, (7, 6), "float64"), dict(mode, axis_name="batch")
    layers = fused.BatchNorm(**options, backend=native_backend), nn.BatchNorm(**options)
    ours, theirs = (
        jax.vmap(applying(layer), (None, 0), (0, None), axis_name="batch") for layer in layers
    )
    variables = random_variables(rng, layers[0], x[0])
    assert_same_passes(rng, ours, theirs, (variables, x), native_backend)


def over_rows(function, **options):
    """Splits each image's rows over four devices."""
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "rows")
    rows = P(None, "rows")
    return jax.shard_map(
        function, mesh=mesh, in_specs=(P(), rows, rows), out_specs=(rows, P()), **options
    )


@pytest.mark.parametrize("name, options", [LAYERS[0], *LAYERS[2:]])
def test_axis_name_merges_shards_by_count_and_ignores_padding(x64, rng, name, options):
    x = normal(rng, (2, 8, 3, 4), "float64", mean=2)
    mask = rng.random(x.shape) < np.linspace(0.2, 1, 8)[:, None, None]
    whole = getattr(nn, name)(**options)
    sharded = over_rows(fused_block(name, dict(options, axis_name="rows", backend="cpu")))

    def ours(variables, x):
        y, state = sharded(variables, x + np.where(mask, 0, np.nan), mask)
        return jnp.where(mask, y, 0), state

    def theirs(variables, x):
        y, state = flax_block(name, options)(variables, x, mask)
        return jnp.where(mask, y, 0), state

    assert_same_passes(rng, ours, theirs, (random_variables(rng, whole, x), x), "cpu")


@pytest.mark.parametrize("name, options", [LAYERS[0], LAYERS[3]])
def test_axis_index_groups_keep_their_own_statistics(x64, rng, name, options):
    x = normal(rng, (2, 8, 3, 4), "float64")
    whole = getattr(nn, name)(**options)
    groups = dict(axis_name="rows", axis_index_groups=[[0, 1], [2, 3]], backend="cpu")
    layer = getattr(fused, name)(**options, **groups)
    sharded = over_rows(lambda v, x, _: (applying(layer)(v, x)[0], ()), check_vma=False)

    def theirs(variables, x):
        return jnp.hstack([applying(whole)(variables, half)[0] for half in jnp.hsplit(x, 2)]), ()

    arrays = random_variables(rng, whole, x), x
    assert_same_passes(rng, lambda v, x: sharded(v, x, x), theirs, arrays, "cpu")


def test_axis_index_groups_are_refused_where_jax_lacks_them():
    layer = fused.InstanceNorm(
        use_scale=False, use_bias=False, axis_name="rows", axis_index_groups=[[0, 1], [2, 3]]
    )
    sharded = over_rows(lambda variables, x, _: (layer.apply(variables, x), ()))
    with pytest.raises(ValueError, match="check_vma=False"):
        jax.eval_shape(sharded, {}, *np.ones((2, 2, 4, 3)))


@pytest.mark.parametrize("name, options", [LAYERS[0], LAYERS[3]])
def test_a_sharded_batch_is_not_gathered(rng, name, options):
    layer, x = getattr(fused, name)(**options, backend="cpu"), normal(rng, SHAPE)
    variables = randomized(rng, jax.eval_shape(layer.init, jax.random.key(0), x))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "batch")
    x = jax.device_put(x, jax.NamedSharding(mesh, P("batch")))
    gradient = jax.grad(lambda *arrays: (applying(layer)(*arrays)[0] ** 3).sum(), (0, 1))
    text = jax.jit(gradient).lower(variables, x).compile().as_text()
    assert custom_calls_in(text) and "all-gather" not in text


def test_a_large_mean_keeps_its_variance(native_backend, rng):
    x = np.arange(10000, 10004, dtype=np.float32)[:, None]
    layer = fused.BatchNorm(**TRAINING, momentum=0.0, use_fast_variance=True)
    variables = randomized(rng, jax.eval_shape(layer.init, jax.random.key(0), x))
    _, state = run(applying(layer), variables, x, backend=native_backend)
    assert_close(state["batch_stats"]["var"], wide(x).var(0))


@pytest.mark.parametrize(
    "layer, keywords, message",
    [
        (fused.GroupNorm(), {}, "num_groups must be a positive divisor of the 6 channels; got 32"),
        (fused.GroupNorm(None, 4), {}, "group_size must be a positive divisor"),
        (fused.GroupNorm(group_size=2), {}, "pass num_groups=None"),
        (fused.GroupNorm(2, reduction_axes=(1, 2)), {}, "must include the last axis"),
        (fused.GroupNorm(2, axis_name="rows"), {}, "axis_name must be bound"),
        (fused.InstanceNorm(feature_axes=(0, 1)), {}, "must not include axis 0"),
        (fused.InstanceNorm(activation=nn.tanh), {}, "activation must be None, 'relu'"),
        (fused.InstanceNorm(), dict(residual=np.ones(6)), "residual must have x's shape"),
        (fused.InstanceNorm(), dict(mask=np.ones(4)), "mask must broadcast to x's shape"),
        (fused.BatchNorm(False, axis=4), {}, "axis must be from -4 to 3"),
        (fused.BatchNorm(), {}, "use_running_average"),
        (fused.BatchNorm(False, backend="abacus"), {}, "abacus"),
    ],
)
def test_bad_arguments_are_named(layer, keywords, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), jnp.ones(SHAPE), **keywords))
