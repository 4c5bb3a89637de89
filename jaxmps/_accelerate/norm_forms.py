"""Works out from a norm's axes which of jaxmps's norms can compute it, and in what layout.

`kept` is the digits of the result's index along which the statistics vary, and `varying` is those
along which the parameters vary.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .digits import Axes, Digits, row_major, size_of, split_at


class Form(NamedTuple):
    """One way to lay a norm's arrays out for one of jaxmps's functions."""

    kind: str  # "row", "batch", "instance" or "group"
    axes: Axes  # the axes of x, as the function receives it
    feature_axes: Sequence[int]  # the axes of a row, or the channel axis
    parameter_axes: Sequence[int]  # the axes along which gamma and beta may vary
    options: Mapping[str, int | range]  # keyword arguments of the function
    is_natural: bool = False  # the rows are last, and the parameters suggest no other norm


class _SplitAxes(NamedTuple):
    """The result's axes, split into pieces that are each either wholly kept or wholly reduced."""

    all: Digits
    kept: Digits
    varying: Digits  # the pieces along which the parameters vary

    @classmethod
    def of(cls, shape: Sequence[int], kept: Digits, varying: Digits) -> "_SplitAxes | None":
        pieces = split_at(itertools.chain(*row_major(shape)), kept)
        if pieces is None:
            return None

        def touching(digits: Digits) -> Digits:
            return tuple(piece for piece in pieces if any(map(piece.overlaps, digits)))

        return cls(pieces, touching(kept), touching(varying))

    @property
    def reduced(self) -> Digits:
        return tuple(piece for piece in self.all if piece not in self.kept)


def _one_axis_each(digits: Digits) -> Axes:
    return tuple((digit,) for digit in digits)


def row_form(shape: Sequence[int], kept: Digits, varying: Digits) -> Form | None:
    pieces = _SplitAxes.of(shape, kept, varying)
    if pieces is None or not (row := pieces.reduced):
        return None
    ordered = pieces.kept + row
    is_plain = {*row} <= {*pieces.varying} if varying else len(row) == 1
    last = range(len(pieces.kept), len(ordered))
    is_natural = is_plain and ordered == pieces.all
    axes = _one_axis_each(ordered)
    return Form("row", axes, last, range(len(axes)), dict(axis=last), is_natural)


def _channels(shape: Sequence[int], pieces: _SplitAxes) -> tuple[Digits, Digits]:
    """Returns the pieces that index the groups, and those that index the channels of a group."""
    within = tuple(piece for piece in pieces.reduced if piece in pieces.varying)
    if not within:
        axis_ends = {axis[0].end for axis in row_major(shape) if axis}
        within = tuple(piece for piece in pieces.reduced if piece.end not in axis_ends)
    if not within:
        return pieces.kept[-1:], ()
    is_first_axis = pieces.kept[:1] == pieces.all[:1] and pieces.all[0] not in pieces.varying
    candidates = pieces.kept[1:] if is_first_axis and pieces.varying else pieces.kept
    return tuple(piece for piece in candidates if piece.unit == within[0].end), within


def channel_form(
    shape: Sequence[int], kept: Digits, varying: Digits, channels_last: bool
) -> Form | None:
    pieces = _SplitAxes.of(shape, kept, varying)
    if pieces is None:
        return None
    groups, within = _channels(shape, pieces)
    channels = groups + within
    images = tuple(piece for piece in pieces.kept if piece not in groups)
    pixels = tuple(piece for piece in pieces.reduced if piece not in within)
    if not channels or not pixels or len(within) > 1:
        return None
    before = tuple(piece for piece in pixels if channels_last or piece.unit > channels[0].unit)
    axes = (*_one_axis_each(before), channels, *_one_axis_each(pixels[len(before) :]))
    if not images and not within:
        axis = len(before)
        return Form("batch", axes, [axis], [axis], dict(channel_axis=axis))
    axis = len(before) + 1
    options = dict(channel_axis=axis) | (dict(num_groups=size_of(groups)) if within else {})
    return Form("group" if within else "instance", (images, *axes), [axis], [0, axis], options)
