"""The definition of a user's kernel: everything that determines its generated source.

A plan carries the encoded definition, so an exported program can compile it in any process.
"""

import base64
import dataclasses
import functools
import json
from typing import NamedTuple

Size = tuple[int, ...]

# The MSL type of each dtype.
ELEMENT_TYPES = {
    "bool": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": "float16_t",
    "bfloat16": "bfloat16_t",
    "float32": "float",
    "float64": "double",
    "complex64": "complex64_t",
}


class Input(NamedTuple):
    name: str
    dtype: str
    rank: int
    is_small: bool  # small inputs are in the constant address space


class Output(NamedTuple):
    name: str
    dtype: str


class TemplateArgument(NamedTuple):
    name: str
    value: str | int | bool  # a string names a dtype


@dataclasses.dataclass(frozen=True)
class Definition:
    """Exported programs store this, so later releases must decode it: give new fields defaults."""

    name: str
    source: str
    header: str
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    template: tuple[TemplateArgument, ...] = ()
    atomic_outputs: bool = False
    math_mode: str = "safe"

    @functools.cached_property
    def encoded(self) -> str:
        """Base64, to be one word in a plan. Unlike `==`, it tells a template's True from 1."""
        return base64.b64encode(json.dumps(dataclasses.asdict(self)).encode()).decode()

    @classmethod
    def decode(cls, encoded: str) -> "Definition":
        fields = json.loads(base64.b64decode(encoded))
        for key, kind in [("inputs", Input), ("outputs", Output), ("template", TemplateArgument)]:
            fields[key] = tuple(kind(*row) for row in fields[key])
        return cls(**fields)
