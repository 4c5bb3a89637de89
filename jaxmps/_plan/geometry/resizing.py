"""Chooses the blocks of pooling, upsampling and padding. See native/kernels/image/."""

from ..device import Setting, header_constant
from .windows import Block, Cover, Images, Slide, Unrolled, cover_of, widest_lanes

_CPU_POOL_BLOCK = Block(
    *(Unrolled(int(header_constant(f"CPU_POOL_{n}")), 0) for n in ("ROWS", "COLUMNS"))
)
_CPU_STRIP_ROWS = int(header_constant("CPU_STRIP_ROWS"))
_MOST_STRIP_ROWS = int(header_constant("MOST_STRIP_ROWS"))


def _pool_block(setting, images, is_maximum):
    lanes = widest_lanes(setting, images.shape[3], images.element_bytes)

    def axis(slide):
        if slide.window > 5 or slide.stride > 4 or not slide.fits_one_section:
            return Unrolled(2)
        return Unrolled.whole(slide.stride if images.is_transposed else 2, slide)

    rows, columns = map(axis, images.slides)
    if images.slides[0].window == 1: rows = Unrolled(1)
    return Block(rows if columns.taps > 1 else Unrolled(2), columns, lanes)


def pool_cover(setting: Setting, images: Images, is_maximum: bool) -> Cover:
    if setting.device.is_cpu:
        return cover_of(setting, images, _CPU_POOL_BLOCK)
    return cover_of(setting, images, _pool_block(setting, images, is_maximum))


def _strip(setting, shape, element_bytes, loads):
    return Block(Unrolled(4), Unrolled(), widest_lanes(setting, shape[3], element_bytes))


def strip_cover(setting: Setting, shape: tuple[int, ...], element_bytes: int, loads: int) -> Cover:
    images = Images(shape, (Slide(), Slide()), element_bytes=element_bytes)
    if setting.device.is_cpu:
        return cover_of(setting, images, Block(Unrolled(_CPU_STRIP_ROWS), Unrolled()))
    return cover_of(setting, images, _strip(setting, shape, element_bytes, loads))
