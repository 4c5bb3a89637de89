"""Single operations in PyTorch, eager and compiled."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .blocks import ACTIVATIONS, Activated
from .resizing import POOLS, UPSAMPLINGS, Resizing
from .timing import Runner, on_gpu
from .workloads import DEPTHWISE, ROW_NORMS, Workload

# Each workload compiles the same few functions anew.
torch.compiler.config.recompile_limit = 64


def _resized(workload: Resizing, x: torch.Tensor) -> torch.Tensor:
    rank, size = x.ndim - 2, workload.window
    if workload.operation in POOLS:
        kind = "max" if workload.operation == "max pool" else "avg"
        padding = size // 2 if size > workload.stride else 0
        return getattr(functional, f"{kind}_pool{rank}d")(x, size, workload.stride, padding)
    if workload.operation in UPSAMPLINGS:
        return functional.interpolate(x, scale_factor=size, mode=workload.operation)
    return functional.pad(x, (size, size) * rank, "reflect")


def _forward(workload: Workload) -> tuple[Callable[..., Any], list[Any], Any]:
    """The function, the tensors to differentiate, and the cotangent."""
    device, dtype = "cuda" if on_gpu() else "cpu", getattr(torch, workload.dtype)

    def data() -> Any:
        # PyTorch keeps channels second, and takes channels-last memory as strides.
        tensor = torch.randn(workload.shape, device=device, dtype=dtype)
        return tensor.movedim(workload.channel_axis, 1)

    x = data().requires_grad_()
    if workload.operation == "cross entropy":
        labels = torch.randint(x.shape[1], (x.shape[0], *x.shape[2:]), device=device)
        return lambda x: functional.cross_entropy(x, labels), [x], None

    if isinstance(workload, Resizing):
        return lambda x: _resized(workload, x), [x], torch.randn_like(_resized(workload, x))

    if isinstance(workload, Activated):
        # Its channels are last, and x has them second.
        x, cotangent = (array.detach().movedim(1, -1) for array in (x, data()))
        activation, other = ACTIVATIONS[workload.operation]
        if other == "multiplier":
            factors = [x.requires_grad_(), torch.randn_like(x).requires_grad_()]
            return lambda x, factor: functional.silu(x) * factor, factors, cotangent
        bias = torch.randn(x.shape[-1:], device=device, requires_grad=True)
        gelu = torch.nn.GELU("tanh" if activation == "gelu" else "none")
        return lambda x, b: gelu(x + b.to(dtype)), [x.requires_grad_(), bias], cotangent

    if workload.operation == DEPTHWISE:
        *window, _, channels = workload.weights_shape
        weights = torch.randn((channels, 1, *window), device=device, dtype=dtype)
        convolve = functional.conv2d if len(window) == 2 else functional.conv1d
        options = dict(stride=workload.stride, padding=workload.window // 2, groups=channels)
        cotangent = torch.randn_like(convolve(x, weights, **options))
        return lambda x, w: convolve(x, w, **options), [x, weights.requires_grad_()], cotangent

    if workload.operation in ROW_NORMS:
        # PyTorch's fused row norms need parameters of x's type.
        row = x.shape[-1:]
        gamma, beta = (torch.randn(row, device=device, dtype=dtype).requires_grad_() for _ in "gb")

        def rms_norm(x: Any, gamma: Any) -> Any:
            return functional.rms_norm(x, row, gamma, 1e-5)

        def add_rms_norm(x: Any, gamma: Any) -> Any:
            total = x + branch
            return rms_norm(total, gamma), total

        if workload.operation == "layer norm":
            return lambda x, g, b: functional.layer_norm(x, row, g, b), [x, gamma, beta], data()
        if workload.operation == "RMS norm":
            return rms_norm, [x, gamma], data()
        branch = data()
        return add_rms_norm, [x, gamma], (data(), data())

    # PyTorch's group norm needs parameters of x's type.
    parameter_type = dtype if workload.operation == "group norm" else torch.float32
    gamma, beta = (
        torch.randn(x.shape[1], device=device, dtype=parameter_type, requires_grad=True)
        for _ in range(2)
    )
    function = {
        "batch norm": lambda x, g, b: functional.batch_norm(x, None, None, g, b, training=True),
        "instance norm": lambda x, g, b: functional.instance_norm(x, weight=g, bias=b),
        "group norm": lambda x, g, b: functional.group_norm(x, workload.groups, g, b),
    }[workload.operation]
    return function, [x, gamma, beta], data()


def _replayed(step: Callable[[], Any]) -> Callable[[], Any]:
    """Captures a CUDA graph, because PyTorch's dispatch takes longer than its kernels."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    torch.cuda.empty_cache()
    # The graph reads the tensors that `step` holds, so it must outlive every replay.
    return lambda: (graph.replay(), step)


def runner_of(step: Callable[[], tuple[torch.Tensor, ...]]) -> Runner:
    once = _replayed(step) if on_gpu() else step

    def run(repeats: int) -> None:
        for _ in range(repeats):
            once()
        if on_gpu():
            torch.cuda.synchronize()

    return run


def torch_runner(workload: Workload, compiled: bool) -> Runner:
    function, tensors, cotangent = _forward(workload)
    if compiled:
        function = torch.compile(function, dynamic=False)
    return runner_of(lambda: torch.autograd.grad(function(*tensors), tensors, cotangent))
