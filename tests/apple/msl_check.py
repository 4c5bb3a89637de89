"""A strict check of Metal Shading Language, for machines without Apple's compiler.

Clang parses the text as C++ for OpenCL, which has the same address spaces, against the declarations
in msl_shim/. The syntax tree is then searched for what OpenCL allows and MSL does not.
"""

import dataclasses
import functools
import graphlib
import re
import subprocess
from pathlib import Path

CLANG = "clang-19"
SHIM = Path(__file__).with_name("msl_shim")
SLOTS = 31
VERSIONS = (310, 320, 400)  # as __METAL_VERSION__ has them

_MISSING_FEATURES = [
    "cl_khr_fp64",
    "__opencl_c_fp64",
    "__opencl_c_program_scope_global_variables",
    "__opencl_c_device_enqueue",
]
_FLAGS = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-target", "spir64", "-fsyntax-only"),
    *("-cl-no-stdinc", "-nostdinc", "-cl-single-precision-constant"),
    *("-Xclang", "-cl-ext=" + ",".join(f"-{name}" for name in _MISSING_FEATURES)),
    *("-Werror=unknown-attributes", "-Werror=return-type", "-fno-color-diagnostics"),
    # C++ for OpenCL is based on C++17, and MSL 3.1 on C++14.
    "-Werror=pre-c++17-compat-pedantic",
    *("-ferror-limit=0", "-fno-caret-diagnostics", "-fno-spell-checking"),
    *("-Xclang", "-ast-dump", "-I", SHIM, "-include", SHIM / "language.h"),
]

# A kernel's positions must all have one number of dimensions; its indices are scalars.
_POSITIONS = {
    *("thread_position_in_grid", "thread_position_in_threadgroup", "threadgroup_position_in_grid"),
    *("threads_per_grid", "threads_per_threadgroup", "threadgroups_per_grid"),
    *("dispatch_threads_per_threadgroup", "grid_origin", "grid_size"),
}
_INDICES = {
    *("thread_index_in_threadgroup", "thread_index_in_simdgroup", "thread_index_in_quadgroup"),
    *("simdgroup_index_in_threadgroup", "quadgroup_index_in_threadgroup"),
    *("simdgroups_per_threadgroup", "quadgroups_per_threadgroup"),
    *("dispatch_simdgroups_per_threadgroup", "dispatch_quadgroups_per_threadgroup"),
    *("threads_per_simdgroup", "thread_execution_width"),
}
_SPACES = {"buffer": ("__global", "__constant"), "threadgroup": ("__local",)}
_FUNCTION_ATTRIBUTES = {"max_total_threads_per_threadgroup", "host_name"}
_ATTRIBUTES = {*_POSITIONS, *_INDICES, *_SPACES, *_FUNCTION_ATTRIBUTES}

_FORBIDDEN = {
    "GotoStmt": "goto",
    "LambdaExpr": "a lambda",
    "GCCAsmStmt": "asm",
    "CXXNewExpr": "new",
    "CXXDeleteExpr": "delete",
    # clang gives no warning for these attributes of C++17.
    "FallThroughAttr": "[[fallthrough]]",
    "UnusedAttr": "[[maybe_unused]]",
    "WarnUnusedResultAttr": "[[nodiscard]]",
}
_FUNCTIONS = {"FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl"}
_STATES_A_TYPE = {
    *_FUNCTIONS,
    *("VarDecl", "ParmVarDecl", "FieldDecl", "TypedefDecl", "TypeAliasDecl"),
    *("CStyleCastExpr", "CXXStaticCastExpr", "CXXReinterpretCastExpr", "CXXConstCastExpr"),
}
_VECTOR_CONSTRUCTOR = re.compile(r"\b((?:u?(?:char|short|int|long)|half|b?float)[234])\(")
# The two exceptions are used by the shim's INFINITY and NAN.
_BUILTIN = re.compile(r"'(__builtin_(?!inff|nanf)\w+|printf)'")
_NODE = re.compile(r"^([| `]*)-(\w+) (0x\w+) (.*)$", re.MULTILINE)


@dataclasses.dataclass
class _Node:
    kind: str
    address: str
    details: str
    children: list = dataclasses.field(default_factory=list)

    @property
    def name(self):
        return self.details.partition(" '")[0].rpartition(" ")[2]

    @property
    def type(self):
        """The type with typedefs resolved. For a function, it is the result's type."""
        found = re.search(r"'([^']*)'(?::'([^']*)')?", self.details)
        full = found[2] or found[1] if found else ""
        return full.partition("(")[0] if self.kind in _FUNCTIONS else full

    def of_kind(self, kind):
        return [child for child in self.children if child.kind == kind]

    def walk(self):
        pending = [self]
        while pending:
            node = pending.pop()
            if not (node.kind.endswith("Decl") and " implicit " in node.details):
                yield node
                pending += node.children


def library_names(version):
    """What Apple declares in metal:: at that version, apart from functions."""
    sections = re.findall(r"^(\d+):$([\w\s]*?)(?=^\d|\Z)", (SHIM / "names.txt").read_text(), re.M)
    return [name for first, names in sections if int(first) <= version for name in names.split()]


@functools.cache
def _macros(version):
    """Defines the macros that the shim needs: the version, and two long generated lists."""
    shim = re.sub(r"//.*", "", (SHIM / "metal_stdlib").read_text())
    declared = set(re.findall(r"(?:struct|enum class|enum|namespace|using|{) (\w+)", shim))
    others = [name for name in library_names(version) if name not in declared]
    maths = re.findall(r"(\w+)\(T[,)]", re.search(r"#define __MATH\(T\)(.*?);", shim, re.S)[1])
    return [
        f"-D__METAL_VERSION__={version}",
        "-D__OTHER_NAMES=" + " ".join(f"struct {name};" for name in others),
        "-D__EACH_MATH_FUNCTION(F)=" + " ".join(f"F({name})" for name in maths),
    ]


def _as_opencl(text):
    """Turns MSL's attributes into annotations. Unknown ones are left for clang to reject."""

    def translate(match):
        words = []
        for attribute in re.findall(r"[\w:]+(?:\(.*?\))?", match[1]):
            if attribute == "kernel":
                words.append("kernel")
            elif attribute.partition("(")[0] in _ATTRIBUTES:
                words.append(f'__attribute__((annotate(R"msl({attribute})msl")))')
            else:
                words.append(f"[[{attribute}]]")
        return " ".join(words)

    return _VECTOR_CONSTRUCTOR.sub(r"__make_vector<\1>(", re.sub(r"\[\[(.*?)\]\]", translate, text))


def _parse(dump):
    """Returns the syntax tree of the text's own declarations."""
    root = _Node("", "", "")
    path, in_shim = [(-1, root)], False
    for indent, kind, address, details in _NODE.findall(dump):
        if len(indent) == 1 and " __shim_" in details:
            in_shim = " __shim_begin" in details
            path[1:] = [(1, _Node("", "", ""))]
        elif not in_shim:
            while path[-1][0] >= len(indent):
                path.pop()
            node = _Node(kind, address, details)
            path[-1][1].children.append(node)
            path.append((len(indent), node))
    return root


def _language_problems(nodes):
    for node in nodes:
        if node.kind in _FORBIDDEN:
            yield f"MSL 3.1 does not have {_FORBIDDEN[node.kind]}"
        if node.kind == "DeclRefExpr" and (builtin := _BUILTIN.search(node.details)):
            yield f"MSL has no {builtin[1]}"
        if node.kind not in _STATES_A_TYPE:
            continue
        what = "a cast" if node.kind.endswith("Expr") else f"'{node.name}'"
        # In a template, OpenCL deduces the address space, which MSL requires explicitly.
        if "__generic" in node.type or re.fullmatch(r"(const )?\w+ [*&]", node.type):
            yield f"{what} needs an address space: {node.type.replace('__generic ', '')}"
        if re.search(r"\b(long long|__int128)\b", node.type):
            yield f"{what} has a type that MSL does not have: {node.type}"


def _bfloat_problems(nodes):
    """Without a cast, bfloat converts to float but not to half, and neither converts to bfloat."""
    for node in nodes:
        if node.kind == "ImplicitCastExpr" and node.details.endswith("<FloatingCast>"):
            before, after = (
                n.type.split()[-1].replace("_Float16", "bfloat") for n in (node.children[0], node)
            )
            if after == "bfloat" or (before, after) == ("bfloat", "half"):
                yield f"{before} does not convert to {after} without a cast"


def _recursion_problems(nodes):
    functions = {node.address: node for node in nodes if node.kind in _FUNCTIONS}
    calls = {address: set() for address in functions}
    for address, function in functions.items():
        if prototype := re.match(r"(?:parent \w+ )?prev (\w+)", function.details):
            calls.setdefault(prototype[1], set()).add(address)
        for node in function.walk():
            if node.kind in ("DeclRefExpr", "MemberExpr"):
                calls[address].update(re.findall(r"0x\w+", node.details) & functions.keys())
    try:
        graphlib.TopologicalSorter(calls).prepare()
    except graphlib.CycleError as error:
        yield f"recursion through '{functions[error.args[1][0]].name}'"


def _parameter_problems(kernel):
    taken, dimensions = set(), set()
    for parameter in kernel.of_kind("ParmVarDecl"):
        where = f"parameter '{parameter.name}' of {kernel.name}"
        annotations = parameter.of_kind("AnnotateAttr")
        if len(annotations) != 1:
            yield f"{where} needs exactly one attribute"
            continue
        attribute, slot = re.search(r'"(\w+)\(?(\d*)', annotations[0].details).groups()
        if (attribute, slot) in taken:
            yield f"{where} repeats {attribute}({slot})"
        taken.add((attribute, slot))
        if attribute in _SPACES:
            pointee = re.match(r"(.*)[*&]", parameter.type)
            if not pointee or not any(space in pointee[1] for space in _SPACES[attribute]):
                yield f"{where} is in the wrong address space for [[{attribute}]]"
            if not slot or int(slot) >= SLOTS:
                yield f"{where} needs a slot below {SLOTS}"
            continue
        shape = re.search(
            r"'(?:const )?__private (?:\w+::)?u(?:int|short)([23]?)'", parameter.details
        )
        if not shape or attribute in _FUNCTION_ATTRIBUTES or (attribute in _INDICES and shape[1]):
            yield f"{where} has the wrong type for [[{attribute}]]"
        elif attribute in _POSITIONS:
            dimensions.add(shape[1])
    if len(dimensions) > 1:
        yield f"the positions of {kernel.name} differ in their number of dimensions"


def check_msl(text, kernel=None, version=VERSIONS[0]):
    """Lists the reasons why Apple's compiler would refuse the text, or not find `kernel` in it."""
    command = [CLANG, *_FLAGS, *_macros(version), "-"]
    result = subprocess.run(command, input=_as_opencl(text), capture_output=True, text=True)
    if result.returncode != 0:
        return re.findall(r".*error: .*", result.stderr) or [result.stderr]
    root = _parse(result.stdout)
    nodes = list(root.walk())
    problems = [*_language_problems(nodes), *_bfloat_problems(nodes), *_recursion_problems(nodes)]
    kernels = [node for node in root.of_kind("FunctionDecl") if node.of_kind("OpenCLKernelAttr")]
    for node in kernels:
        problems += _parameter_problems(node)
    if not any(kernel in (None, node.name) for node in kernels):
        problems.append(f"no kernel named {kernel}" if kernel else "no kernel")
    return sorted(set(problems))
