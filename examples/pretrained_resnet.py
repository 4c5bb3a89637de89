"""Classifies two photographs with a pretrained ResNet-18, then fine-tunes it to tell them apart.

Each batch norm, with its ReLU and skip connection, is one fused layer. The weights (47 MB) are
timm/resnet18.a1_in1k from huggingface.co, by Wightman, Touvron and Jégou, under Apache 2.0. The
photographs ship with scikit-learn: china.jpg by danielbuechele and flower.jpg by vultilion, both
under CC BY 2.0.
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

import jaxmps
from jaxmps.linen import BatchNorm

PHOTOGRAPHS = ("china.jpg", "flower.jpg")
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class ResNet18(nn.Module):
    """The layers are named as in the checkpoint."""

    classes: int = 1000

    @nn.compact
    def __call__(self, x, training=False):
        def conv(name, x, width, size, stride=1):
            return nn.Conv(width, (size, size), stride, size // 2, use_bias=False, name=name)(x)

        def norm(name, x, activation="relu", residual=None):
            layer = BatchNorm(not training, momentum=0.9, activation=activation, name=name)
            return layer(x, residual=residual)

        x = norm("bn1", conv("conv1", x, 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, width in enumerate((64, 128, 256, 512), 1):
            for block in range(2):
                at, stride = f"layer{stage}.{block}.", 1 if width == x.shape[-1] else 2
                y = norm(at + "bn1", conv(at + "conv1", x, width, 3, stride))
                if stride == 2:
                    x = norm(at + "downsample.1", conv(at + "downsample.0", x, width, 1, 2), None)
                x = norm(at + "bn2", conv(at + "conv2", y, width, 3), residual=x)
        return nn.Dense(self.classes, name="fc")(x.mean((1, 2)))


def pretrained_variables():
    """Downloads the checkpoint, and converts PyTorch's names and layouts to flax's."""
    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    variables = {}
    for key, tensor in tensors.items():
        layer, _, name = key.rpartition(".")
        if name.startswith("running_"):
            variables["batch_stats", layer, name.removeprefix("running_")] = tensor
        elif name == "weight" and tensor.ndim > 1:
            variables["params", layer, "kernel"] = np.moveaxis(tensor, (0, 1), (-1, -2))
        elif name != "num_batches_tracked":
            variables["params", layer, "scale" if name == "weight" else name] = tensor
    return unflatten_dict(variables)


def class_names():
    """timm's checkpoint lacks ImageNet's names, so they come from another model's config."""
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text("utf-8")
    return {int(i): name.split(",")[0] for i, name in json.loads(config)["id2label"].items()}


def photograph(name):
    image = ImageOps.fit(Image.fromarray(load_sample_image(name)), (224, 224))
    return (np.asarray(image, np.float32) / 255 - MEAN) / DEVIATION


def fine_tune(variables, images, steps, batch_size, crop):
    """Gives the network a new head, and trains all of it to say which image a crop is from."""
    model, optimizer = ResNet18(len(images)), optax.sgd(1e-2, momentum=0.9)
    head = dict(kernel=np.zeros((512, model.classes), "f"), bias=np.zeros(model.classes, "f"))
    params, stats = variables["params"] | {"fc": head}, variables["batch_stats"]

    def loss(params, stats, x, labels):
        variables = {"params": params, "batch_stats": stats}
        logits, updated = model.apply(variables, x, training=True, mutable="batch_stats")
        return jaxmps.loss(logits, labels, kind="softmax_cross_entropy"), updated["batch_stats"]

    @jax.jit
    def step(params, stats, momenta, x, labels):
        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params, stats, x, labels)
        updates, momenta = optimizer.update(grads, momenta)
        return optax.apply_updates(params, updates), stats, momenta, value

    rng, momenta = np.random.default_rng(0), jax.jit(optimizer.init)(params)
    labels = np.arange(batch_size) % len(images)
    for index in range(steps):
        corners = rng.integers(224 - crop + 1, size=(batch_size, 2))
        windows = zip(images[labels], corners, strict=True)
        x = np.stack([image[i : i + crop, j : j + crop] for image, (i, j) in windows])
        params, stats, momenta, value = step(params, stats, momenta, x, labels)
        print(f"step {index + 1}: loss {value:.4f}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--crop", type=int, default=96, help="in pixels, up to 224")
    args = parser.parse_args(argv)

    variables, names = pretrained_variables(), class_names()
    images = np.stack([photograph(name) for name in PHOTOGRAPHS])
    probabilities = np.asarray(jax.nn.softmax(jax.jit(ResNet18().apply)(variables, images)))
    for name, p in zip(PHOTOGRAPHS, probabilities, strict=True):
        print(f"{name}:", ", ".join(f"{names[i]} {p[i]:.0%}" for i in np.argsort(-p)[:3]))
    fine_tune(variables, images, args.steps, args.batch_size, args.crop)


if __name__ == "__main__":
    main()
