"""The variants that every kernel is compiled in. native/kernels/lib/pack.h explains the macros."""

import dataclasses
import enum

# The most elements in a CPU's pack. If it were a power of two, all packs would share cache sets.
CPU_PACK_SIZE = 1040


class Layout(enum.StrEnum):
    ALIGNED = "ALIGNED"
    STRIDED = "STRIDED"
    SOLO = "SOLO"


@dataclasses.dataclass(frozen=True)
class Variant:
    real: str
    pack_size: int
    layout: Layout

    @property
    def macros(self) -> dict[str, str]:
        return {"REAL": self.real, "PACK_SIZE": str(self.pack_size), "LAYOUT": self.layout}

    def __str__(self) -> str:
        return ";".join(f"{name}={value}" for name, value in self.macros.items())


# This is only for the kernels of native/kernels/image/, whose packs are adjacent channels whatever
# the layout. Those kernels also have the variants with a pack of one, and a CPU's. Some have the
# aligned ones in float too.
CHANNEL_PAIRS = Variant("float", 2, Layout.STRIDED)

# A plan may use only these, since the build compiles them for the cpu backend and the simulator.
VARIANTS = {
    "cpu": [Variant(real, CPU_PACK_SIZE, Layout.SOLO) for real in ("float", "double")],
    "gpu": [
        Variant("float", 8, Layout.ALIGNED),
        Variant("float", 4, Layout.ALIGNED),
        Variant("float", 8, Layout.STRIDED),
        Variant("float", 1, Layout.STRIDED),
        Variant("double", 4, Layout.ALIGNED),
        Variant("double", 4, Layout.STRIDED),
        Variant("double", 1, Layout.STRIDED),
        CHANNEL_PAIRS,
    ],
}
