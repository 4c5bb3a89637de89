"""Trains a residual network on scikit-learn's digits with MPS's nodes, labels and data sources.

python examples/mps_graph.py [--style host] [--save digits.jaxmps]

The digits are the UCI "Optical Recognition of Handwritten Digits" data of Alpaydin and Kaynak.
"""

import argparse

import jax
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxmps import mps

BATCH = 64
CLASSES = 10


def convolve(filters, images):
    return jax.lax.conv_general_dilated(
        images, filters, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def classify(parameters, images):
    logits = images.reshape(len(images), -1) @ parameters["weights"] + parameters["bias"][None]
    return logits.reshape(len(images), 1, 1, CLASSES)


def build(rng, width, style):
    """Returns the training graph, and the node that gives the logits."""
    optimizer = mps.adam(3e-3)
    ones, zeros = np.ones(width), np.zeros(width)

    def random(*shape):
        return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)

    def layer(source, function, parameters):
        data_source = mps.FunctionDataSource(parameters, optimizer=optimizer)
        return mps.FunctionNode(source, function, data_source, training_style=style)

    stem = mps.BatchNormalizationNode(
        layer(mps.ImageNode("digits"), convolve, random(3, 3, 1, width)),
        mps.BatchNormalizationDataSource(
            ones, zeros, zeros, ones, epsilon=1e-5, optimizer=optimizer
        ),
        activation="relu",
        training_style=style,
    )
    branch = mps.InstanceNormalizationNode(
        layer(stem, convolve, random(3, 3, width, width)),
        mps.InstanceNormalizationDataSource(ones, zeros, epsilon=1e-5, optimizer=optimizer),
        training_style=style,
    )
    joined = mps.AdditionNode(stem, branch, minimum_value=0)  # the clamp is a ReLU
    head = dict(weights=random(64 * width, CLASSES), bias=np.zeros(CLASSES, np.float32))
    logits = layer(joined, classify, head)
    # As in MPS, the gradient is that of the sum, so the weight turns it into the batch's mean.
    loss = mps.LossNode(
        logits, "softmax_cross_entropy", "sum", weight=1 / BATCH, reduce_across_batch=True
    )
    return mps.Graph(loss.result_state, training=loss.training_graph()), logits


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--width", type=int, default=16, help="feature channels")
    parser.add_argument(
        "--style", choices=["device", "host"], default="device", help="where updates run"
    )
    parser.add_argument("--save", metavar="FILE", help="save the trained data sources here")
    options = parser.parse_args(arguments)

    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train_images, test_images, train_classes, test_classes = train_test_split(
        images, digits.target, test_size=0.25, random_state=0
    )
    one_hot = np.eye(CLASSES, dtype=np.float32)[train_classes].reshape(-1, 1, 1, CLASSES)

    rng = np.random.default_rng(0)
    graph, logits = build(rng, options.width, options.style)
    # Host updates run between compiled steps; device updates are part of one.
    step = jax.jit(mps.Graph.train_step) if options.style == "device" else mps.Graph.train_step
    for epoch in range(1, options.epochs + 1):
        order, losses = rng.permutation(len(train_images)), []
        for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            labels = mps.LossLabelsBatch(one_hot[batch])
            labels, graph = step(graph, digits=train_images[batch], labels=labels)
            losses.append(labels.loss_image)
        print(f"epoch {epoch}: loss {np.mean(np.asarray(losses)[:, 0]):.4f}")

    predictions = np.argmax(graph.with_results(logits)(test_images), -1).ravel()
    accuracy = float(np.mean(predictions == test_classes))
    print(f"accuracy on {len(test_images)} held-out digits: {accuracy:.1%}")
    if options.save:
        mps.save(options.save, graph.data_sources)
    return accuracy


if __name__ == "__main__":
    main()
