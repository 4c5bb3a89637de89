"""The image classifiers of the benchmark in PyTorch, layer for layer."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from .mobile_models import CONVNEXT_STAGES, EFFICIENTNET_STAGES, MOBILENET_STAGES
from .timing import on_gpu


def _conv_and_norm(
    before: int, after: int, window: int = 1, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, window, stride, window // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(after)]


def _classifier(width: int, *norm: nn.Module) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *norm, nn.Linear(width, 1000)]


class _Residual(nn.Module):
    def __init__(self, branch: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.branch(x)


class _Gate(nn.Module):
    def __init__(self, width: int, squeezed: int) -> None:
        super().__init__()
        self.down, self.up = nn.Conv2d(width, squeezed, 1), nn.Conv2d(squeezed, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.up(functional.silu(self.down(x.mean((2, 3), keepdim=True)))).sigmoid()


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class _ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 7, padding=3, groups=width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mix = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)
        self.scale = nn.Parameter(torch.full((width,), 0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.mix(self.depthwise(x).movedim(1, -1))
        return x + (self.scale.to(y.dtype) * y).movedim(-1, 1)


def _resnet() -> list[nn.Module]:
    layers, before = [*_conv_and_norm(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)], 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        width = 64 << stage
        for block in range(blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            branch = [*_conv_and_norm(before, width), nn.ReLU(True)]
            branch += [*_conv_and_norm(width, width, 3, stride), nn.ReLU(True)]
            branch += _conv_and_norm(width, 4 * width)
            shortcut = _conv_and_norm(before, 4 * width, 1, stride) if block == 0 else []
            layers += [_Residual(branch, shortcut), nn.ReLU(True)]
            before = 4 * width
    return layers + _classifier(before)


def _mobile_network(is_efficientnet: bool) -> list[nn.Module]:
    activation = nn.SiLU(True) if is_efficientnet else nn.ReLU6(True)
    stages = EFFICIENTNET_STAGES if is_efficientnet else MOBILENET_STAGES
    layers, before = [*_conv_and_norm(3, 32, 3, 2), activation], 32
    for expansion, width, blocks, first_stride, window in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = expansion * before
            branch = [*_conv_and_norm(before, wide), activation] if expansion > 1 else []
            branch += [*_conv_and_norm(wide, wide, window, stride, wide), activation]
            branch += [_Gate(wide, before // 4)] if is_efficientnet else []
            branch += _conv_and_norm(wide, width)
            layers += [_Residual(branch, [])] if stride == 1 and width == before else branch
            before = width
    return [*layers, *_conv_and_norm(before, 1280), activation, *_classifier(1280)]


def _convnext() -> list[nn.Module]:
    before = CONVNEXT_STAGES[0][0]
    layers: list[nn.Module] = [nn.Conv2d(3, before, 4, 4), _ChannelNorm(before)]
    for width, blocks in CONVNEXT_STAGES:
        layers += [_ChannelNorm(before), nn.Conv2d(before, width, 2, 2)] if width != before else []
        layers += [_ConvNeXtBlock(width) for _ in range(blocks)]
        before = width
    return layers + _classifier(before, nn.LayerNorm(before))


NETWORKS = {
    "ResNet50": _resnet,
    "MobileNetV2": lambda: _mobile_network(is_efficientnet=False),
    "EfficientNetB0": lambda: _mobile_network(is_efficientnet=True),
    "ConvNeXtT": _convnext,
}


def torch_step(name: str, shape: tuple[int, ...]) -> Callable[[], tuple[torch.Tensor, ...]]:
    """The loss and gradients, channels last. On a GPU it is compiled, and runs in bfloat16."""
    device, dtype = ("cuda", torch.bfloat16) if on_gpu() else ("cpu", torch.float32)
    model = nn.Sequential(*NETWORKS[name]()).to(device, memory_format=torch.channels_last)
    images = torch.randn(shape, device=device, dtype=dtype).movedim(-1, 1)
    labels = torch.randint(1000, shape[:1], device=device)

    def loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=on_gpu(), cache_enabled=False):
            return functional.cross_entropy(model(images), labels)

    run = torch.compile(loss, dynamic=False) if on_gpu() else loss
    return lambda: torch.autograd.grad(run(), [*model.parameters()])
