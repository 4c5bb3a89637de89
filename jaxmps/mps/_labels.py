"""The state that takes labels to a loss kernel and brings the loss back."""

import operator
from collections.abc import Iterator, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy.typing as npt

from .._checks import Checker
from ._immutable import Value, copied
from ._loss_data import LossDataDescriptor, Size, checked_size, size_of


class _Labels(Value):
    _STATIC = ("loss_image_size",)
    _AXES: ClassVar[tuple[str, ...]]

    labels_image: jax.Array
    weights_image: jax.Array | None
    loss_image_size: Size
    loss_image: jax.Array | None

    def __init__(
        self,
        data: LossDataDescriptor | npt.ArrayLike,
        weights: LossDataDescriptor | npt.ArrayLike | None = None,
        loss_image_size: Size | list[int] = (1, 1, 1),
    ) -> None:
        vars(self).update(labels_image=data, weights_image=weights, loss_image_size=loss_image_size)
        self.loss_image = None

    def _image(self, name: str, data: object) -> jax.Array:
        if isinstance(data, LossDataDescriptor):
            image = data._image()
        else:
            image = copied(self._check, name, data)
        if image.ndim != len(self._AXES):
            raise self._check.value_error(
                f"{name} must have the axes ({', '.join(self._AXES)}); got shape {image.shape}. "
                "LossLabels takes one image, and LossLabelsBatch an array of them."
            )
        return image

    def _validate(self) -> None:
        check = self._check
        self.labels_image = self._image("the labels", self.labels_image)
        shape = self.labels_image.shape
        if self.weights_image is not None:
            self.weights_image = self._image("weights", self.weights_image)
            if self.weights_image.shape != shape:
                raise check.value_error(
                    f"weights must have the labels' shape, {shape}; got {self.weights_image.shape}"
                )
        self.loss_image_size = checked_size(check, "loss_image_size", self.loss_image_size)
        if self.loss_image_size not in ((1, 1, 1), size_of(shape)):
            raise check.value_error(
                "loss_image_size must be (1, 1, 1) or the labels' (width, height, channels), "
                f"{size_of(shape)}; got {self.loss_image_size}"
            )


class LossLabels(_Labels):
    """One image's labels, weights and loss, as in MPSCNNLossLabels. The data is copied.

    Args:
        data: A `LossDataDescriptor`, or an array of height x width x channels.
        weights: The same, with one weight for each label.
        loss_image_size: (width, height, channels): the labels' own for the reduction "none", and
            (1, 1, 1) for the others.

    Attributes:
        labels_image, weights_image: Height x width x channels; the second may be None.
        loss_image: None, except in the labels that `Loss` returns.
    """

    _AXES = ("height", "width", "channels")


class LossLabelsBatch(_Labels):
    """The `LossLabels` of a whole batch, in arrays of N x height x width x channels.

    It has a length, and indexing or iterating gives each image's `LossLabels`.
    """

    _AXES = ("images", *LossLabels._AXES)

    def __len__(self) -> int:
        return len(self.labels_image)

    def __getitem__(self, index: int) -> LossLabels:
        position = range(len(self))[operator.index(index)]
        return LossLabels._make(**vars(jax.tree.map(lambda images: images[position], self)))

    def __iter__(self) -> Iterator[LossLabels]:
        return (self[index] for index in range(len(self)))


def as_batch(check: Checker, labels: object) -> LossLabelsBatch:
    if isinstance(labels, LossLabelsBatch):
        return labels
    if not (
        isinstance(labels, Sequence) and labels and all(isinstance(x, LossLabels) for x in labels)
    ):
        raise check.type_error(
            "labels must be a LossLabelsBatch, or a list with one LossLabels for each image; got "
            f"{type(labels).__name__}"
        )
    sizes = {(size_of(x.labels_image.shape), x.loss_image_size) for x in labels}
    if len(sizes) > 1:
        raise check.value_error(
            f"all labels must have one size and one loss_image_size; got the pairs {sorted(sizes)}"
        )
    weights = None
    if any(x.weights_image is not None for x in labels):
        ones = jnp.ones_like(labels[0].labels_image)
        weights = jnp.stack([ones if x.weights_image is None else x.weights_image for x in labels])
    return LossLabelsBatch._make(
        labels_image=jnp.stack([x.labels_image for x in labels]),
        weights_image=weights,
        loss_image_size=labels[0].loss_image_size,
        loss_image=None,
    )
