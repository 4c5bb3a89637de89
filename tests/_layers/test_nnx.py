"""jaxmps.nnx against flax's own layers, in float64 so that any difference shows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization
from frameworks import (
    assert_same_passes,
    assert_trees_close,
    batches,
    randomized,
    train,
    types_of,
)
from harness import assert_close, normal, run, wide

from jaxmps import nnx as fused

LAYERS = [
    ("BatchNorm", {}),
    ("BatchNorm", dict(use_running_average=True)),
    ("InstanceNorm", {}),
    ("GroupNorm", dict(num_groups=2)),
]
SHAPE = (4, 3, 5, 6)


def functional(model, **keywords):
    """The model as a function of its parameters, its other state and x."""
    graph, *_ = nnx.split(model, nnx.Param, ...)

    def apply(params, state, x):
        model = nnx.merge(graph, params, state, copy=True)
        return model(x, **keywords), nnx.state(model, nnx.BatchStat)

    return apply


def random_state(rng, model):
    return jax.tree.map(jnp.asarray, wide(randomized(rng, nnx.split(model, nnx.Param, ...)[1:])))


def halving(arrays, dtype):
    return [None if array is None else array / 2 for array in arrays]


@pytest.mark.parametrize(
    "name, features, options, call",
    [
        ("BatchNorm", 3, dict(axis=1, momentum=0.7), dict(mask=np.arange(6) % 3 > 0)),
        ("BatchNorm", 6, dict(promote_dtype=halving), dict(use_running_average=True)),
        ("InstanceNorm", 5, dict(feature_axes=2, use_scale=False, epsilon=0.1), {}),
        ("GroupNorm", 6, dict(num_groups=None, group_size=3, use_bias=False), {}),
    ],
)
def test_arguments_mean_what_they_do_in_flax(
    native_backend, x64, rng, name, features, options, call
):
    layers = [getattr(m, name)(features, **options, rngs=nnx.Rngs(0)) for m in (fused, nnx)]
    params, state = random_state(rng, layers[1])

    def applying(layer):
        return lambda params, x: functional(layer, **call)(params, state, x)

    arrays = params, normal(rng, SHAPE, "float64", mean=1)
    assert_same_passes(rng, *map(applying, layers), arrays, native_backend)


def test_reduction_axes_mean_what_they_do_in_linen(native_backend, rng):
    """flax.nnx's own layer spreads the statistics along the wrong axis here."""
    x, options = normal(rng, SHAPE), dict(num_groups=2, reduction_axes=(2, 3))
    y = run(lambda x: fused.GroupNorm(6, **options, rngs=nnx.Rngs(0))(x), x, backend=native_backend)
    oracle = linen.GroupNorm(**options, use_scale=False, use_bias=False)
    assert_close(y, jax.jit(oracle.apply)({}, x))


@pytest.mark.parametrize("name, options", LAYERS)
def test_result_and_state_types_are_flaxs(name, options):
    def types(module, x, **settings):
        def call(x):
            layer = getattr(module, name)(4, **options, **settings, rngs=nnx.Rngs(0))
            return layer(x), nnx.state(layer)

        return types_of(jax.eval_shape(call, jax.ShapeDtypeStruct((2, 3, 4), x)))

    for x, settings in itertools.product(
        ["bfloat16", "float32"],
        [{}, dict(dtype=jnp.float16), dict(param_dtype=jnp.bfloat16, use_bias=False)],
    ):
        assert types(fused, x, **settings) == types(nnx, x, **settings), (x, settings)


def test_float16_results_keep_a_large_running_variance(native_backend):
    layer = fused.BatchNorm(1, use_running_average=True, dtype=jnp.float16, rngs=nnx.Rngs(0))
    layer.var[...] = jnp.array([90000.0])
    assert run(lambda x: layer(x), np.float16([[300]]), backend=native_backend) == 1


class Model(nnx.Module):
    def __init__(self, is_fused, seed):
        rngs = nnx.Rngs(seed)
        self.is_fused = is_fused
        self.activations = ("relu", "gelu", "silu", "relu")
        kinds = [("BatchNorm", dict(momentum=0.9)), *LAYERS[2:], LAYERS[0]]
        shared = dict(scale_init=nnx.initializers.uniform(2), rngs=rngs)
        shared |= dict(bias_init=nnx.initializers.normal(0.1), scale_metadata={"role": "gain"})
        self.norms = nnx.List(
            getattr(fused, name)(8, activation=activation, **options, **shared)
            if is_fused
            else getattr(nnx, name)(8, **options, **shared)
            for (name, options), activation in zip(kinds, self.activations, strict=True)
        )
        self.linears = nnx.List(nnx.Linear(8, 8, use_bias=False, rngs=rngs) for _ in range(5))

    def __call__(self, x):
        for index, (norm, activation) in enumerate(zip(self.norms, self.activations, strict=True)):
            y, activate = self.linears[index](x), getattr(jax.nn, activation)
            x = norm(y, residual=x) if self.is_fused else activate(norm(y) + x)
        return self.linears[-1](x.mean(1))


def checkpoint(model):
    return serialization.msgpack_serialize(nnx.to_pure_dict(nnx.state(model)))


def test_checkpoints_load_both_ways_and_eval_freezes(native_backend, rng):
    x = normal(rng, (4, 5, 8))
    models = Model(True, seed=1), Model(False, seed=1)
    assert checkpoint(models[0]) == checkpoint(models[1])
    assert models[0].norms[0].scale.role == "gain"

    predict = nnx.jit(lambda model: model(x))
    for source, target in (models, models[::-1]):
        nnx.update(source, randomized(rng, nnx.state(source)))
        saved = checkpoint(source)
        nnx.update(target, serialization.msgpack_restore(saved))
        source.eval()
        with jax.default_matmul_precision("highest"):
            assert_close(predict(nnx.view(target, use_running_average=True)), predict(source))
        assert checkpoint(source) == checkpoint(target) == saved


def test_twenty_training_steps_match(native_backend, x64, rng):
    data = batches(rng, (8, 5, 8), classes=3)
    ours, theirs = Model(True, seed=0), Model(False, seed=0)
    start = wide(nnx.split(theirs, nnx.Param, ...)[1:])
    assert_trees_close(
        train(functional(ours), *start, data, native_backend),
        train(functional(theirs), *start, data, "reference"),
    )


def test_an_eager_call_updates_the_running_statistics(native_backend, rng):
    x = normal(rng, (9, 2), mean=3)
    layer = fused.BatchNorm(2, momentum=0.25, rngs=nnx.Rngs(0))
    layer(x)
    assert_close(layer.mean[...], 0.75 * wide(x).mean(0))
    assert_close(layer.var[...], 0.25 + 0.75 * wide(x).var(0))


@pytest.mark.parametrize(
    "name, features, options, message",
    [
        ("BatchNorm", 4, {}, r"num_features=4 along axis=-1; got shape \(4, 3, 5, 6\)"),
        ("BatchNorm", 6, dict(use_running_average=None), "use_running_average is None"),
        ("BatchNorm", 6, dict(activation="tanh"), "nnx.BatchNorm: activation must be"),
        ("BatchNorm", 6, dict(axis_name="batch"), "axis_name must be bound"),
        ("InstanceNorm", 4, {}, r"scale has shape \(4,\).* has features of shape \(6,\)"),
        ("GroupNorm", 4, dict(num_groups=2), "num_features=4 along its last axis"),
    ],
)
def test_bad_arguments_are_named(name, features, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(fused, name)(features, **options, rngs=nnx.Rngs(0))(np.ones(SHAPE))
