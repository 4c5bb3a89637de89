"""Chooses the blocks of pooling, upsampling and padding. The kernels are in native/kernels/image/.

These kernels are bound by memory, so on an H100 most blocks come within a few percent of the best.
"""

from ..device import Setting, ceil_div, header_constant
from .windows import Block, Cover, Images, Slide, Unrolled, cover_without_sums, widest_lanes

_CPU_POOL_BLOCK = Block(
    Unrolled(int(header_constant("CPU_POOL_ROWS")), taps=0),
    Unrolled(int(header_constant("CPU_POOL_COLUMNS")), taps=0),
)
_CPU_STRIP = Block(Unrolled(int(header_constant("CPU_STRIP_ROWS"))), Unrolled())
_MOST_STRIP_ROWS = int(header_constant("MOST_STRIP_ROWS"))
_MOST_FETCHED_PIXELS = int(header_constant("MOST_FETCHED_PIXELS"))

# With more lanes, a pool's block would take too many registers.
_POOL_LANES = 4
# A section spans the whole window up to this size and stride, and a row of it up to this width.
_LARGEST_WINDOW, _LARGEST_STRIDE, _WIDEST_ROW = 5, 4, 32
# A thread needs about this many bytes in flight to hide the memory's latency.
_STRIP_BYTES = 32
# A rolled loop costs no registers, and a longer strip shares less of dy with its neighbours.
_ROLLED_STRIP_ROWS = 8


def _pool_block(setting: Setting, images: Images) -> Block:
    lanes = min(_POOL_LANES, widest_lanes(setting, images.shape[3], images.element_bytes))
    rows, columns = images.slides

    def unrolled(slide: Slide, pixels: int, largest: int) -> Unrolled:
        # A transposed block must span whole strides, which only a short one can.
        is_too_long = images.is_transposed and slide.stride > _LARGEST_STRIDE
        if slide.window > largest or is_too_long or not slide.fits_one_section:
            return Unrolled(pixels if images.is_transposed else 1)
        if images.is_transposed:
            return Unrolled.whole(ceil_div(pixels, slide.stride) * slide.stride, slide)
        # A longer block gains only from the pixels that its windows share.
        return Unrolled.whole(pixels if slide.stride < min(slide.window, 3) else 1, slide)

    if rows != Slide() and columns.window <= _LARGEST_WINDOW:
        # With a stride of 1, the windows in a column of the forward pass share most of their rows.
        height, width = (4, 2) if images.is_transposed else (5, 1) if rows.stride == 1 else (2, 2)
        across = unrolled(columns, width, _LARGEST_WINDOW)
        # The taps must come in row-major order, so rows are unrolled only if the columns are.
        largest = _LARGEST_WINDOW if across.taps == columns.window else 0
        return Block(unrolled(rows, height, largest), across, lanes)
    return Block(Unrolled(), unrolled(columns, 8, _WIDEST_ROW), lanes)


def pool_cover(setting: Setting, images: Images) -> Cover:
    block = _CPU_POOL_BLOCK if setting.device.is_cpu else _pool_block(setting, images)
    assert setting.device.is_cpu or images.patch_pixels(block) <= _MOST_FETCHED_PIXELS
    return cover_without_sums(setting, images, block)


def _strip(setting: Setting, images: Images, loads: int | None) -> Block:
    lanes, rows = widest_lanes(setting, images.shape[3], images.element_bytes), _ROLLED_STRIP_ROWS
    if loads:
        rows = min(ceil_div(_STRIP_BYTES, lanes * images.element_bytes * loads), _MOST_STRIP_ROWS)
    return Block(Unrolled(min(rows, images.shape[1])), Unrolled(), lanes)


def strip_cover(
    setting: Setting, shape: tuple[int, ...], element_bytes: int, loads: int | None
) -> Cover:
    """Covers images of that shape with strips.

    A thread makes that many `loads` for each of its rows, all at once. With None, it takes its rows
    one after another.
    """
    images = Images(shape, (Slide(), Slide()), element_bytes=element_bytes)
    block = _CPU_STRIP if setting.device.is_cpu else _strip(setting, images, loads)
    return cover_without_sums(setting, images, block)
