"""Replaces Apple's compiler and GPU: finds the simulator's build of a text, and runs it."""

import math
import re
from typing import NamedTuple

import numpy as np

from jaxmps._runtime.native import extension

_launch_of_text = {}
# A source that an exported plan carries, with its id.
_TEXT_RECORD = re.compile(r" text (\S+) [\w+/=]+")
_host_records = {}


def learn_host_sources(program):
    """Records a CPU export's kernel sources, which the simulator builds in place of the MSL."""
    _host_records.update({record[1]: record[0] for record in _TEXT_RECORD.finditer(program)})


def learn(plan):
    """Records which kernel is in each of a plan's source texts."""
    simulated = _TEXT_RECORD.sub(lambda record: _host_records.get(record[1], ""), plan)
    for index, text in enumerate(extension.program_texts("metal", plan)):
        _launch_of_text[text] = simulated, index


class Signature(NamedTuple):
    buffers: dict  # from slot to declaration
    takes_memory: bool


def signature(text, name):
    """Parses a kernel's signature, or returns None if the text does not define it."""
    found = re.search(rf"\bkernel\b[^;{{]*?\bvoid {name}\((.*?)\)\s*{{", text, re.DOTALL)
    left_out = f"#ifdef KERNEL_{name}\n" in text and f"#define KERNEL_{name}\n" not in text
    if not found or left_out:
        return None
    buffers = re.findall(r"([^,]*)\[\[buffer\((\d+)\)\]\]", found[1])
    return Signature({int(n): declared for declared, n in buffers}, "[[threadgroup(" in found[1])


def fits(text, slots):
    """Whether the parameters match the size and the options that were compiled in."""
    params = next((value for value in slots.values() if isinstance(value, bytes)), None)
    size = re.search(r"#define PARAMS_BYTES (\d+)", text)
    options = re.search(r"#define FIXED_OPTIONS (.*)", text)
    if params is None or not size or not options:
        return True
    words = [] if options[1] == "0" else re.findall(r"-?\d+", options[1])
    expected = np.int64(words).astype(np.uint32).tobytes()
    return len(params) == int(size[1]) and params.startswith(expected)


def execute(dispatch):
    copies, addresses = [], []
    for _, value in sorted(dispatch.slots.items()):
        if isinstance(value, bytes):
            copies.append(np.frombuffer(value, np.uint8).copy())
            addresses.append(copies[-1].ctypes.data)
        else:
            addresses.append(value[0].start + value[1])
    extension.simulate_dispatch(
        *_launch_of_text[dispatch.pipeline.text],
        addresses,
        dispatch.groups.width,
        dispatch.groups.height,
        math.prod(dispatch.threadgroup),
        dispatch.memory,
    )
