"""Stock models train alike with and without `accelerate`."""

import functools
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from accelerated import outcomes
from flax import nnx
from frameworks import STEPS, assert_trees_close
from harness import run

import jaxmps
from benchmarks.diffusion_transformer import DiT

pytestmark = pytest.mark.slow

WIDTH, CLASSES, TOKENS = 8, 11, (3, 6)
OPTIMIZER = optax.sgd(0.05, momentum=0.9)
cross_entropy = optax.softmax_cross_entropy_with_integer_labels

# The shifts are the convolutions' biases.
CONVOLUTIONAL = {
    "batch_norm + shift + relu": 1,
    "batch_norm + shift + residual + relu": 1,
    "group_norm + shift + silu": 1,
}
_BLOCK = {"layer_norm": 1, "activate + bias": 1, "add_rms_norm + branch_bias": 1}
TRANSFORMER = _BLOCK | {"add_layer_norm + branch_bias": 1}
# equinox's attention has no bias.
EQUINOX_TRANSFORMER = _BLOCK | {"add_layer_norm": 1}
HEAD = {"linear_cross_entropy": 1}


@pytest.fixture
def images(rng):
    labels = rng.integers(3, size=(STEPS, 6))
    colours = np.array([[2, 0], [0, 2], [-2, -2]])
    return rng.normal(colours[labels][:, :, None, None], size=(STEPS, 6, 4, 4, 2)), labels


@pytest.fixture
def texts(rng):
    tokens = rng.integers(CLASSES, size=(STEPS, *TOKENS))
    return tokens, (3 * tokens + 1) % CLASSES


def kernels_of(objective, *args):
    """The sites, without the convolutions that only a CPU rewrites as matmuls."""
    return {
        outcome: n for outcome, n in outcomes(objective, *args).items() if outcome != "a matmul"
    }


def assert_trains_alike(objective, params, state, data, sites, backend, calls=7):
    """For `loss, state = objective(params, state, *batch)`."""
    assert kernels_of(objective, params, state, *(part[0] for part in data)) == sites

    def training(objective):
        def step(carry, batch):
            params, state, momenta = carry
            (loss, state), grads = jax.value_and_grad(objective, has_aux=True)(
                params, state, *batch
            )
            updates, momenta = OPTIMIZER.update(grads, momenta)
            return (optax.apply_updates(params, updates), state, momenta), loss

        return lambda params, state: jax.lax.scan(
            step, (params, state, OPTIMIZER.init(params)), data
        )

    expected = jax.jit(training(objective))(params, state)
    # On a GPU, XLA sums an embedding's gradient in any order.
    fast = training(jaxmps.accelerate(objective))
    actual = run(fast, params, state, backend=backend, calls=calls, repeats=False)
    assert_trees_close(actual, expected)
    losses = actual[1]
    assert losses.shape == (STEPS,) and losses[-3:].mean() < 0.8 * losses[:3].mean()


def drawn(rng, types):
    """In float64, with vectors near 1, so that any can be a variance."""

    def draw(like):
        if not jnp.issubdtype(like.dtype, jnp.floating):
            return like
        return (
            rng.uniform(0.5, 1.5, like.shape) if like.ndim < 2 else rng.normal(0, 0.3, like.shape)
        )

    return jax.tree.map(draw, types)


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(False)(nn.Conv(WIDTH, (3, 3))(x)))
        x = nn.relu(x + nn.BatchNorm(False, momentum=0.8)(nn.Conv(WIDTH, (1, 1))(x)))
        x = nn.silu(nn.GroupNorm(2)(nn.Conv(WIDTH, (1, 1))(x)))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=False)(x.mean((1, 2))))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(CLASSES, WIDTH)
        x = embed(tokens)
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return embed.attend(nn.RMSNorm()(x))


def test_a_convolutional_network_in_linen(exact_backend, rng, images):
    def objective(params, state, x, labels):
        statistics, key = state
        key, dropout = jax.random.split(key)
        logits, statistics = LinenNetwork().apply(
            {"params": params, **statistics}, x, mutable=["batch_stats"], rngs=dropout
        )
        return cross_entropy(logits, labels).mean(), (statistics, key)

    key = jax.random.PRNGKey(0)
    variables = drawn(rng, jax.eval_shape(LinenNetwork().init, key, images[0][0]))
    params = variables.pop("params")
    sites = CONVOLUTIONAL | HEAD
    assert_trains_alike(objective, params, (variables, key), images, sites, exact_backend)


def test_a_transformer_in_linen(exact_backend, rng, texts):
    def objective(params, state, tokens, labels):
        return cross_entropy(LinenTransformer().apply(params, tokens), labels).mean(), state

    params = drawn(rng, jax.eval_shape(LinenTransformer().init, jax.random.key(0), texts[0][0]))
    assert_trains_alike(objective, params, (), texts, TRANSFORMER | HEAD, exact_backend)


WIDE = dict(param_dtype="float64", kernel_init=lambda key, shape, dtype: np.zeros(shape, dtype))


class NnxNetwork(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(2, WIDTH, (3, 3), rngs=rngs, **WIDE)
        self.second, self.third = (nnx.Conv(WIDTH, WIDTH, (1, 1), rngs=rngs, **WIDE) for _ in "ab")
        self.stem_norm, self.block_norm = (nnx.BatchNorm(WIDTH, rngs=rngs) for _ in "ab")
        self.group_norm = nnx.GroupNorm(WIDTH, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(WIDTH, 3, rngs=rngs, **WIDE)

    def __call__(self, x):
        x = nnx.relu(self.stem_norm(self.first(x)))
        x = nnx.relu(x + self.block_norm(self.second(x)))
        x = nnx.silu(self.group_norm(self.third(x)))
        return self.head(self.dropout(x.mean((1, 2))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(CLASSES, WIDTH, param_dtype="float64", rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs, **WIDE)
        self.first_norm, self.second_norm = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in "ab")
        self.up, self.down = (nnx.Linear(WIDTH, WIDTH, rngs=rngs, **WIDE) for _ in "ab")
        self.last_norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Linear(WIDTH, CLASSES, rngs=rngs, **WIDE)

    def __call__(self, tokens):
        x = self.embed(tokens)
        x += self.attention(self.first_norm(x))
        x += self.down(nnx.gelu(self.up(self.second_norm(x))))
        return self.head(self.last_norm(x))


@pytest.mark.parametrize(
    ("network", "data", "sites"),
    [(NnxNetwork, "images", CONVOLUTIONAL), (NnxTransformer, "texts", TRANSFORMER)],
)
def test_nnx_models_change_in_place(exact_backend, rng, request, network, data, sites):
    def objective(model, x, labels):
        return cross_entropy(model(x), labels).mean()

    def trained(objective):
        @nnx.jit
        def step(model, optimizer, *batch):
            loss, grads = nnx.value_and_grad(objective)(model, *batch)
            optimizer.update(model, grads)
            return loss

        model = nnx.clone(start)
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
        text = step.lower(model, optimizer, *data[0]).compile().as_text()
        losses = np.array([step(model, optimizer, *batch) for batch in data])
        return text, (losses, nnx.state(model, nnx.Not(nnx.RngKey)))

    start, data = network(nnx.Rngs(0)), [*zip(*request.getfixturevalue(data), strict=True)]
    floats = nnx.state(start, nnx.Any(nnx.Param, nnx.BatchStat))
    nnx.update(start, jax.tree.map(jnp.asarray, drawn(rng, floats)))
    assert kernels_of(objective, start, *data[0]) == sites | HEAD
    (text, actual), (_, expected) = trained(jaxmps.accelerate(objective)), trained(objective)
    assert text.count(f'"jaxmps_{exact_backend}"') >= 7
    assert_trees_close(actual, expected)
    assert actual[0][-3:].mean() < 0.8 * actual[0][:3].mean()


class EquinoxNetwork(eqx.Module):
    convolutions: list
    norms: list
    head: eqx.nn.Linear

    def __init__(self, mode, key):
        self.convolutions = [eqx.nn.Conv2d(n, WIDTH, 1, key=key) for n in (2, WIDTH, WIDTH)]
        self.norms = [eqx.nn.BatchNorm(WIDTH, "batch", mode=mode, momentum=0.5) for _ in "ab"]
        self.norms.append(eqx.nn.GroupNorm(2, WIDTH))
        self.head = eqx.nn.Linear(WIDTH, 3, key=key)

    def __call__(self, x, state):
        x, state = self.norms[0](self.convolutions[0](x.T), state)
        x = jax.nn.relu(x)
        y, state = self.norms[1](self.convolutions[1](x), state)
        x = jax.nn.silu(self.norms[2](self.convolutions[2](jax.nn.relu(x + y))))
        return self.head(x.mean((1, 2))), state


class EquinoxTransformer(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norms: list
    layers: list

    def __init__(self, key):
        self.embed = eqx.nn.Embedding(CLASSES, WIDTH, key=key)
        self.attention = eqx.nn.MultiheadAttention(2, WIDTH, key=key)
        self.norms = [eqx.nn.LayerNorm(WIDTH), eqx.nn.LayerNorm(WIDTH), eqx.nn.RMSNorm(WIDTH)]
        self.layers = [eqx.nn.Linear(WIDTH, n, key=key) for n in (WIDTH, WIDTH, CLASSES)]

    def __call__(self, tokens, state):
        norms, (up, down, head) = [*map(jax.vmap, self.norms)], map(jax.vmap, self.layers)
        x = jax.vmap(self.embed)(tokens)
        x += self.attention(*[norms[0](x)] * 3)
        x += down(jax.nn.gelu(up(norms[1](x))))
        return head(norms[2](x)), state


# In this mode equinox trains by the running statistics.
BY_RUNNING_STATISTICS = {
    "batch_norm_inference + relu": 1,
    "batch_norm_inference + residual + relu": 1,
    "group_norm + shift + silu": 1,
}


@pytest.mark.parametrize(
    ("network", "options", "data", "sites"),
    [
        (EquinoxNetwork, ["batch"], "images", CONVOLUTIONAL),
        (EquinoxNetwork, ["ema"], "images", BY_RUNNING_STATISTICS),
        (EquinoxTransformer, [], "texts", EQUINOX_TRANSFORMER),
    ],
)
def test_equinox_models(exact_backend, rng, request, network, options, data, sites):
    def objective(params, state, x, labels):
        model = eqx.combine(params, rest)
        logits, state = jax.vmap(model, (0, None), (0, None), "batch")(x, state)
        return cross_entropy(logits, labels).mean(), state

    with jax.numpy_rank_promotion("allow"):
        model, state = eqx.nn.make_with_state(network)(*options, jax.random.key(0))
        params, rest = eqx.partition(model, eqx.is_inexact_array)
        data = request.getfixturevalue(data)
        assert_trains_alike(objective, drawn(rng, params), state, data, sites | HEAD, exact_backend)


# A small MobileNet: a stem, an inverted residual block, and a strided depthwise convolution.
WIDE_CHANNELS = 2 * WIDTH
MOBILE = {
    "depthwise_conv": 1,
    "depthwise_conv + padding + bias": 1,
    "batch_norm + relu6": 3,
} | HEAD


class LinenMobileNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        def normalised(layer, x):
            return nn.relu6(nn.BatchNorm(False)(layer(x)))

        conv = functools.partial(nn.Conv, use_bias=False)
        x = normalised(conv(WIDTH, (3, 3)), x)
        y = normalised(conv(WIDE_CHANNELS, (1, 1)), x)
        y = normalised(conv(WIDE_CHANNELS, (3, 3), feature_group_count=WIDE_CHANNELS), y)
        x = jnp.pad(x + conv(WIDTH, (1, 1))(y), [(0, 0), (1, 2), (1, 2), (0, 0)])
        x = nn.Conv(WIDTH, (5, 5), 2, "VALID", feature_group_count=WIDTH)(x)
        return nn.Dense(3)(x.mean((1, 2)))


def test_a_mobilenet_in_linen(exact_backend, rng, images):
    def objective(params, state, x, labels):
        logits, state = LinenMobileNet().apply({"params": params, **state}, x, mutable=[*state])
        return cross_entropy(logits, labels).mean(), state

    variables = drawn(rng, jax.eval_shape(LinenMobileNet().init, jax.random.key(0), images[0][0]))
    params = variables.pop("params")
    assert_trains_alike(objective, params, variables, images, MOBILE, exact_backend)


class EquinoxMobileNet(eqx.Module):
    convolutions: list
    norms: list
    head: eqx.nn.Linear

    def __init__(self, key):
        conv = functools.partial(eqx.nn.Conv2d, use_bias=False, key=key)
        self.convolutions = [
            conv(2, WIDTH, 3, padding=1),
            conv(WIDTH, WIDE_CHANNELS, 1),
            conv(WIDE_CHANNELS, WIDE_CHANNELS, 3, padding=1, groups=WIDE_CHANNELS),
            conv(WIDE_CHANNELS, WIDTH, 1),
            conv(WIDTH, WIDTH, 5, 2, groups=WIDTH, use_bias=True),
        ]
        widths = WIDTH, WIDE_CHANNELS, WIDE_CHANNELS
        self.norms = [eqx.nn.BatchNorm(width, "batch", mode="batch") for width in widths]
        self.head = eqx.nn.Linear(WIDTH, 3, key=key)

    def __call__(self, x, state):
        maps = [x.T]
        for convolution, norm in zip(self.convolutions, self.norms, strict=False):
            y, state = norm(convolution(maps[-1]), state)
            maps.append(jax.nn.relu6(y))
        x = jnp.pad(maps[1] + self.convolutions[3](maps[3]), [(0, 0), (1, 2), (1, 2)])
        return self.head(self.convolutions[4](x).mean((1, 2))), state


def test_a_mobilenet_in_equinox(exact_backend, rng, images):
    def objective(params, state, x, labels):
        model = eqx.combine(params, rest)
        logits, state = jax.vmap(model, (0, None), (0, None), "batch")(x, state)
        return cross_entropy(logits, labels).mean(), state

    with jax.numpy_rank_promotion("allow"):
        model, state = eqx.nn.make_with_state(EquinoxMobileNet)(jax.random.key(0))
        params, rest = eqx.partition(model, eqx.is_inexact_array)
        assert_trains_alike(objective, drawn(rng, params), state, images, MOBILE, exact_backend)


def keras_mobilenet():
    def layer(name, *args, **options):
        return getattr(keras.layers, name)(*args, **options)

    def normalised(x):
        return layer("ReLU", 6)(layer("BatchNormalization")(x))

    images = keras.Input((4, 4, 2))
    x = normalised(layer("Conv2D", WIDTH, 3, padding="same", use_bias=False)(images))
    y = normalised(layer("Conv2D", WIDE_CHANNELS, 1, use_bias=False)(x))
    y = normalised(layer("DepthwiseConv2D", 3, padding="same", use_bias=False)(y))
    x = layer("Add")([x, layer("Conv2D", WIDTH, 1, use_bias=False)(y)])
    x = layer("DepthwiseConv2D", 5, 2)(layer("ZeroPadding2D", ((1, 2), (1, 2)))(x))
    return keras.Model(images, layer("Dense", 3)(layer("GlobalAveragePooling2D")(x)))


def test_a_mobilenet_in_keras(exact_backend, rng, images):
    def objective(params, state, x, labels):
        logits, state = model.stateless_call(params, state, x, training=True)
        return cross_entropy(logits, labels).mean(), state

    # Keras computes in float32, whatever it is given.
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        model = keras_mobilenet()
        variables = model.trainable_variables, model.non_trainable_variables
        params, state = drawn(rng, [[variable.value for variable in some] for some in variables])
        params, state = jax.tree.map(np.float32, (params, state))
        assert_trains_alike(objective, params, state, images, MOBILE, exact_backend)


class Bert(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, dropout = nn.Embed(CLASSES, WIDTH), nn.Dropout(0.1, deterministic=False)
        x = embed(tokens)
        for _ in range(2):
            x = nn.LayerNorm()(x + dropout(nn.MultiHeadDotProductAttention(2)(x)))
            inner = nn.gelu(nn.Dense(2 * WIDTH)(x), approximate=False)
            x = nn.LayerNorm()(dropout(nn.Dense(WIDTH)(inner)) + x)
        return embed.attend(x)


def test_bert_with_dropout(exact_backend, rng, texts):
    def objective(params, key, tokens, labels):
        key, dropout = jax.random.split(key)
        return cross_entropy(Bert().apply(params, tokens, rngs=dropout), labels).mean(), key

    key = jax.random.PRNGKey(0)
    params = drawn(rng, jax.eval_shape(Bert().init, key, texts[0][0]))
    sites = {"add_layer_norm + branch_bias + branch_scale + branch_mask": 4, "activate + bias": 2}
    assert_trains_alike(objective, params, key, texts, sites | HEAD, exact_backend)


def test_a_diffusion_transformer(exact_backend, rng):
    """Its attention is flax's, since JAX's own takes the softmax in float32."""
    model, latents = DiT(2, 64, "float64"), rng.normal(size=(STEPS, 3, 4, 4, 2))
    data = latents, rng.normal(size=(STEPS, 3, 5)), rng.integers(9, size=(STEPS, 3))

    def objective(params, state, latents, *conditions):
        errors = model.apply(params, latents, *conditions) - latents.reshape(3, 4, 8)
        return 0.1 * jnp.square(errors).mean(), state

    def attention(*arrays, **options):
        return nn.dot_product_attention(*arrays)

    with mock.patch("jax.nn.dot_product_attention", attention):
        types = jax.eval_shape(model.init, jax.random.key(0), *(part[0] for part in data))
        params = jax.tree.map(lambda like: rng.normal(0, 0.1, like.shape), types)
        sites = {
            "layer_norm + modulation": 1,
            "add_layer_norm + branch_bias + branch_scale + modulation": 4,
            "activate + bias": 3,
            "activate": 3,
        }
        assert_trains_alike(objective, params, (), data, sites, exact_backend)
