"""Refuses MSL that would compile for every backend and mean something else on some.

This is for the built-in kernels. Users' kernels go through a fuller translator, which takes both.
"""

import re

from .source import Source

_TYPE = r"(?:[\w\s:]|<[^;<>]*(?:<[^;<>]*>[^;<>]*)*>)*"
_THREADGROUP_VARIABLE = re.compile(rf"\bthreadgroup\s(?!{_TYPE}[*&])")
_LITERAL = r"(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|\d+e[-+]?\d+|0x[\da-f.]+p[-+]?\d+"
_BARE_LITERAL = re.compile(rf"(?<![\w.])(?:{_LITERAL})(?![\w.])", re.IGNORECASE)
_CONVERTED_LITERAL = re.compile(rf"\b(?:real|float)\(-?({_LITERAL})\)", re.IGNORECASE)


def problems(source: Source) -> list[str]:
    """Each starts with its file and line."""
    found = {
        match.start(): "a threadgroup variable would be private to each thread outside Metal. Take "
        "`threadgroup real* memory [[threadgroup(0)]]`, and give its size in the launch."
        for match in _THREADGROUP_VARIABLE.finditer(source.text)
    }
    converted = {match.start(1) for match in _CONVERTED_LITERAL.finditer(source.text)}
    found |= {
        match.start(): f"{match[0]} is a float in Metal and a double elsewhere. Write "
        f"real({match[0]}), or give it the suffix f."
        for match in _BARE_LITERAL.finditer(source.text)
        if match.start() not in converted
    }
    return ["{}:{}: {}".format(*source.place_of(start), found[start]) for start in sorted(found)]
