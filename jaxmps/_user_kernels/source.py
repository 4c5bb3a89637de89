"""A user's kernel, and the MSL function generated around its body, as in `mx.fast.metal_kernel`.

A plan carries the encoded `Definition`, so an exported program can compile it in any process.
"""

import base64
import dataclasses
import functools
import hashlib
import json
import re
from typing import NamedTuple

from .._msl.installed import COMPAT
from .._msl.source import Field, Kernel, Parameter, Source, flatten
from .._msl.variants import Layout, Variant
from .convergence import SIMD_FUNCTION
from .tokens import TokenizedSource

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


LIBRARY = COMPAT / "user"
PARAMS = "jaxmps_params"

_POSITIONS = (
    *("thread_position_in_grid", "thread_position_in_threadgroup", "threadgroup_position_in_grid"),
    *("threads_per_grid", "threads_per_threadgroup", "threadgroups_per_grid"),
    *("dispatch_threads_per_threadgroup", "grid_origin", "grid_size"),
)
_INDICES = (
    *("thread_index_in_threadgroup", "thread_index_in_simdgroup", "thread_index_in_quadgroup"),
    *("simdgroup_index_in_threadgroup", "quadgroup_index_in_threadgroup"),
    *("simdgroups_per_threadgroup", "quadgroups_per_threadgroup"),
    *("dispatch_simdgroups_per_threadgroup", "dispatch_quadgroups_per_threadgroup"),
    *("threads_per_simdgroup", "thread_execution_width"),
)
ATTRIBUTES = {**dict.fromkeys(_POSITIONS, "uint3"), **dict.fromkeys(_INDICES, "uint")}

# A macro may build a name with `##`, so the prefix `simdgroup_` matches too.
SIMD_MATRIX_NAME = re.compile(
    r"(make_filled_)?simdgroup_(|matrix|(half|b?float)8x8|load|store|multiply(_accumulate)?)"
)
# A file in these tables is compiled only with a kernel that has a token that matches its pattern.
# The first two are slow to compile.
_OPTIONAL_HEADERS = {
    "matrices.h": r"matrix|(half|float)?[234]x[234]",
    "simdgroup_matrices.h": SIMD_MATRIX_NAME.pattern,
}
_MLX_HELPERS = {
    "indexing.metal": "elem_to_loc|ceildiv",
    "limits.metal": "Limits",
    "log1p.metal": "log1p",
    "complex.metal": "complex64_t",
}
# Only Metal needs these files. On the other backends, our own headers have the overloads.
_METAL_HELPERS = {
    "bfloat.metal": r"(?i)\w*bfloat\w*|[\d.].*bf",
    "shuffles.metal": r"simd_shuffle\w*",
}
_PREAMBLE = """#include <metal_stdlib>
using namespace metal;
typedef half float16_t;
typedef bfloat bfloat16_t;
"""
# This goes after our headers, so that only the user's code sees it. Apple's compiler may define it.
FAST_MATH = "#ifndef __FAST_MATH__\n#define __FAST_MATH__ 1\n#endif"


class _OnlyVariant(Variant):
    """A user's kernel ignores these macros, but exported programs look it up by them."""

    @property
    def macros(self) -> dict[str, str]:
        return {"REAL": "float", "WIDTH": "1", "LAYOUT": "USER"}


VARIANT = _OnlyVariant("float", 1, Layout.STRIDED)


@functools.cache
def _flattened(file: str, without: str) -> str:
    unused = {LIBRARY / without} | ({COMPAT / "host_abi.h"} if without == "host.h" else set())
    return flatten(LIBRARY / file, seen=unused)


def _files_for(words: set[str], table: dict[str, str]) -> list[str]:
    return [file for file, name in table.items() if any(re.fullmatch(name, w) for w in words)]


def library_text(words: set[str], without: str) -> str:
    """Returns the headers for a kernel with these tokens, `without` the other platform's one."""
    optional = _files_for(words, _OPTIONAL_HEADERS)
    return "".join(_flattened(file, without) for file in ["metal_stdlib", *optional])


def _kind_and_value(argument: TemplateArgument) -> tuple[str, str]:
    if isinstance(argument.value, str):
        return "typename", ELEMENT_TYPES[argument.value]
    return type(argument.value).__name__, str(argument.value).lower()


def _input_type(array: Input) -> str:
    space = "constant" if array.is_small else "device"
    return f"const {space} {ELEMENT_TYPES[array.dtype]}{'*' if array.rank else '&'}"


class _BufferParameter(Parameter):
    @property
    def is_params(self) -> bool:
        """Goes by the name, since a 0-d input is also passed by reference."""
        return self.name == PARAMS


class UserSource(Source):
    """The source of one user kernel. Its declarations are generated, so they need no parsing."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.name = f"custom_kernel_{definition.name}"
        self.id = f"custom-{hashlib.sha256(definition.encoded.encode()).hexdigest()[:24]}"
        self._user_text = TokenizedSource(f"{definition.header}\n{definition.source}")
        self.words = self._user_text.words
        body_words = TokenizedSource(definition.source).words

        self.metadata = [
            Field(kind, f"{array.name}_{suffix}", None if suffix == "ndim" else array.rank)
            for suffix, kind in [("strides", "long"), ("shape", "int"), ("ndim", "int")]
            for array in definition.inputs
            if array.rank and f"{array.name}_{suffix}" in self.words
        ]
        self.structs = {
            "jaxmps_Extent": [Field("uint", axis, None) for axis in "xyz"],
            "jaxmps_Params": [
                Field("jaxmps_Extent", "options", None),  # the size of a whole threadgroup
                Field("uint", "grid", 3),
                Field("uint", "groups", 3),
                *self.metadata,
            ],
        }
        self.enumerators = {}

        template = "device atomic<{}>*" if definition.atomic_outputs else "device {}*"
        buffers = [(_input_type(array), array.name) for array in definition.inputs]
        buffers += [(template.format(ELEMENT_TYPES[o.dtype]), o.name) for o in definition.outputs]
        buffers += [("const constant jaxmps_Params&", PARAMS)]
        parameters = [
            _BufferParameter(*buffer, "buffer", slot) for slot, buffer in enumerate(buffers)
        ]
        # A macro in the header may name an attribute too.
        named = body_words.union(*(body.words for _, body in self._user_text.macros))
        attributes = [Parameter(t, a, a, None) for a, t in ATTRIBUTES.items() if a in named]
        self.kernel = Kernel(self.name, (*parameters, *attributes), (0, 0))
        self.kernels = {self.name: self.kernel}

    @property
    def needs_threadgroup(self) -> bool:
        """Whether its threads cooperate. If they do not, a CPU runs them in a plain loop."""
        cooperates = {"threadgroup", "threadgroup_barrier"} & self.words
        return bool(cooperates) or any(
            SIMD_FUNCTION.fullmatch(word) or SIMD_MATRIX_NAME.fullmatch(word) for word in self.words
        )

    @property
    def is_order_dependent(self) -> bool:
        """Whether atomics may make the result depend on the order of the threads.

        Integer updates whose return value is unused do not.
        """
        definition = self.definition
        if definition.atomic_outputs and any("float" in o.dtype for o in definition.outputs):
            return True
        for code in self._user_text.pieces:
            for i, word in enumerate(code.words):
                if word == "atomic" and "int" not in code[i + 2]:
                    return True
                if re.match(r"atomic_(float|exchange|compare)", word):
                    return True
                if word.startswith("atomic_fetch"):
                    before = code[i - 3] if code[i - 1] == "::" else code[i - 1]
                    if before not in ("", ";", "{", "}", ")", "else"):
                        return True
        return False

    @property
    def is_template(self) -> bool:
        """Whether to generate a function template, which `if constexpr` needs to discard a branch.

        Otherwise the template arguments become local typedefs and constants, since only that form
        can be checked without Apple's compiler.
        """
        code = self._user_text.code
        discards = any(code[i] == "if" and code[i + 1] == "constexpr" for i in range(len(code)))
        return discards and bool(self.definition.template)

    @property
    def function(self) -> str:
        """The expression that names the kernel function."""
        if not self.is_template:
            return self.name
        values = [_kind_and_value(argument)[1] for argument in self.definition.template]
        return f"{self.name}_template<{', '.join(values)}>"

    @property
    def template_as_locals(self) -> list[str]:
        arguments = ((a.name, *_kind_and_value(a)) for a in self.definition.template)
        return [
            f"  typedef {value} {name};"
            if kind == "typename"
            else f"  constexpr {kind} {name} = {value};"
            for name, kind, value in arguments
        ]

    def _helpers(self, table: dict[str, str]) -> list[str]:
        """Returns the text of each file that the source or one of the kernel's types needs."""
        types = {_kind_and_value(argument)[1] for argument in self.definition.template}
        words = self.words | types | {p.element for p in self.kernel.parameters}
        return [flatten(LIBRARY / "mlx" / file) for file in _files_for(words, table)]

    @property
    def metal_text(self) -> str:
        """`text`, preceded by the overloads that Apple's library lacks."""
        return "".join([*self._helpers(_METAL_HELPERS), self.text])

    @functools.cached_property
    def text(self) -> str:  # type: ignore[override]
        definition = self.definition
        lines = [_PREAMBLE, *self._helpers(_MLX_HELPERS), '#line 1 "signature"']
        for name, fields in self.structs.items():
            members = [f"{f.type} {f.name}{f'[{f.length}]' if f.length else ''};" for f in fields]
            lines.append(f"struct {name} {{ {' '.join(members)} }};")
        if definition.math_mode == "fast":
            lines.append(FAST_MATH)
        lines += ['#line 1 "header"', definition.header, "", '#line 1 "signature"']
        if self.is_template:
            declared = (f"{_kind_and_value(a)[0]} {a.name}" for a in definition.template)
            lines.append(f"template <{', '.join(declared)}>")
        declarations = [
            f"    {p.type} {p.name} [[{p.attribute}{'' if p.slot is None else f'({p.slot})'}]]"
            for p in self.kernel.parameters
        ]
        lines += [
            f"kernel void {self.function.partition('<')[0]}(",
            ",\n".join(declarations) + ") {",
        ]
        lines += [] if self.is_template else self.template_as_locals
        for field in self.metadata:
            kind = f"{'int64_t' if field.type == 'long' else 'int'}{'*' if field.length else '&'}"
            lines.append(f"  const constant {kind} {field.name} = {PARAMS}.{field.name};")
        lines += ['#line 1 "source"', definition.source, "", "}", '#line 1 "entry"', ""]
        return "\n".join(lines)


@functools.lru_cache(maxsize=256)
def source_of(encoded: str) -> UserSource:
    return UserSource(Definition.decode(encoded))
