"""Tells from a norm's axes which of jaxmps's norms it is."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .digits import Axes, Digit, Digits, counting, cut, size_of


class Form(NamedTuple):
    kind: str  # "row", "batch", "instance" or "group"
    axes: Axes  # of x, as the function gets it
    feature_axes: Sequence[int]  # those of a row, or of the channels
    parameter_axes: Sequence[int]  # along which gamma and beta may vary
    options: Mapping[str, object]
    is_natural: bool = False  # whether rows lie last, and the parameters suggest no other norm


class _SplitAxes(NamedTuple):
    """The result's axes, cut so that the statistics vary along all or none of each piece."""

    all: Digits
    kept: Digits
    varying: Digits  # the parameters vary along these

    @classmethod
    def of(
        cls, shape: Sequence[int], kept: Digits, varying: Sequence[Digit]
    ) -> "_SplitAxes | None":
        pieces = cut(itertools.chain(*counting(shape)), kept)
        if pieces is None:
            return None

        def touching(digits: Sequence[Digit]) -> Digits:
            return tuple(piece for piece in pieces if any(map(piece.overlaps, digits)))

        return cls(pieces, touching(kept), touching(varying))

    @property
    def reduced(self) -> Digits:
        return tuple(piece for piece in self.all if piece not in self.kept)


def _each(digits: Digits) -> Axes:
    return tuple((digit,) for digit in digits)


def row_form(shape: Sequence[int], kept: Digits, varying: Sequence[Digit]) -> Form | None:
    pieces = _SplitAxes.of(shape, kept, varying)
    if pieces is None or not (row := pieces.reduced):
        return None
    ordered = pieces.kept + row
    is_plain = {*row} <= {*pieces.varying} if varying else len(row) == 1
    last = range(len(pieces.kept), len(ordered))
    is_natural = is_plain and ordered == pieces.all
    return Form("row", _each(ordered), last, range(len(ordered)), dict(axis=last), is_natural)


def _channels(shape: Sequence[int], pieces: _SplitAxes) -> tuple[Digits, Digits]:
    """The piece that counts the groups, and the one that counts the channels of a group."""
    within = tuple(piece for piece in pieces.reduced if piece in pieces.varying)
    if not within:
        axis_ends = {axis[0].end for axis in counting(shape) if axis}
        within = tuple(piece for piece in pieces.reduced if piece.end not in axis_ends)
    if not within:
        return pieces.kept[-1:], ()
    is_first_axis = pieces.kept[:1] == pieces.all[:1] and pieces.all[0] not in pieces.varying
    candidates = pieces.kept[1:] if is_first_axis and pieces.varying else pieces.kept
    return tuple(piece for piece in candidates if piece.unit == within[0].end), within


def channel_form(
    shape: Sequence[int], kept: Digits, varying: Sequence[Digit], channels_last: bool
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
    axes = (*_each(before), channels, *_each(pixels[len(before) :]))
    if not images and not within:
        axis = len(before)
        return Form("batch", axes, [axis], [axis], dict(channel_axis=axis))
    axis = len(before) + 1
    options = dict(channel_axis=axis) | (dict(num_groups=size_of(groups)) if within else {})
    return Form("group" if within else "instance", (images, *axes), [axis], [0, axis], options)
