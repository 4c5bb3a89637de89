"""Trains a small residual network on scikit-learn's handwritten digits.

XLA does the convolutions; jaxmps does batch norm, with its ReLU and skip connection, and the loss.
"""

import argparse
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxmps

WIDTH, BLOCKS, BATCH, MOMENTUM = 32, 2, 64, 0.9


def initialise(key: jax.Array) -> tuple[Any, Any]:
    """Returns the parameters, and a running (mean, variance) for each layer."""
    keys = iter(jax.random.split(key, 2 * BLOCKS + 2))
    draw = jax.nn.initializers.he_normal()
    layers = [
        {
            "kernel": draw(next(keys), (3, 3, inputs, WIDTH)),
            "gamma": jnp.ones(WIDTH),
            "beta": jnp.zeros(WIDTH),
        }
        for inputs in [1] + [WIDTH] * 2 * BLOCKS
    ]
    running = [(jnp.zeros(WIDTH), jnp.ones(WIDTH)) for _ in layers]
    return {"layers": layers, "head": draw(next(keys), (WIDTH, 10))}, running


def network(params: Any, running: Any, x: jax.Array, training: bool) -> tuple[jax.Array, Any]:
    """Returns the logits and the updated running statistics."""
    running = list(running)

    def layer(index: int, x: jax.Array, residual: jax.Array | None = None) -> jax.Array:
        p = params["layers"][index]
        x = jax.lax.conv_general_dilated(
            x, p["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        fused: Any = dict(activation="relu", residual=residual)
        if not training:
            return jaxmps.batch_norm_inference(x, p["gamma"], p["beta"], *running[index], **fused)
        y, moments = jaxmps.batch_norm(x, p["gamma"], p["beta"], **fused)
        batch = (moments.mean, moments.variance)
        running[index] = optax.incremental_update(batch, running[index], 1 - MOMENTUM)
        return y

    x = layer(0, x)
    for block in range(BLOCKS):
        x = layer(2 * block + 2, layer(2 * block + 1, x), residual=x)
    return x.mean((1, 2)) @ params["head"], running


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--steps", type=int, help="at most this many in each epoch")
    options = parser.parse_args()
    epochs = options.epochs

    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(
        images, digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    steps = min(len(train_x) // BATCH, options.steps or len(train_x))
    optimizer = optax.adamw(optax.cosine_decay_schedule(1e-2, epochs * steps))

    def loss(params: Any, running: Any, x: jax.Array, labels: jax.Array) -> Any:
        logits, running = network(params, running, x, training=True)
        return jaxmps.loss(logits, labels, kind="softmax_cross_entropy"), running

    @jax.jit
    def step(state: Any, x: jax.Array, labels: jax.Array) -> Any:
        params, running, optimizer_state = state
        (value, running), gradients = jax.value_and_grad(loss, has_aux=True)(
            params, running, x, labels
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), running, optimizer_state), value

    params, running = initialise(jax.random.key(0))
    state = (params, running, optimizer.init(params))

    # Each backend has its own custom-call target, so the lowered program shows which one runs.
    program = step.lower(state, train_x[:BATCH], train_y[:BATCH]).as_text()
    used = sorted(set(re.findall(r"custom_call @jaxmps_(\w+)", program))) or ["reference"]
    print("backend:", ", ".join(used), flush=True)

    rng = np.random.default_rng(0)
    with trange(epochs, desc="training", unit="epoch") as progress:
        for _ in progress:
            for batch in rng.permutation(len(train_x))[: steps * BATCH].reshape(steps, BATCH):
                state, value = step(state, train_x[batch], train_y[batch])
            progress.set_postfix(loss=f"{value:.4f}")

    logits, _ = jax.jit(network, static_argnums=3)(state[0], state[1], test_x, False)
    print(f"test accuracy: {np.mean(logits.argmax(-1) == test_y):.4f}")


if __name__ == "__main__":
    main()
