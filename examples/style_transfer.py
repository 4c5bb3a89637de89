"""Trains a small network to repaint a photograph in the colours and textures of another.

python examples/style_transfer.py [--content photo.jpg] [--style painting.jpg]

The network is a small version of that of Johnson, Alahi and Fei-Fei (2016), built from MPS's nodes.
Each instance norm has a data source, which updates its gamma and beta. The loss compares the
responses to random filters, so nothing is downloaded. The default photographs ship with
scikit-learn: china.jpg by danielbuechele and flower.jpg by vultilion, both under CC BY 2.0.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from tqdm import trange

import jaxmps
from jaxmps import mps

SIDE, CROP, BATCH = 256, 64, 4
CONTENT_WEIGHT = 100


def convolve(filters, x, stride=1):
    """Zeros around the image would give the painting a dark frame, so it is reflected."""
    x, layout = jaxmps.pad(x, len(filters) // 2), ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, filters, (stride,) * 2, "VALID", None, None, layout)


def random_filters(rng, window, inputs, outputs):
    shape = window, window, inputs, outputs
    return rng.normal(0, (window * window * inputs) ** -0.5, shape).astype(np.float32)


def network(rng, width):
    """Returns the node that gives the painting."""
    optimizer = mps.adam(5e-3)

    def convolution(node, inputs, outputs, stride=1):
        source = mps.FunctionDataSource(
            random_filters(rng, 3, inputs, outputs), optimizer=optimizer
        )
        return mps.FunctionNode(node, functools.partial(convolve, stride=stride), source)

    def block(node, inputs, outputs, stride=1):
        gamma, beta = np.ones(outputs), np.zeros(outputs)
        source = mps.InstanceNormalizationDataSource(gamma, beta, epsilon=1e-5, optimizer=optimizer)
        node = mps.InstanceNormalizationNode(convolution(node, inputs, outputs, stride), source)
        return mps.FunctionNode(node, jax.nn.relu)

    node = block(block(mps.ImageNode("photo"), 3, width), width, 2 * width, stride=2)
    for _ in range(2):
        node = mps.AdditionNode(node, block(node, 2 * width, 2 * width))
    node = mps.FunctionNode(node, functools.partial(jaxmps.upsample, factors=2))
    return mps.FunctionNode(convolution(block(node, 2 * width, width), width, 3), jax.nn.sigmoid)


def textures(filters, images):
    """The Gram matrices of the filters' responses, at three scales."""
    grams = []
    for _ in range(3):
        responses = jaxmps.max_pool(jax.nn.relu(convolve(filters, images - 0.5)), 2, 2)
        pixels = responses.reshape(len(images), -1, responses.shape[-1])
        grams.append(pixels.mT @ pixels / pixels.shape[1])
        images = jaxmps.avg_pool(images, 2, 2)
    return jnp.concatenate(grams, -1)


def outlines(images):
    """The brightness, less that of its surroundings."""
    brightness = jaxmps.avg_pool(images.mean(-1, keepdims=True), 2, 2)
    return brightness - jaxmps.avg_pool(brightness, 9, padding="SAME", count_include_pad=False)


def perceptual_loss(filters, wanted, paintings, photos):
    """One number for each image, in the shape of an image of one pixel."""
    style = ((textures(filters, paintings) - wanted) ** 2).mean((1, 2)) / (wanted**2).mean()
    content = ((outlines(paintings) - outlines(photos)) ** 2).mean((1, 2, 3))
    return (style + CONTENT_WEIGHT * content).reshape(-1, 1, 1, 1)


def photograph(path, default):
    """Returns a square RGB image with values from 0 to 1."""
    image = Image.open(path) if path else Image.fromarray(load_sample_image(default))
    image = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (SIDE, SIDE))
    return np.asarray(image, np.float32) / 255


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--content", type=Path, help="the picture to repaint")
    parser.add_argument("--style", type=Path, help="the picture to imitate")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--width", type=int, default=16, help="feature channels")
    parser.add_argument("--output", type=Path, default=Path("build/style_transfer.png"))
    options = parser.parse_args(arguments)
    try:
        content = photograph(options.content, "china.jpg")
        style = photograph(options.style, "flower.jpg")
        options.output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))

    rng = np.random.default_rng(0)
    filters, painting = random_filters(rng, 3, 3, 32), network(rng, options.width)
    compare = functools.partial(perceptual_loss, filters, textures(filters, style[None]))
    losses = mps.FunctionNode([painting, mps.ImageNode("target", stop_gradient=True)], compare)
    graph = mps.Graph(losses, training=mps.InitialGradientNode(losses).training_graph())

    step, history = jax.jit(mps.Graph.train_step), []
    progress = trange(options.steps, desc="training")
    for _ in progress:
        corners = rng.integers(SIDE - CROP + 1, size=(BATCH, 2))
        crops = np.stack([content[i : i + CROP, j : j + CROP] for i, j in corners])
        values, graph = step(graph, photo=crops, target=crops)
        history.append(float(values.mean()))
        progress.set_postfix(loss=history[-1], refresh=False)
    if history:
        print(f"first loss {history[0]:.3f}\nlast loss {np.mean(history[-10:]):.3f}")

    (painted,) = np.asarray(graph.with_results(painting)(content[None]))
    row = np.concatenate([content, style, painted], 1)
    Image.fromarray(np.uint8(255 * row)).save(options.output)
    print(f"saved the photograph, the style and the painting to {options.output}")
    return graph


if __name__ == "__main__":
    main()
