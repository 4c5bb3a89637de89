"""The labels of a loss kernel, and the descriptor that reads one image of them from a buffer."""

import operator
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from .._checks import Checker
from ._immutable import ImmutablePytree, copied

Size = tuple[int, int, int]  # Apple's order: width, height, channels

_FLOAT_BYTES = 4


def _checked_size(check: Checker, name: str, size: object) -> Size:
    if not isinstance(size, tuple | list) or len(size) != 3:
        raise check.value_error(f"{name} must be (width, height, channels); got {size!r}")
    width, height, channels = (check.integer(f"each entry of {name}", n) for n in size)
    if min(width, height, channels) < 1:
        raise check.value_error(f"each entry of {name} must be 1 or more; got {tuple(size)}")
    return width, height, channels


def size_of(shape: tuple[int, ...]) -> Size:
    """The size of the images in an array whose last axes are height, width and channels."""
    height, width, channels = shape[-3:]
    return width, height, channels


def _squeezed(*shape: int) -> tuple[int, ...]:
    return tuple(n for n in shape if n != 1)


def _merged_shapes(layout: str, size: Size) -> set[tuple[int, ...]]:
    """The squeezed shapes that an image can have if adjacent axes may be merged."""
    a, b, c = (size["WHC".index(axis)] for axis in layout)
    return {_squeezed(*shape) for shape in [(a, b, c), (a * b, c), (a, b * c), (a * b * c,)]}


def _contradicts_layout(shape: tuple[int, ...], layout: str, size: Size, padded: Size) -> bool:
    """Whether an array's shape shows that its axes are permuted, or that it has extra channels.

    Any other shape, such as one with the channels split in two, is treated as a flat buffer.
    """
    shape, other = _squeezed(*shape), "CHW" if layout == "HWC" else "HWC"
    sizes = size, padded, (padded[0], *size[1:])
    if any(shape in _merged_shapes(layout, each) for each in sizes):
        return False
    for each in sizes:
        if shape in _merged_shapes(other, each) or sorted(shape) == sorted(_squeezed(*each)):
            return True
    width, height, channels = size
    has_same_pixels = width > 1 and shape[:-1] == _squeezed(height, width)
    return layout == "HWC" and has_same_pixels and shape[-1] > channels


class LossDataDescriptor(ImmutablePytree):
    """One image of labels or weights in a buffer, as in MPSCNNLossDataDescriptor.

    Args:
        data: Bytes that hold little-endian float32 values, or an array, read in row-major order.
            An array whose shape contradicts `layout` is refused.
        layout: "HWC" (channels vary fastest) or "CHW".
        size: (width, height, channels). May be left out for an array of three axes.
        bytes_per_row: The stride between rows. By default rows have no padding.
        bytes_per_image: The stride between slices. As in MPS, a slice is the whole image in "HWC"
            and one channel's plane in "CHW".
    """

    _STATIC = ("layout", "size", "bytes_per_row", "bytes_per_image")

    data: jax.Array
    size: Size
    bytes_per_row: int
    bytes_per_image: int

    def __init__(
        self,
        data: bytes | bytearray | memoryview | npt.ArrayLike,
        layout: str = "HWC",
        size: Size | list[int] | None = None,
        bytes_per_row: int | None = None,
        bytes_per_image: int | None = None,
    ) -> None:
        self.layout = layout
        vars(self).update(
            data=data, size=size, bytes_per_row=bytes_per_row, bytes_per_image=bytes_per_image
        )

    def _validate(self) -> None:
        check = self._check
        check.choice("layout", self.layout, ("HWC", "CHW"))
        is_dense = self.bytes_per_row is None and self.bytes_per_image is None
        data = self._values(self.data, is_dense)
        if self.size is None and data.ndim == 3:
            extent = dict(zip(self.layout, data.shape, strict=True))
            self.size = extent["W"], extent["H"], extent["C"]
        self.size = _checked_size(check, "size", self.size)
        if is_dense and data.ndim == 3 and data.shape != self._shape:
            raise self._shape_error(data.shape)

        slices, rows, run = self._extent
        self.bytes_per_row = self._stride("bytes_per_row", _FLOAT_BYTES * run, "one row")
        self.bytes_per_image = self._stride(
            "bytes_per_image", rows * self.bytes_per_row, f"{rows} rows"
        )
        # The last row need not be followed by its padding.
        most = slices * self.bytes_per_image
        least = most - self.bytes_per_image + (rows - 1) * self.bytes_per_row + _FLOAT_BYTES * run
        if not least <= _FLOAT_BYTES * data.size <= most:
            needed = str(least) if least == most else f"{least} to {most}"
            raise check.value_error(
                f"data is too {'short' if _FLOAT_BYTES * data.size < least else 'long'}: size "
                f"{self.size} with bytes_per_row={self.bytes_per_row} and bytes_per_image="
                f"{self.bytes_per_image} needs {needed} bytes of float32; got {data.size} values, "
                f"which are {_FLOAT_BYTES * data.size} bytes"
            )
        padded_width = self.bytes_per_row // (_FLOAT_BYTES * run // self.size[0])
        padded = padded_width, self.bytes_per_image // self.bytes_per_row, self.size[2]
        if _contradicts_layout(data.shape, self.layout, self.size, padded):
            raise self._shape_error(data.shape)
        self.data = data.ravel()

    def replace(self, **changes: object) -> Self:
        """Returns a copy with some attributes changed. Strides are not recomputed."""
        new = super().replace(**changes)
        changes_channels = new.size[2] != self.size[2] and new.size[0] == self.size[0] > 1
        if changes.keys() == {"size"} and self.layout == "HWC" and changes_channels:
            # The data has been flattened, so `_validate` cannot detect this mismatch.
            raise new._shape_error(self._shape)
        return new

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self.size["WHC".index(axis)] for axis in self.layout)

    def _shape_error(self, shape: tuple[int, ...]) -> ValueError:
        return self._check.value_error(
            f"data must be flat or have shape {self._shape}, for layout {self.layout!r} and size "
            f"(width, height, channels) = {self.size}; got shape {shape}"
        )

    def _values(self, data: object, is_dense: bool) -> jax.Array:
        if isinstance(data, bytes | bytearray) or (
            isinstance(data, memoryview) and data.itemsize == 1
        ):
            raw = bytes(data)
            if len(raw) % _FLOAT_BYTES:
                raise self._check.value_error(
                    f"data must hold whole float32 values of 4 bytes; got {len(raw)} bytes"
                )
            return jnp.asarray(np.frombuffer(raw, "<f4").astype(np.float32))
        if isinstance(data, memoryview):
            data = np.asarray(data)
        if not is_dense and isinstance(data, np.ndarray) and data.itemsize != _FLOAT_BYTES:
            raise self._check.type_error(
                f"strides count 4 bytes a value, so data must be float32 or bytes; got {data.dtype}"
            )
        return copied(self._check, "data", data)

    def _stride(self, name: str, dense: int, holds: str) -> int:
        given = getattr(self, name)
        stride = dense if given is None else self._check.integer(name, given)
        if stride < dense or stride % _FLOAT_BYTES:
            raise self._check.value_error(
                f"{name} must be a multiple of 4 and at least {dense}, to hold {holds} of size "
                f"{self.size} in layout {self.layout!r}; got {stride}"
            )
        return stride

    @property
    def _extent(self) -> tuple[int, int, int]:
        """The number of slices, of rows in a slice, and of values in a row."""
        width, height, channels = self.size
        return (1, height, width * channels) if self.layout == "HWC" else (channels, height, width)

    def _image(self) -> jax.Array:
        """The values without padding, as height x width x channels."""
        slices, rows, run = self._extent
        per_slice, per_row = (n // _FLOAT_BYTES for n in (self.bytes_per_image, self.bytes_per_row))
        padded = jnp.pad(self.data, (0, slices * per_slice - self.data.size))
        values = padded.reshape(slices, per_slice)[:, : rows * per_row]
        values = values.reshape(slices, rows, per_row)[:, :, :run]
        if self.layout == "CHW":
            return values.transpose(1, 2, 0)
        return values.reshape(rows, self.size[0], self.size[2])


class _Labels(ImmutablePytree):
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
        self.loss_image_size = _checked_size(check, "loss_image_size", self.loss_image_size)
        if self.loss_image_size not in ((1, 1, 1), size_of(shape)):
            raise check.value_error(
                "loss_image_size must be (1, 1, 1) or the labels' (width, height, channels), "
                f"{size_of(shape)}; got {self.loss_image_size}"
            )


class LossLabels(_Labels):
    """One image's labels, weights and loss, as in MPSCNNLossLabels. The data is copied.

    Args:
        data: A `LossDataDescriptor`, or an array of height x width x channels.
        weights: One weight for each label, in the same form as `data`.
        loss_image_size: The labels' (width, height, channels) for the reduction "none", and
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


def require_labels(check: Checker, labels: object) -> None:
    items = labels if isinstance(labels, Sequence) else []
    is_list = len(items) > 0 and all(isinstance(item, LossLabels) for item in items)
    if not (is_list or isinstance(labels, LossLabelsBatch)):
        raise check.type_error(
            "labels must be a LossLabelsBatch, or a list with one LossLabels for each image; got "
            f"{type(labels).__name__}"
        )


def as_batch(check: Checker, labels: LossLabelsBatch | Sequence[LossLabels]) -> LossLabelsBatch:
    require_labels(check, labels)
    if isinstance(labels, LossLabelsBatch):
        return labels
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
