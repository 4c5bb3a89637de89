"""The launches that NVIDIA's sanitizer is given."""

import lone_kernels
import pytest
from harness import on
from plans import assert_regime

from jaxmps._backends.choice import BACKENDS
from jaxmps._msl.installed import SOURCE_OF_KERNEL

# No plan gives these kernels another layout.
ONE_LAYOUT = {
    "aligned": ["fill", "loss_rows_in_place", "norm_tiles", "norm_tiles_backward"],
    "strided": [
        name
        for name in SOURCE_OF_KERNEL
        if name.endswith(("finish", "pool", "partials")) or name.startswith("depthwise")
    ],
}


@pytest.mark.slow
def test_they_reach_every_kernel_in_every_layout():
    planned = [*lone_kernels.plans()]
    launches = [launch for plan, _ in planned for launch in plan.launches]
    for kernel in SOURCE_OF_KERNEL:
        for layout in [name for name, only in ONE_LAYOUT.items() if kernel in only] or ONE_LAYOUT:
            assert_regime(launches, f"{kernel} {layout}")
    for kernel in ("norm_tiles", "norm_tiles_backward"):
        for words in (
            "planar reduces_across_threadgroups",
            "planar -reduces_across_threadgroups",
            "columns reduces_across_threadgroups",
            "columns -reduces_across_threadgroups",
            "folded",
        ):
            assert_regime(launches, f"{kernel} {words}")
    for words in ("ragged -overhangs", "overhangs", "staged", "padded", "loss_rows slices"):
        assert_regime(launches, words)
    for words in ("holds_window several_steps", "-holds_window", "pairs", "-pairs window_stride"):
        assert_regime(launches, f"depthwise_backward {words}")
    for kernel in ("pool", "bilinear", "replicate"):
        for words in ("flat pairs", "flat -pairs", "-flat"):
            assert_regime(launches, f"{kernel}_backward {words}")
    with on("simulator") as name:
        lone_kernels.launch_all(planned[::8], BACKENDS[name])
