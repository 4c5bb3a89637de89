"""jaxmps.equinox against equinox's own layers, in float64 so that any difference shows."""

import inspect
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frameworks import assert_same_passes, assert_trees_close, batches, train, types_of
from harness import assert_close, normal

from jaxmps import equinox as fused

MODES = ["batch", "ema"]


def over_batch(model, state, x):
    def one(x):
        # A state may be used only once, and these functions are traced more often.
        return model(x, jax.tree.map(lambda leaf: leaf, state))

    return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x)


def with_random_floats(rng, tree):
    def draw(leaf):
        is_float = eqx.is_inexact_array(leaf)
        return (
            jnp.asarray(rng.uniform(0.5, 1.5, leaf.shape).astype(leaf.dtype)) if is_float else leaf
        )

    return jax.tree.map(draw, tree)


@pytest.mark.parametrize("name", fused.__all__)
def test_constructors_keep_equinoxs_arguments_and_defaults(name):
    def arguments(module):
        signature = inspect.signature(getattr(module, name).__init__)
        return [(p.name, p.kind, p.default) for p in signature.parameters.values()]

    assert arguments(fused)[:-2] == arguments(eqx.nn)


@pytest.mark.parametrize(
    "name, arguments, shape",
    [
        ("BatchNorm", (6, "batch", 0.1, False, 0.7, False, None, "batch"), (7, 6)),
        ("BatchNorm", (6, ["batch"], 0.1, True, 0.7, True, None, "ema"), (2, 6, 3)),
        ("GroupNorm", (2, None, 0.1, False), (3, 6)),
        ("GroupNorm", (6, 6), (2, 6, 3, 5)),
    ],
)
def test_arguments_mean_what_they_do_in_equinox(native_backend, x64, rng, name, arguments, shape):
    def applying(module):
        extra = dict(backend=native_backend) if module is fused else {}
        made = eqx.nn.make_with_state(getattr(module, name))(*arguments, **extra)
        layer, state = with_random_floats(np.random.default_rng(1), made)
        return lambda x: over_batch(layer, state, x)

    x = normal(rng, shape, "float64", mean=1)
    assert_same_passes(rng, applying(fused), applying(eqx.nn), (x,), native_backend)


def test_vectors_are_left_to_xla_unless_a_backend_is_named(x64, rng):
    def applying(module):
        made = eqx.nn.make_with_state(module.BatchNorm)(6, "batch", mode="batch")
        return lambda x: over_batch(*made, x)

    x = normal(rng, (7, 6), "float64")
    assert_same_passes(rng, applying(fused), applying(eqx.nn), (x,), "reference")


def test_batch_norm_spans_several_named_axes(native_backend, x64, rng):
    def applying(module):
        layer, state = eqx.nn.make_with_state(module.BatchNorm)(3, ("batch", "time"), mode="batch")
        return jax.vmap(lambda x: over_batch(layer, state, x), 0, (0, None), axis_name="time")

    x = normal(rng, (2, 4, 3, 5), "float64")
    assert_same_passes(rng, applying(fused), applying(eqx.nn), (x,), native_backend)


def test_result_and_state_types_are_equinoxs():
    def types(module, name, x, arguments, **settings):
        def call(x):
            made = eqx.nn.make_with_state(getattr(module, name))(*arguments, **settings)
            return over_batch(*made, x)

        return types_of(jax.eval_shape(call, jax.ShapeDtypeStruct((2, 4, 3), x)))

    layers = [("GroupNorm", (2, 4), {})] + [
        ("BatchNorm", (4, "batch"), dict(mode="batch", inference=flag)) for flag in (False, True)
    ]
    for (name, arguments, settings), (x, dtype), affine in itertools.product(
        layers, [("bfloat16", None), ("bfloat16", "bfloat16")], [False, True]
    ):
        settings = dict(settings, dtype=dtype, channelwise_affine=affine)
        ours, theirs = (types(m, name, x, arguments, **settings) for m in (fused, eqx.nn))
        assert ours == theirs, (name, x, settings)


class Model(eqx.Module):
    linears: list
    norms: list
    is_fused: bool = eqx.field(static=True)

    def __init__(self, is_fused):
        module, extra = (fused, dict(activation="silu")) if is_fused else (eqx.nn, {})
        self.is_fused = is_fused
        self.linears = list(normal(np.random.default_rng(0), (4, 8, 8), float, spread=0.3))
        self.linears = list(map(jnp.asarray, self.linears))
        self.norms = [module.BatchNorm(8, "batch", momentum=0.9, mode=m, **extra) for m in MODES]
        self.norms.append(module.GroupNorm(2, 8, **extra))

    def __call__(self, x, state):
        for linear, norm in zip(self.linears, self.norms, strict=False):
            if self.is_fused:
                x, state = norm(linear @ x, state, residual=x)
            else:
                y, state = norm(linear @ x, state)
                x = jax.nn.silu(y + x)
        return self.linears[-1] @ x.mean(1), state


def test_checkpoints_load_both_ways_and_inference_mode_freezes(native_backend, rng, tmp_path):
    x = normal(rng, (4, 8, 5))
    made = [eqx.nn.make_with_state(Model)(is_fused) for is_fused in (True, False)]
    predict = eqx.filter_jit(
        lambda model, state: over_batch(eqx.nn.inference_mode(model), state, x)
    )
    for source, target in (made, made[::-1]):
        model, state = with_random_floats(rng, source)
        saved = model, state.set(model.norms[0].batch_counter, jnp.array(7))
        eqx.tree_serialise_leaves(tmp_path / "model.eqx", saved)
        loaded = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", target)
        with jax.default_matmul_precision("highest"):
            (actual, after), (expected, _) = predict(*loaded), predict(*saved)
        assert_close(actual, expected)
        assert_trees_close(after, saved[1])


def test_twenty_training_steps_match(native_backend, x64, rng):
    data = batches(rng, (8, 8, 5), classes=3)

    def trained(is_fused, backend):
        model, state = eqx.nn.make_with_state(Model)(is_fused)
        params, static = eqx.partition(model, eqx.is_inexact_array)

        def apply(params, state, x):
            return over_batch(eqx.combine(params, static), state, x)

        return train(apply, params, state, data, backend)

    assert_trees_close(trained(True, native_backend), trained(False, "reference"))


def test_layers_work_in_sequential(native_backend, rng):
    def applying(module):
        layers = [module.BatchNorm(4, "batch", mode="batch"), module.GroupNorm(2, 4)]
        made = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
        return jax.jit(lambda x: over_batch(*made, x))

    x = normal(rng, (3, 4, 5))
    assert_trees_close(applying(fused)(x), applying(eqx.nn)(x))


def test_bad_arguments_are_named():
    with pytest.warns(UserWarning, match="defaults to 'ema'"):
        layer, state = eqx.nn.make_with_state(fused.BatchNorm)(4, "batch")
    with pytest.raises(ValueError, match=r"got shape \(2, 4\). Map the layer over a batch"):
        layer(np.ones((2, 4)), state)
    with pytest.raises(ValueError, match="axis_name must be bound"):
        layer(np.ones((4, 2)), state)
    with pytest.raises(ValueError, match="divisor of the 5 channels; got 2"):
        fused.GroupNorm(2, channelwise_affine=False)(np.ones((5, 2)))
    with pytest.raises(ValueError, match="GroupNorm: activation must be"):
        fused.GroupNorm(2, 4, activation=jax.nn.tanh)
