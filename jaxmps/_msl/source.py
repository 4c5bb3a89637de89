"""Reads a .metal file with its includes, and parses its kernels, structs and enums."""

import dataclasses
import functools
import hashlib
import os
import re
from pathlib import Path

from .variants import CHANNEL_PAIRS, Layout, Variant

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_LOCAL_INCLUDE = re.compile(r'#include "([^"]+)"')
_KERNEL = re.compile(r"^kernel void (\w+)\((.*?)\) \{$.*?^\}$", re.DOTALL | re.MULTILINE)
_PARAMETER = re.compile(r"\s*([^,]*?)\s*(\w+)\s*\[\[(\w+)(?:\((\d+)\))?\]\]")
_STRUCT = re.compile(r"^struct (\w+) \{(.*?)^\};", re.DOTALL | re.MULTILINE)
_FIELD = re.compile(r"(\w+) (\w+)(?:\[(\d+)\])?;")
_ENUM = re.compile(r"^enum \w+ : uint \{(.*?)\};", re.DOTALL | re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Parameter:
    type: str  # as written, address space included
    name: str
    attribute: str
    slot: int | None

    @property
    def is_params(self) -> bool:
        """Whether this is the struct that the launch passes by value."""
        return self.attribute == "buffer" and self.type.endswith("&")

    @property
    def is_read_only(self) -> bool:
        return not {"const", "constant"}.isdisjoint(self.type.split())

    @property
    def element(self) -> str:
        return self.type.rstrip("*& ").split()[-1]


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    parameters: tuple[Parameter, ...]
    span: tuple[int, int]  # where its definition starts and ends in `Source.text`

    @property
    def buffers(self) -> list[Parameter]:
        """The [[buffer(n)]] parameters, in the order of their slots."""
        found = [p for p in self.parameters if p.attribute == "buffer"]
        if [p.slot for p in found] != list(range(len(found))):
            raise ValueError(f"the buffers of kernel {self.name} must count up from slot 0")
        return found

    @property
    def params_type(self) -> str:
        return next(p.element for p in self.parameters if p.is_params)


@dataclasses.dataclass(frozen=True)
class Field:
    type: str
    name: str
    length: int | None


def flatten(path: Path, seen: set[Path] | None = None) -> str:
    """Returns the file without comments, and with its quoted includes expanded unless `seen`."""
    seen = set() if seen is None else seen
    if path in seen:
        return ""
    seen.add(path)
    text = _COMMENT.sub(lambda match: "\n" * match[0].count("\n"), path.read_text("utf-8"))
    lines = [f'#line 1 "{path.name}"']
    for number, line in enumerate(text.splitlines(), 1):
        include = _LOCAL_INCLUDE.match(line)
        if include:
            included = Path(os.path.normpath(path.parent / include[1]))
            lines += [flatten(included, seen), f'#line {number + 1} "{path.name}"']
        else:
            lines.append("" if line == "#pragma once" else line.rstrip())
    return "\n".join(lines) + "\n"


class Source:
    """One .metal file. Kernels and structs must start and end in the first column."""

    def __init__(self, path: Path) -> None:
        self.name = path.stem
        self.text = flatten(path)
        # A plan names its source by content, so a stale plan cannot run on changed kernels.
        self.id = f"{self.name}-{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"

    def __repr__(self) -> str:
        return self.id

    def has(self, variant: Variant) -> bool:
        """Whether the source can be compiled in that variant."""
        takes_channels = "#define TAKES_CHANNELS" in self.text
        if variant == CHANNEL_PAIRS:
            return takes_channels
        if takes_channels:
            is_wide = variant.layout is Layout.ALIGNED and variant.real == "float"
            if is_wide:
                return "#define TAKES_WIDE_CHANNELS" in self.text
            return variant.layout is Layout.SOLO or variant.pack_size == 1
        return variant.layout is Layout.ALIGNED or "#define ALIGNED_ONLY" not in self.text

    def place_of(self, position: int) -> tuple[str, int]:
        """The file and line that a position in the text came from."""
        last = list(re.finditer(r'#line (\d+) "([^"]*)"\n', self.text[:position]))[-1]
        return last[2], int(last[1]) + self.text.count("\n", last.end(), position)

    @functools.cached_property
    def kernels(self) -> dict[str, Kernel]:
        return {
            match[1]: Kernel(
                match[1],
                tuple(
                    Parameter(type_, name, attribute, int(slot) if slot else None)
                    for type_, name, attribute, slot in _PARAMETER.findall(match[2])
                ),
                match.span(),
            )
            for match in _KERNEL.finditer(self.text)
        }

    @functools.cached_property
    def structs(self) -> dict[str, list[Field]]:
        return {
            name: [Field(t, n, int(size) if size else None) for t, n, size in _FIELD.findall(body)]
            for name, body in _STRUCT.findall(self.text)
        }

    @functools.cached_property
    def enumerators(self) -> dict[str, int]:
        """Maps "some_name" to the value of the enumerator `kSomeName`."""
        return {
            re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): value
            for body in _ENUM.findall(self.text)
            for value, name in enumerate(re.findall(r"\bk(\w+)", body))
        }


def read_sources(directory: Path) -> list[Source]:
    return [Source(path) for path in sorted(directory.rglob("*.metal"))]
