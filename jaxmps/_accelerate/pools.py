"""Finds max and average pools."""

from .._ops.images import fits_kernels
from .._ops.pooling import MOST_TAPS, AveragePool, MaxPool
from .._plan.geometry.windows import Slide, taps_of
from .graph import JaxprNode
from .resizing_site import ImageAxes, NearMiss, ResizingSite, nodes_from
from .sites import Property, described
from .views import Access, Digits, chain, is_cast

_REARRANGEMENTS = ("reshape", "squeeze", "transpose")


def _slides(window: JaxprNode) -> list[Slide]:
    """One for each axis of a `reduce_window`."""
    names = "window_dimensions", "window_strides", "window_dilation", "padding"
    axes = zip(*(window.params[name] for name in names), strict=True)
    return [Slide(size, stride, gap, *pair) for size, stride, gap, pair in axes]


def _counted_axes(sums: Access) -> list[tuple[Digits, Slide, int]] | None:
    """Describes the axes that affect how many of a window's taps lie inside the image."""
    window = sums.value.made_by("reduce_window_sum")
    if window is None or sums.axes is None or max(window.params["base_dilation"], default=1) > 1:
        return None
    axes = zip(sums.axes, _slides(window), window.inputs[0].shape, strict=True)
    return sorted(axis for axis in axes if axis[1]._replace(stride=1) != Slide())


def _counts_inside(divide: JaxprNode) -> bool:
    """Whether the divisor is the same window's sum over an image of ones."""
    whole = Access.whole(divide.outputs[0])
    sums, counts = (whole.of_operand(value) for value in divide.inputs)
    if sums is None or counts is None:
        return False
    sums, counts = chain(sums)[-1], chain(counts)[-1]
    window, axes = counts.value.producer, _counted_axes(counts)
    return bool(window and axes and axes == _counted_axes(sums) and window.inputs[0].constant == 1)


def _why_not_a_pool(window: JaxprNode, layout: ImageAxes | None) -> str | None:
    slides = tuple(_slides(window))
    if max(*window.params["base_dilation"], *window.params["window_dilation"]) > 1:
        return "it is dilated"
    if any(min(slide.before, slide.after) < 0 for slide in slides):
        return "its padding is negative"
    if taps_of(slides) > MOST_TAPS or not all(map(fits_kernels, window.inputs[0].shape, slides)):
        return Property.TOO_LONG.value
    return None if layout else "the kernel takes one or two spatial axes next to the channels"


def pool_at(window: JaxprNode) -> ResizingSite | NearMiss | None:
    (x,), (result,), slides = window.inputs, window.outputs, _slides(window)
    if not any(changes := [slide != Slide() for slide in slides]):
        return None
    layout, is_maximum = ImageAxes.of(changes), window.op == "reduce_window_max"
    views, counts_padding = [], True
    if not is_maximum:
        while (user := result.sole_user) and (user.op in _REARRANGEMENTS or is_cast(user)):
            views.append(user)
            (result,) = user.outputs
        # A sum alone is more often a part of something else, such as a local response norm.
        if not user or user.op != "div" or user.outputs[0].shape != result.shape:
            return None
        counts_padding = user.inputs[1].constant == taps_of(tuple(slides))
        if user.inputs[0] is not result or not (counts_padding or _counts_inside(user)):
            return None
        (result,) = user.outputs
    sizes = (slide.window for slide, changed in zip(slides, changes, strict=True) if changed)
    kind = f"{'x'.join(map(str, sizes))} {'max' if is_maximum else 'average'} pool"
    if reason := _why_not_a_pool(window, layout):
        return NearMiss(window, f"{kind} of {described(x)}", reason)
    assert layout
    own = layout.of_pixels(slides, Slide())
    return ResizingSite(
        origin=window,
        result=result,
        nodes=nodes_from(x, result),
        kind=kind,
        operation=MaxPool(own) if is_maximum else AveragePool(own, counts_padding),
        x=x,
        layout=layout,
        views=tuple(views),
    )
