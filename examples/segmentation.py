"""Trains a small U-Net to tell discs from squares in noisy images, and draws its predictions.

Group norm and its activation are one fused layer. The loss takes a class index and a weight for
each pixel; as in the U-Net paper, pixels at a boundary weigh more.
"""

import argparse
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import jaxmps
from jaxmps.nnx import GroupNorm

CLASSES = {"background": "#f0f0f0", "disc": "#0072b2", "square": "#e69f00"}
SIZE, BATCH, BOUNDARY_WEIGHT = 32, 8, 3.0


def scenes(rng, count):
    """Draws random images, with a label and a weight for each pixel."""
    rows, columns = np.mgrid[:SIZE, :SIZE]
    labels = np.zeros((count, SIZE, SIZE), np.int32)
    for label in labels:
        for corner in rng.permutation([(8, 8), (8, 24), (24, 8), (24, 24)])[:3]:
            row, column = corner + rng.uniform(-2, 2, 2)
            kind, radius = rng.integers(1, 3), rng.uniform(4, 6)
            distance = np.hypot if kind == 1 else np.maximum
            label[distance(abs(rows - row), abs(columns - column)) <= radius] = kind
    images = (labels > 0) + rng.normal(0, 0.15, labels.shape)
    neighbours = [np.roll(labels, shift, axis) for shift in (-1, 1) for axis in (1, 2)]
    weights = np.where((neighbours != labels).any(0), BOUNDARY_WEIGHT, 1)
    return images[..., None].astype(np.float32), labels, weights.astype(np.float32)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, rngs, stride=1):
        self.conv = nnx.Conv(inputs, outputs, (3, 3), stride, use_bias=False, rngs=rngs)
        self.norm = GroupNorm(outputs, num_groups=4, activation="silu", rngs=rngs)

    def __call__(self, x, residual=None):
        return self.norm(self.conv(x), residual=residual)


class UNet(nnx.Module):
    def __init__(self, width, depth, rngs):
        self.stem = Block(1, width, rngs)
        self.down = nnx.List(Block(width, width, rngs, stride=2) for _ in range(depth))
        self.up = nnx.List(Block(width, width, rngs) for _ in range(depth))
        self.head = nnx.Linear(width, len(CLASSES), rngs=rngs)

    def __call__(self, x):
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(x)
        for block in self.up:
            x = block(jnp.repeat(jnp.repeat(x, 2, 1), 2, 2), residual=skips.pop())
        return self.head(x)


@nnx.jit
def step(model, optimizer, images, labels, weights):
    def loss(model):
        return jaxmps.loss(model(images), labels, kind="softmax_cross_entropy", weights=weights)

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def draw(path, images, labels, predictions):
    figure = Figure(figsize=(1.4 * len(images), 4.6), layout="constrained")
    classes = dict(cmap=ListedColormap(list(CLASSES.values())), vmin=0, vmax=len(CLASSES) - 1)
    rows = {"image": images[..., 0], "truth": labels, "prediction": predictions}
    for axes, (name, pictures) in zip(figure.subplots(3, len(images)), rows.items(), strict=True):
        axes[0].set_ylabel(name)
        for axis, picture in zip(axes, pictures, strict=True):
            axis.imshow(picture, **(dict(cmap="gray") if name == "image" else classes))
            axis.set(xticks=[], yticks=[])
    figure.suptitle("Unseen scenes: discs in blue, squares in orange")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--depth", type=int, default=2, choices=range(1, 6))
    parser.add_argument("--output", type=Path, default=Path("segmentation.png"))
    args = parser.parse_args(argv)
    args.output.parent.mkdir(parents=True, exist_ok=True)

    rng, model = np.random.default_rng(0), UNet(16, args.depth, nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(1e-2, args.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    for index in range(1, args.steps + 1):
        value = step(model, optimizer, *scenes(rng, BATCH))
        if index in (1, args.steps) or index % 50 == 0:
            print(f"step {index}: loss {value:.4f}")

    images, labels, _ = scenes(rng, 32)
    predictions = np.asarray(nnx.jit(UNet.__call__)(model, images)).argmax(-1)
    for index, name in enumerate(CLASSES):
        truth, found = labels == index, predictions == index
        print(
            f"{name}: intersection over union {(truth & found).sum() / (truth | found).sum():.3f}"
        )
    draw(args.output, images[:6], labels[:6], predictions[:6])
    print("saved", args.output)


if __name__ == "__main__":
    main()
