"""Language models' training steps: with flax's norms and optax's loss, and with ours."""

import dataclasses
import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxmps

from .models import random_variables
from .steps import Model, Objective, Step
from .sublayers import Branch, Dense, attention

_ROTARY_BASE = 1e4
# BERT predicts this share of the tokens.
_MASKED_SHARE = 0.15
_DROPOUT_RATE = 0.1


def _head_loss(fused: bool, hidden: jax.Array, weights: jax.Array, labels: jax.Array) -> jax.Array:
    weights = weights.astype(hidden.dtype)
    if fused:
        return jaxmps.linear_cross_entropy(hidden, weights, labels)
    logits = (hidden @ weights).astype("float32")
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _loss_and_accuracy(
    fused: bool,
    hidden: jax.Array,
    weights: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    mask: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    weights, shares = weights.astype(hidden.dtype), mask / mask.sum()
    if fused:
        options: Any = dict(bias=bias, weights=shares, reduction="sum")
        loss, top = jaxmps.linear_cross_entropy(
            hidden, weights, labels, return_argmax=True, **options
        )
    else:
        logits = hidden @ weights
        logits = (
            logits if bias is None else logits + bias.astype(logits.dtype)[None, None]
        ).astype("float32")
        terms = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        loss, top = (terms * shares).sum(), logits.argmax(-1)
    return loss, ((top == labels) * shares).sum()


def _rotated(heads: jax.Array) -> jax.Array:
    """Rotary position embeddings, for an array of (batch, length, heads, width)."""
    length, half = heads.shape[1], heads.shape[-1] // 2
    angles = jnp.outer(jnp.arange(length), _ROTARY_BASE ** -(jnp.arange(half) / half))[
        None, :, None
    ]
    first, second = jnp.split(heads, 2, -1)
    cosine, sine = jnp.cos(angles), jnp.sin(angles)
    halves = first * cosine - second * sine, second * cosine + first * sine
    return jnp.concatenate(halves, -1).astype(heads.dtype)


class AddNorm(nn.Module):
    """Adds a branch to the residual stream. Returns the norm of the sum, and the sum."""

    is_rms: bool
    fused: bool

    @nn.compact
    def __call__(self, x: jax.Array, branch: Branch | None = None) -> tuple[jax.Array, jax.Array]:
        names = ["scale"] if self.is_rms else ["scale", "bias"]
        params = {name: self.param(name, nn.initializers.ones, x.shape[-1:]) for name in names}
        if self.fused and branch is not None:
            add_norm = jaxmps.add_rms_norm if self.is_rms else jaxmps.add_layer_norm
            return add_norm(
                x,
                branch.values,
                *params.values(),
                branch_bias=branch.bias,
                branch_scale=None if branch.kept is None else 1 / branch.keep_rate,
                branch_mask=branch.kept,
            )
        x = x if branch is None else x + branch.value()
        if self.fused:
            return (jaxmps.rms_norm if self.is_rms else jaxmps.layer_norm)(x, *params.values()), x
        layer = (nn.RMSNorm if self.is_rms else nn.LayerNorm)(1e-5, x.dtype, parent=None)
        return layer.apply({"params": params}, x), x


class Transformer(nn.Module):
    """A language model of one of four families. It returns its loss and its accuracy.

    gpt2    layer norm, GELU, learned positions and tied embeddings
    bert    the same, but with each norm after its sum, dropout, and a loss on some tokens
    llama   RMS norm, SwiGLU, rotary positions and no biases
    qwen3   the same, with tied embeddings, grouped queries, and a norm of each query and key
    """

    family: Literal["gpt2", "bert", "llama", "qwen3"]
    layers: int
    width: int
    classes: int
    tokens: tuple[int, int]
    dtype: str
    fused: bool = False

    @property
    def is_llama_like(self) -> bool:
        return self.family in ("llama", "qwen3")

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        return nn.Dense(features, use_bias=not self.is_llama_like, dtype=self.dtype)(x)

    def project(self, x: jax.Array) -> Branch:
        """The dense layer that ends a sublayer."""
        if self.is_llama_like:
            return Branch(self.dense(x, self.width))
        return Branch(*Dense(self.width)(x))

    def gelu_layer(self, x: jax.Array, features: int) -> jax.Array:
        gelu = functools.partial(nn.gelu, approximate=self.family == "gpt2")
        if not self.fused:
            return gelu(self.dense(x, features))
        inner, bias = Dense(features)(x)
        return jaxmps.activate(inner, gelu, bias=bias)

    def norm(self, x: jax.Array, branch: Branch | None = None) -> tuple[jax.Array, jax.Array]:
        return AddNorm(self.is_llama_like, self.fused)(x, branch)

    def attend(self, x: jax.Array) -> jax.Array:
        if self.family == "qwen3":
            queries, keys, values = (
                self.dense(x, share * self.width).reshape(*x.shape[:2], -1, 128)
                for share in (2, 1, 1)
            )
            queries, keys = self.norm(queries)[0], self.norm(keys)[0]
        else:
            heads = self.dense(x, 3 * self.width).reshape(*x.shape[:2], -1, 64)
            queries, keys, values = jnp.split(heads, 3, 2)
        if self.is_llama_like:
            queries, keys = _rotated(queries), _rotated(keys)
        return attention(queries, keys, values, is_causal=self.family != "bert")

    def expand(self, x: jax.Array) -> jax.Array:
        features = (3 if self.family == "qwen3" else 4) * self.width
        if not self.is_llama_like:
            return self.gelu_layer(x, features)
        gate, up = self.dense(x, features), self.dense(x, features)
        return jaxmps.activate(gate, "silu", multiplier=up) if self.fused else nn.silu(gate) * up

    def decode(self, x: jax.Array) -> jax.Array:
        branch = None
        for sublayer in [self.attend, self.expand] * self.layers:
            y, x = self.norm(x, branch)
            branch = self.project(sublayer(y))
        return self.norm(x, branch)[0]

    def encode(self, x: jax.Array) -> jax.Array:
        x = nn.Dropout(_DROPOUT_RATE, deterministic=False)(self.norm(x)[0])
        for sublayer in [self.attend, self.expand] * self.layers:
            kept = jax.random.bernoulli(self.make_rng("dropout"), 1 - _DROPOUT_RATE, x.shape)
            branch = self.project(sublayer(x))._replace(kept=kept, keep_rate=1 - _DROPOUT_RATE)
            x, _ = self.norm(x, branch)
        return self.norm(self.gelu_layer(x, self.width))[0]

    @nn.compact
    def __call__(
        self, tokens: jax.Array, labels: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        embed = nn.Embed(self.classes, self.width, self.dtype)
        x, weights, bias = embed(tokens), embed.embedding.T, None
        if not self.is_llama_like:
            x += nn.Embed(self.tokens[1], self.width, self.dtype)(jnp.arange(self.tokens[1])[None])
        if self.family == "llama":
            weights = self.param("head", nn.initializers.zeros, weights.shape)
        if self.family == "bert":
            bias = self.param("bias", nn.initializers.zeros, (self.classes,))
        hidden = self.encode(x) if self.family == "bert" else self.decode(x)
        return _loss_and_accuracy(self.fused, hidden, weights, bias, labels, mask)


def language_models(gpu: bool) -> list[Model]:
    if gpu:
        gpt2 = Transformer("gpt2", 12, 768, 50257, (16, 1024), "bfloat16")
        llama = Transformer("llama", 8, 1024, 151936, (16, 1024), "bfloat16")
        bert = Transformer("bert", 12, 768, 30522, (32, 512), "bfloat16")
        qwen = Transformer("qwen3", 14, 1024, 151936, (8, 1024), "bfloat16")
    else:
        gpt2 = Transformer("gpt2", 4, 256, 50257, (8, 256), "float32")
        llama = Transformer("llama", 4, 256, 32000, (8, 256), "float32")
        bert = Transformer("bert", 4, 256, 30522, (8, 256), "float32")
        qwen = Transformer("qwen3", 4, 256, 32000, (8, 256), "float32")
    padded = dataclasses.replace(gpt2, classes=50304)
    models = {"GPT-2": gpt2, "GPT-2, padded to 50304 classes": padded, "Llama-like": llama}
    models |= {"BERT": bert, "Qwen3": qwen}
    return [Model(name, functools.partial(language_objective, m)) for name, m in models.items()]


def language_objective(model: Transformer, fused: bool) -> Objective:
    model, keys = dataclasses.replace(model, fused=fused), jax.random.split(jax.random.key(0), 3)
    tokens, labels = jax.random.randint(keys[0], (2, *model.tokens), 0, model.classes)
    share = _MASKED_SHARE if model.family == "bert" else 1.0
    batch = tokens, labels, jax.random.bernoulli(keys[1], share, model.tokens)
    variables = random_variables(jax.eval_shape(model.init, keys[2], *batch))

    def loss(variables: Any, key: jax.Array, *batch: jax.Array) -> Any:
        return model.apply(variables, *batch, rngs={"dropout": key})

    return Objective(loss, (variables, keys[2], *batch), has_aux=True)


def head_sizes(gpu: bool) -> list[tuple[tuple[int, int, int], str]]:
    """Each shape is (rows, width, classes). The second has ten times the rows of the first."""
    if gpu:
        return [((rows, 768, 50257), "bfloat16") for rows in (8192, 81920)]
    return [((rows, 128, 16000), "float32") for rows in (1024, 10240)]


def head_step(rows: int, width: int, classes: int, dtype: str, fused: bool) -> Step:
    keys = jax.random.split(jax.random.key(0), 3)
    hidden = jax.random.normal(keys[0], (rows, width), dtype)
    weights = jax.random.normal(keys[1], (width, classes)) * width**-0.5
    args = hidden, weights, jax.random.randint(keys[2], (rows,), 0, classes)
    gradients = jax.value_and_grad(functools.partial(_head_loss, fused), (0, 1))
    lowered = jax.jit(gradients).lower(*args)
    return Step(lowered, lowered.compile(), args)
