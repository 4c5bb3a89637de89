"""The forms in which every kernel is compiled. native/kernels/pack.h explains the three macros."""

import dataclasses

# The most lanes a CPU pack can hold. No power of two, or all packs would share cache sets.
CPU_WIDTH = 1040


@dataclasses.dataclass(frozen=True)
class Variant:
    real: str
    width: int
    layout: str

    @property
    def macros(self) -> dict[str, str]:
        return {"REAL": self.real, "WIDTH": str(self.width), "LAYOUT": self.layout}

    def __str__(self) -> str:
        return ";".join(f"{name}={value}" for name, value in self.macros.items())


# Precompiled for the host, so plans may ask for no others.
VARIANTS = {
    "cpu": [Variant("float", CPU_WIDTH, "SOLO"), Variant("double", CPU_WIDTH, "SOLO")],
    "simulator": [
        Variant("float", 8, "ALIGNED"),
        Variant("float", 4, "ALIGNED"),
        Variant("float", 8, "INTERLEAVED"),
        Variant("float", 1, "INTERLEAVED"),
        Variant("double", 4, "ALIGNED"),
        Variant("double", 4, "INTERLEAVED"),
        Variant("double", 1, "INTERLEAVED"),
    ],
}
