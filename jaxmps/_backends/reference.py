"""The backend with no kernels: each operation's own plain JAX, on any device."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Reference:
    name: str = "reference"


REFERENCE = Reference()
