"""Which workloads are timed."""

import dataclasses
import math

from .blocks import BIASED, DROPPED, GATED, Activated, BranchNorm
from .resizing import PADDING, Resizing
from .workloads import DEPTHWISE, OTHER_LOSSES, ROW_NORMS, Workload


def layers(gpu: bool) -> list[Workload]:
    batch, images, groups = (256, 64, 32) if gpu else (32, 8, 8)
    rows = [
        ("batch norm", (batch, 56, 56, 64), -1),
        ("batch norm", (batch, 14, 14, 1024), -1),
        ("batch norm", (batch, 64, 56, 56), 1),
        ("instance norm", (images, 128, 128, 64), -1),
        ("instance norm", (images, 64, 128, 128), 1),
        ("group norm", (groups, 64, 64, 320), -1),
        ("cross entropy", (8192 if gpu else 512, 32000), -1),
        ("cross entropy", (4194304 if gpu else 131072, 21), -1),
    ]
    dtypes = ["float32", "bfloat16"] if gpu else ["float32"]
    return [Workload(name, shape, dtype, axis) for name, shape, axis in rows for dtype in dtypes]


def row_norms(gpu: bool) -> list[Workload]:
    shapes = [(8192, 768), (2048, 4096), (65536, 96)]
    if gpu:
        shapes = [(65536, 768), (16384, 4096), (8192, 8192), (802816, 96)]
    rows = [(name, shape) for shape in shapes for name in ("layer norm", "RMS norm")]
    rows += [("sum, then RMS norm", (16384, 4096))] * gpu
    return [Workload(name, shape, "bfloat16" if gpu else "float32") for name, shape in rows]


def row_shapes(gpu: bool) -> list[Workload]:
    """Layer norm at many widths, to show any sudden drop in speed."""
    elements, dtype = (1 << 26, "bfloat16") if gpu else (1 << 23, "float32")
    widths = [16, 64, 384, 1001, 1152, 2560, 5120, 12288, 16384, 65536, 1 << 22]
    rows = [Workload("layer norm", (elements // width, width), dtype) for width in widths]
    wide = [Workload("layer norm", (elements // 2 // n, n), "float32") for n in (768, 4096)]
    return rows + wide * gpu


def _sized(gpu: bool, shape: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
    """The shape and dtype to time, given a GPU's shape. A CPU gets a sixteenth of the batch."""
    return (shape, "bfloat16") if gpu else ((max(1, shape[0] // 16), *shape[1:]), "float32")


def _depthwise(gpu: bool, rows: list[tuple[tuple[int, ...], int, int]]) -> list[Workload]:
    return [
        Workload(DEPTHWISE, *_sized(gpu, shape), window=window, stride=stride)
        for shape, window, stride in rows
    ]


def depthwise(gpu: bool) -> list[Workload]:
    rows = [
        ((128, 56, 56, 144), 3, 1),
        ((128, 112, 112, 96), 3, 2),
        ((128, 28, 28, 240), 5, 1),
        ((128, 56, 56, 144), 5, 2),
        ((128, 56, 56, 96), 7, 1),
        ((128, 14, 14, 384), 7, 1),
    ]
    return _depthwise(gpu, rows)


def depthwise_shapes(gpu: bool) -> list[Workload]:
    rows = [
        ((16, 2048, 1536), 4, 1),  # Mamba
        ((32, 750, 512), 31, 1),  # Conformer
        ((64, 19, 19, 728), 3, 1),  # Xception
        ((256, 28, 28, 58), 3, 1),  # ShuffleNet
        ((256, 56, 56, 72), 5, 2),  # MobileNetV3
        ((16, 128, 128, 256), 7, 1),  # ConvNeXt-B, for segmentation
        ((64, 32, 32, 768), 9, 1),  # ConvMixer
        ((32, 14, 14, 512), 27, 1),  # RepLKNet
        ((16, 256, 256, 3), 11, 1),  # the blur of SSIM
        ((1, 28, 28, 192), 3, 1),  # one image
    ]
    return _depthwise(gpu, rows)


def _resizing(gpu: bool, rows: list[tuple[str, tuple[int, ...], int, int]]) -> list[Workload]:
    return [
        Resizing(operation, *_sized(gpu, shape), window=window, stride=stride)
        for operation, shape, window, stride in rows
    ]


def resizing(gpu: bool) -> list[Workload]:
    rows = [
        ("max pool", (128, 112, 112, 64), 3, 2),
        ("max pool", (128, 112, 112, 64), 2, 2),
        ("max pool", (128, 40, 40, 256), 5, 1),
        ("average pool", (128, 112, 112, 64), 2, 2),
        ("average pool", (128, 56, 56, 128), 3, 1),
        ("nearest", (128, 64, 64, 64), 2, 1),
        ("bilinear", (128, 64, 64, 64), 2, 1),
        ("bilinear", (16, 64, 64, 21), 8, 1),
        (PADDING, (128, 64, 64, 128), 1, 1),
    ]
    return _resizing(gpu, rows)


def resizing_shapes(gpu: bool) -> list[Workload]:
    rows = [
        ("max pool", (64, 19, 19, 512), 13, 1),  # YOLOv4
        ("max pool", (128, 28, 28, 192), 3, 1),  # GoogLeNet
        ("max pool", (64, 16000, 128), 4, 4),  # a raw waveform
        ("max pool", (256, 28, 28, 6), 2, 2),  # LeNet
        ("average pool", (128, 35, 35, 288), 3, 1),  # Inception-v3
        ("average pool", (32, 512, 512, 3), 3, 2),  # pix2pixHD's discriminator
        ("average pool", (16, 60, 60, 2048), 20, 20),  # PSPNet
        ("nearest", (16, 32, 32, 640), 2, 1),  # Stable Diffusion
        ("nearest", (32, 8, 8, 48), 8, 1),  # HRNet
        ("bilinear", (16, 128, 128, 150), 4, 1),  # SegFormer's logits
        ("bilinear", (16, 16, 16, 768), 8, 1),  # SegFormer's decoder
        (PADDING, (32, 256, 256, 3), 3, 1),  # CycleGAN
        (PADDING, (32, 8192, 64), 9, 1),  # MelGAN
    ]
    return _resizing(gpu, rows)


def activations(gpu: bool) -> list[Workload]:
    rows = [
        ("bias and exact GELU", (128, 28, 28, 768)),
        ("bias and tanh GELU", (128, 28, 28, 768)),
        ("SwiGLU", (128, 16, 16, 2048)),
    ]
    return [Activated(operation, *_sized(gpu, shape)) for operation, shape in rows]


def activation_shapes(gpu: bool) -> list[Workload]:
    rows = [
        ("bias and exact GELU", (64, 1500, 1536)),  # Whisper-tiny
        ("bias and tanh GELU", (32, 729, 4304)),  # SigLIP
        ("bias and exact GELU", (128, 3136, 128)),  # PVT
        ("SwiGLU", (16, 512, 11008)),  # Llama 2
        ("SwiGLU of halves", (64, 257, 2730)),  # EVA-02
        ("GeGLU of halves", (16, 4096, 1280)),  # Stable Diffusion
        ("bias and exact GELU", (16, 128, 3072)),  # BERT, in fine-tuning
    ]
    return [Activated(operation, *_sized(gpu, shape)) for operation, shape in rows]


def branches(gpu: bool) -> list[Workload]:
    rows = [
        (BIASED, (64, 1024, 768)),  # GPT-2
        (DROPPED, (128, 512, 768)),  # BERT-base
        (GATED, (256, 256, 768)),  # DiT-B
        (BIASED, (16, 1024, 5120)),  # OPT-13B
        (DROPPED, (512, 197, 384)),  # ViT-S
        (GATED, (32, 1024, 1152)),  # DiT-XL
        (GATED, (4, 4608, 3072)),  # Flux
    ]
    return [BranchNorm(operation, *_sized(gpu, shape)) for operation, shape in rows]


def others(gpu: bool) -> list[Workload]:
    shape = (65536 if gpu else 8192, 1024)
    return [
        *(Workload(kind, shape) for kind in OTHER_LOSSES),
        *(
            Workload(name, shape, secondary_shape=shape)
            for name in ("add", "subtract", "multiply", "divide")
        ),
        Workload("add", shape, secondary_shape=shape[1:]),
        Workload("multiply", shape, secondary_shape=shape[1:]),
        Workload("multiply", shape, secondary_shape=(shape[0], 1)),
    ]


def small(gpu: bool) -> list[Workload]:
    shape = (8, 8, 8, 32)
    names = ["batch norm", "instance norm", "group norm", "cross entropy", "mean_squared_error"]
    return [
        *(Workload(name, shape) for name in names),
        Workload("multiply", shape, secondary_shape=shape),
    ]


def shapes(gpu: bool) -> list[Workload]:
    """Shapes close to those of `layers`, to show any sudden drop in speed, and one much larger."""
    n, dtype = (8, "bfloat16") if gpu else (1, "float32")
    rows = [
        ("batch norm", (32 * n, 55, 55, 63), -1),
        ("batch norm", (32 * n, 45, 45, 100), -1),
        ("batch norm", (40 * n, 224, 224, 3), -1),
        ("batch norm", (32 * n, 63, 55, 55), 1),
        ("batch norm", (64 * n, 2048, 7, 7), 1),
        ("batch norm", (320 * n, 56, 56, 64), -1),
        ("instance norm", (1, 1023 * n, 2047, 3), -1),
        ("instance norm", (1, 3, 1023 * n, 2047), 1),
        ("instance norm", (8 * n, 63, 127, 127), 1),
        ("instance norm", (4096 * n, 8, 8, 32), -1),
        ("group norm", (1, 64 * n, 512, 320), -1),
        ("cross entropy", (256 * n, 50257), -1),
        ("cross entropy", (8192 * n, 1000), -1),
        ("cross entropy", (65536 * n, 100), -1),
        ("cross entropy", (1048576 * n, 3), -1),
        ("cross entropy", (8 * n, 21, 256, 256), 1),
    ]
    return [Workload(name, shape, dtype, axis) for name, shape, axis in rows]


def cliffs(gpu: bool) -> list[Workload]:
    """The kinds of shape that suit kernels worst."""
    elements, dtype = (1 << 26, "bfloat16") if gpu else (1 << 22, "float32")

    def filled(operation: str, *sizes: int) -> Workload:
        return Workload(operation, (elements // math.prod(sizes), *sizes), dtype)

    return [
        *(filled("cross entropy", n) for n in (130, 257, 513, 50257, 1 << 21)),
        *(filled("soft cross entropy", n) for n in (10, 100, 1000)),
        filled("instance norm", 8, 8, 32),
        filled("group norm", 15, 15, 32),
        filled("group norm", 15, 15, 1280),
        filled("group norm", 2, 2, 512),
        dataclasses.replace(filled("group norm", 512), groups=1),
        filled("batch norm", 512),
        dataclasses.replace(filled("huber", 1), is_mapped=True),
        dataclasses.replace(filled("cross entropy", 10), is_mapped=True),
        dataclasses.replace(filled("multiply", 2), secondary_shape=(elements // 2, 1)),
    ]


def plain(gpu: bool) -> list[Workload]:
    """The plain-JAX fallback, which is what a TPU runs."""
    n = 8 if gpu else 1
    rows = [
        Workload("batch norm", (32 * n, 56, 56, 64), activation="relu"),
        Workload("batch norm", (32 * n, 14, 14, 1024)),
        Workload("batch norm", (32 * n, 64, 56, 56), channel_axis=1),
        Workload("frozen batch norm", (32 * n, 56, 56, 64), activation="relu"),
        Workload("instance norm", (8 * n, 128, 128, 64)),
        Workload("instance norm", (8 * n, 64, 128, 128), channel_axis=1),
        Workload("group norm", (4 * n, 64, 64, 320), activation="silu"),
        Workload("group norm", (4 * n, 320, 64, 64), channel_axis=1),
        *(Workload(name, (8192 * n, 768)) for name in ("layer norm", "RMS norm")),
        *(Workload(name, (2048 * n, 4096)) for name in ROW_NORMS),
        Workload("cross entropy", (512 * n, 32000)),
        Workload("cross entropy", (262144 * n, 21)),
        Workload("soft cross entropy", (8192 * n, 1000)),
    ]
    dtypes = ["float32", "bfloat16"] if gpu else ["float32"]
    return [dataclasses.replace(w, dtype=d, backend="reference") for w in rows for d in dtypes]


SUITES = {
    "cliffs": cliffs,
    "layers": layers,
    "depthwise": depthwise,
    "depthwise-shapes": depthwise_shapes,
    "resizing": resizing,
    "resizing-shapes": resizing_shapes,
    "activations": activations,
    "activation-shapes": activation_shapes,
    "branches": branches,
    "row-norms": row_norms,
    "row-shapes": row_shapes,
    "others": others,
    "plain": plain,
    "small": small,
    "shapes": shapes,
}
