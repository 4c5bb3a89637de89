"""Describes where one image's labels or weights lie in a flat buffer."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from .._checks import Checker
from ._immutable import Value, copied

Size = tuple[int, int, int]  # Apple's order: width, height, channels

_FLOAT_BYTES = 4


def checked_size(check: Checker, name: str, size: object) -> Size:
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


class LossDataDescriptor(Value):
    """One image of labels or weights in a buffer, as in MPSCNNLossDataDescriptor.

    Args:
        data: Bytes that hold little-endian float32 values, or an array, read in row-major order.
        layout: "HWC" (channels vary fastest) or "CHW".
        size: (width, height, channels). May be left out for an array of three axes.
        bytes_per_row: From one row to the next; by default rows have no padding.
        bytes_per_image: From one slice to the next. As in MPS, a slice is the whole image in
            "HWC" and one channel's plane in "CHW".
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
        self.size = checked_size(check, "size", self.size)
        shape = tuple(self.size["WHC".index(axis)] for axis in self.layout)
        if is_dense and data.ndim == 3 and data.shape != shape:
            raise check.value_error(
                f"data must be flat or have shape {shape}, for layout {self.layout!r} and size "
                f"(width, height, channels) = {self.size}; got shape {data.shape}"
            )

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
        self.data = data.ravel()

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
        """The slices, the rows in a slice and the values in a row."""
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
